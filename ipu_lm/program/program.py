"""One step of training or inference, as plain data."""

from __future__ import annotations

import bisect
import dataclasses
import functools
from dataclasses import dataclass, field
from typing import Iterator

from ipu_lm.core.state import LossScale
from ipu_lm.program.instructions import Instruction, Operation, Repeat
from ipu_lm.program.optimizer import Optimizer

_LARGEST_FLOAT32 = 3.4028234e38


@dataclass(frozen=True)
class Block:
    """Consecutive stages that run together: a phase, or a pipeline stage.

    `parameters` are all that its stages read. `updates` are the trainable ones that no earlier
    block on its device reads: the backward pass reaches this block last, so their gradients are
    complete here. A parameter tied across devices is updated alike on each of them.
    """

    name: str
    stages: range
    device: int
    parameters: tuple[str, ...]
    updates: tuple[str, ...]
    layers: int = 0  # how many of the stages between the embeddings and the head it has


@dataclass(frozen=True)
class Batch:
    """How a step's rows are divided."""

    micro_batch_size: int
    micro_batches: int  # for each replica
    replicas: int = 1
    device_iterations: int = 1
    real_rows: int | None = field(
        default=None, compare=False
    )  # if the others are sure to be filler

    @property
    def rows(self) -> int:
        return self.micro_batch_size * self.micro_batches * self.replicas

    def rows_of(self, replica: int, micro_batch: int) -> slice:
        """Return the rows of one replica's micro-batch.

        Micro-batches go to the replicas in turn, so that a short step is shared evenly.
        """
        start = (micro_batch * self.replicas + replica) * self.micro_batch_size
        return slice(start, start + self.micro_batch_size)

    def __str__(self) -> str:
        return (
            f"{counted(self.rows, 'row')} a step = {counted(self.replicas, 'replica')} x "
            f"{counted(self.micro_batches, 'micro-batch')} x "
            f"{counted(self.micro_batch_size, 'row')}"
        )


@dataclass(frozen=True)
class PipelineOrder:
    """The tick at which each block of a pipeline runs each micro-batch, forward and backward.

    For three blocks, with micro-batches 0 to 3 forward and a to d backward:

                  1f1b                      afab
        block 0   0 . 1 . 2 a 3 b . c . d   0 1 2 3 . . . . a b c d
        block 1   . 0 . 1 a 2 b 3 c . d .   . 0 1 2 3 . . a b c d .
        block 2   . . 0 a 1 b 2 c 3 d . .   . . 0 1 2 3 a b c d . .

    Ticks only sort a device's work, which starts as soon as its input is there. Every input is made
    at an earlier tick, so nothing can deadlock, even where a device holds two blocks.

    `interleaved` deals its blocks round the devices. Micro-batches go in groups of one for each
    device, and a device takes a whole group through one block before it turns to its next. It has
    the slack of Megatron-LM's order, without which unequal blocks would undo the gain.

    `zero_bubble` is 1f1b in which block `b` leaves its weights' gradients until `b` micro-batches
    later, so that the blocks before it get their gradients sooner (ZB-H1 in Qi and others, 2023).

    `lockstep` is how PopTorch runs a pipeline. Each cycle moves every micro-batch on by one block,
    in both directions at once, and a block recomputes layer by layer.
    """

    order: str
    blocks: int
    micro_batches: int
    devices: int

    def forward(self, block: int, micro_batch: int) -> int:
        if self.order == "afab":
            return block + micro_batch
        if self.order == "lockstep":
            return 2 * (block + micro_batch)
        if self.order == "interleaved":
            group, member = divmod(micro_batch, self.devices)
            return 2 * (group * self.blocks + block + member)
        return block + 2 * micro_batch

    def backward(self, block: int, micro_batch: int) -> int:
        last = self.blocks - 1
        turn = self.micro_batches - 1 if self.order == "afab" else 0
        way_back = self.forward(last - block, micro_batch)
        return self.forward(last, turn) + 1 + way_back

    def lag(self, block: int) -> int:
        """By how many micro-batches a block's weight gradients follow its Backward."""
        return block if self.order == "zero_bubble" else 0

    def weight_gradients(self, block: int, micro_batch: int) -> int:
        """The tick in which a micro-batch's deferred weight gradients run, after any Backward."""
        return self.backward(block, micro_batch + self.lag(block))

    @functools.lru_cache(maxsize=4096)  # noqa: B019 - an order is a few numbers
    def in_flight(self, block: int) -> int:
        """The most micro-batches that a block has begun and not finished."""
        if self.order == "afab":
            return self.micro_batches
        early = range(min(self.micro_batches, 3 * self.blocks))  # The pattern then repeats.
        ends = [self.weight_gradients(block, each) for each in early]
        return max(each + 1 - bisect.bisect(ends, self.forward(block, each)) for each in early)

    def gains_by_recomputing(self, block: int) -> bool:
        """Whether recomputation saves a block memory.

        It doesn't if each Backward directly follows its Forward, unless it goes layer by layer.
        """
        if self.order == "lockstep":
            return self.blocks > 1
        return self.backward(block, 0) > self.forward(block, 0) + 1


@dataclass(frozen=True)
class DynamicScaling:
    """Senta's rule for the loss scale: change it when a run of like steps exceeds its limit."""

    raise_after: int = 1000
    lower_after: int = 2
    raise_by: float = 2.0
    lower_by: float = 0.8

    def after_step(self, scale: LossScale, finite: bool) -> LossScale:
        if finite:
            if scale.finite_steps < self.raise_after:
                return LossScale(scale.value, finite_steps=scale.finite_steps + 1)
            raised = scale.value * self.raise_by
            return LossScale(raised if raised <= _LARGEST_FLOAT32 else scale.value)
        if scale.overflows < self.lower_after:
            return LossScale(scale.value, overflows=scale.overflows + 1)
        return LossScale(max(1.0, scale.value * self.lower_by))


