"""The choices that fix a Program. They can be costed without writing out its instructions."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Literal, Sequence

from ipu_lm.program.costs import GraphCosts
from ipu_lm.program.instructions import Instruction
from ipu_lm.program.phased import phased_instructions
from ipu_lm.program.pipelined import Clock, pipelined_instructions
from ipu_lm.program.program import Batch

BACKWARD_COST = 2  # in forward passes: one product for the input's gradient, one for the weight's


@dataclass(frozen=True)
class Layout:
    """Each block's stages and device. `order` is None in the phased schedule."""

    blocks: tuple[range, ...]
    placement: tuple[int, ...]
    batch: Batch
    training: bool
    offload: str = "none"
    order: str | None = None
    recompute: bool = False
    moments: int = 0  # tensors of optimiser state for each parameter

    @property
    def schedule(self) -> Literal["phased", "pipelined"]:
        return "pipelined" if self.order else "phased"

    @property
    def devices(self) -> int:
        """In one replica."""
        return max(self.placement) + 1

    @property
    def clock(self) -> Clock:
        assert self.order is not None
        return Clock(self.order, len(self.blocks), self.batch.micro_batches)

    def blocks_on(self, device: int) -> dict[int, range]:
        return {i: block for i, block in enumerate(self.blocks) if self.placement[i] == device}

    def layer_counts(self) -> tuple[int, ...]:
        """This split as `layers_per_ipu` or `layers_per_phase` would give it."""
        layers = range(1, self.blocks[-1].stop - 1)
        counts = [sum(stage in layers for stage in block) for block in self.blocks]
        return tuple(counts[: self.devices] if self.order else filter(None, counts))

    @property
    def split(self) -> int | tuple[int, ...]:
        """`layer_counts`, or one number where they are all the same."""
        counts = self.layer_counts() or (0,)
        return counts[0] if len(set(counts)) == 1 and counts[0] else counts

    def recomputes(self, block: int) -> bool:
        if self.order:
            return self.recompute and self.clock.gains_by_recomputing(block)
        return self.training and block < len(self.blocks) - 1

    def work(self, costs: GraphCosts, blocks: dict[int, range]) -> int:
        """What one row costs in these blocks, there and back."""
        passes = 1 + BACKWARD_COST * self.training
        return sum(
            costs.work(stages) * (passes + self.recomputes(block))
            for block, stages in blocks.items()
        )

    def instructions(self) -> tuple[tuple[Instruction, ...], ...]:
        if self.order:
            return pipelined_instructions(self.placement, self.clock, self.training, self.recompute)
        return (phased_instructions(len(self.blocks), self.training),)


def consecutive(sizes: Sequence[int]) -> tuple[range, ...]:
    ends = itertools.accumulate(sizes)
    return tuple(range(end - size, end) for size, end in zip(sizes, ends))
