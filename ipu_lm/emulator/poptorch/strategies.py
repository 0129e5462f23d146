"""Execution strategies: they give each Block a pipeline stage and an IPU."""

from __future__ import annotations

from typing import Any, NamedTuple

from .enums import AutoStage
from .errors import require


class Place(NamedTuple):
    stage: int
    ipu: int


class Stage:
    """Blocks that run together."""

    def __init__(self, *block_ids: str) -> None:
        require(
            all(isinstance(block, str) for block in block_ids),
            f"Block ids are strings, not {block_ids}.",
        )
        self._block_ids = block_ids
        self._ipu: int | None = None

    @property
    def blocks(self) -> tuple[str, ...]:
        return self._block_ids

    def ipu(self, ipu: int) -> Stage:
        require(isinstance(ipu, int), f"An IPU id is an integer, not {ipu!r}.")
        self._ipu = ipu
        return self


class PipelinedExecution:
    """Stages overlap in time. Takes an AutoStage, or the stages in order."""

    def __init__(self, *args: Any) -> None:
        automatic = len(args) == 1 and isinstance(args[0], AutoStage)
        self._auto_stage = args[0] if automatic else AutoStage.SameAsIpu
        self._listed: dict[str, tuple[int, Stage]] = {}
        for number, given in enumerate(() if automatic else args):
            stage = _as_stage(given)
            for block in stage.blocks:
                require(block not in self._listed, f"Block {block} is in more than one stage.")
                self._listed[block] = number, stage

    def stage(self, block_id: str) -> Stage:
        require(
            block_id in self._listed,
            f"Unknown Block {block_id!r}: the strategy lists {list(self._listed)}.",
        )
        return self._listed[block_id][1]

    def backendOptions(self) -> dict[str, int]:
        return {"execution_mode": 0}


class ShardedExecution(PipelinedExecution):
    """Stages run one after the other, so no number of micro-batches is too small."""

    def backendOptions(self) -> dict[str, int]:
        return {"execution_mode": 1}


def _as_stage(given: Any) -> Stage:
    if isinstance(given, Stage):
        return given
    return Stage(given) if isinstance(given, str) else Stage(*given)


class Placer:
    """Follows the Blocks of one trace."""

    def __init__(self, strategy: PipelinedExecution) -> None:
        self._strategy = strategy
        self._stage_numbers: dict[str, int] = {}
        self._last_ipu = 0
        self.unnamed_blocks = 0
        # None between the end of one Block and the start of the next.
        self.current: Place | None = Place(0, 0)
        # Every change of IPU counts, even into a Block that computes nothing.
        self.forward_stages = 1

    def new_name(self) -> str:
        self.unnamed_blocks += 1
        return str(self.unnamed_blocks - 1)

    def begin(self, name: str | None, ipu: int | None) -> None:
        self.current = self._place(name or self.new_name(), ipu)
        self.forward_stages += self.current.ipu != self._last_ipu
        self._last_ipu = self.current.ipu

    def _place(self, name: str, ipu: int | None) -> Place:
        strategy = self._strategy
        if strategy._listed:
            pinned = strategy.stage(name)._ipu
            number, ipu = strategy._listed[name][0], ipu if pinned is None else pinned
        elif name in self._stage_numbers:
            number = self._stage_numbers[name]
        elif strategy._auto_stage is AutoStage.AutoIncrement:
            number = len(self._stage_numbers) + 1
        else:
            require(ipu is not None, f"Block {name} needs an ipu_id under AutoStage.SameAsIpu.")
            number = ipu or 0
        self._stage_numbers[name] = number
        return Place(number, number if ipu is None else ipu)