@dataclass(frozen=True)
class Layout:
    """The choices that fix a schedule. They can be costed without writing out its instructions.

    It trains if it has an optimiser. `offload` says where Load and Store keep things: `none` leaves
    them on the device, `ram` is the host's memory (an IPU's Streaming Memory), and `disk` is a
    scratch folder. A pipeline offloads only its optimiser state.
    """

    blocks: tuple[Block, ...]
    batch: Batch
    optimizer: Optimizer | None = None
    first_trained: int = 0  # The backward pass ends at this stage. Past the last, there is none.
    offload: str = "none"
    order: str | None = None  # of a pipeline; see `PipelineOrder`
    recompute: bool = False  # whether a pipeline recomputes
    vocabulary_slices: int = 1  # With more, the blocks are those of a `SlicedGraph`.

    @property
    def schedule(self) -> str:
        return "pipelined" if self.order else "phased"

    @property
    def training(self) -> bool:
        return self.optimizer is not None

    @property
    def moments(self) -> tuple[str, ...]:
        """The optimiser's state for each trained parameter."""
        return self.optimizer.moments if self.optimizer else ()

    @property
    def depth(self) -> int:
        """The number of devices in one replica."""
        return max(block.device for block in self.blocks) + 1

    @property
    def ticks(self) -> PipelineOrder:
        assert self.order is not None
        return PipelineOrder(self.order, len(self.blocks), self.batch.micro_batches, self.depth)

    def stages_on(self, device: int) -> dict[int, range]:
        """The stages of each block on a device, by the block's index."""
        return {i: block.stages for i, block in enumerate(self.blocks) if block.device == device}

    def differentiated(self, stages: range) -> range:
        """Return the part of `stages` that the backward pass reaches."""
        return range(min(max(stages.start, self.first_trained), stages.stop), stages.stop)

    def runs_backward(self, block: int) -> bool:
        return 0 <= block < len(self.blocks) and bool(
            self.differentiated(self.blocks[block].stages)
        )

    def recomputes(self, block: int) -> bool:
        """Whether a block's Backward, if it has one, runs its stages again."""
        if self.order:
            return self.recompute and self.ticks.gains_by_recomputing(block)
        # The last phase turns round at once, so a single phase recomputes nothing.
        return block < len(self.blocks) - 1

    def defers(self, block: int) -> bool:
        """Whether a block's weight gradients wait, which helps only if another needs its result."""
        has_both = self.runs_backward(block - 1) and bool(self.blocks[block].updates)
        return self.order == "zero_bubble" and has_both

    def layer_counts(self) -> tuple[int, ...]:
        """This split as `layers_per_ipu` or `layers_per_phase` would give it."""
        if not self.order:
            return tuple(block.layers for block in self.blocks if block.layers)
        return tuple(
            sum(self.blocks[index].layers for index in self.stages_on(device))
            for device in range(self.depth)
        )

    @property
    def split(self) -> int | tuple[int, ...]:
        """`layer_counts`, or one number where they are all the same."""
        counts = self.layer_counts() or (0,)
        return counts[0] if len(set(counts)) == 1 and counts[0] else counts


@dataclass(frozen=True)
class Program(Layout):
    """A layout with the instructions for each device of one replica, and what a step returns."""

    devices: tuple[tuple[Instruction, ...], ...] = ()
    outputs: tuple[str, ...] = ("loss",)
    loss_scaling: float = 1.0
    dynamic_scaling: DynamicScaling | None = None

    def backward_scale(self, precision: str, loss_scaling: float) -> float:
        """What the backward pass is multiplied by; Clip removes it again.

        Label weights already divide by the whole step's labels. Multiplying by the micro-batches
        gives gradients the size that they have in Graphcore's examples, whose scales so carry over.
        """
        if precision != "float16":
            return 1.0
        return loss_scaling * self.batch.micro_batches * self.batch.replicas

    def shared_updates(self, device: int) -> dict[tuple[int, ...], tuple[str, ...]]:
        """A device's updates that others make too, by the devices that share them.

        Every device lists the groups, and the names in each, in the same order.
        """
        updates = [(other.device, set(other.updates)) for other in self.blocks]
        groups: dict[tuple[int, ...], list[str]] = {}
        for name in sorted(name for at, names in updates if at == device for name in names):
            devices = tuple(sorted(at for at, names in updates if name in names))
            if len(devices) > 1:
                groups.setdefault(devices, []).append(name)
        return {devices: tuple(groups[devices]) for devices in sorted(groups)}

    def operations(self, device: int) -> Iterator[Operation]:
        """A device's instructions with each Repeat written out."""
        for instruction in self.devices[device]:
            if isinstance(instruction, Repeat):
                for micro_batch in range(self.batch.micro_batches):
                    for work in instruction.body:
                        yield dataclasses.replace(work, micro_batch=micro_batch)
            else:
                yield instruction

    def __str__(self) -> str:
        lines = [f"{self.schedule} {'training' if self.training else 'inference'}: {self.batch}"]
        lines += [f"block {index}: {block.name}" for index, block in enumerate(self.blocks)]
        for device, instructions in enumerate(self.devices):
            lines += [f"device {device}:", *(f"  {instruction}" for instruction in instructions)]
        return "\n".join(lines)


def counted(number: int, noun: str) -> str:
    ending = "" if number == 1 else "es" if noun.endswith("ch") else "s"
    return f"{number} {noun}{ending}"
