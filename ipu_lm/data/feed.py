"""Training data as the trainer sees it: one step after another, resumable at any of them."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any, Callable, Iterator, Mapping, Protocol, Sequence

import numpy as np

from ipu_lm.data.packing import deal_epoch, longest_step, pack_rows, row_ceiling

Rows = Sequence[Sequence[int]]  # the examples in each row

# Counting a step's rows means packing it. A run longer than both of these gets a ceiling instead.
_COUNTED_EPOCHS, _COUNTED_STEPS = 32, 10_000


@dataclass(frozen=True)
class StepBatch:
    """The data of one step."""

    streams: Mapping[str, np.ndarray]
    samples: int
    position: Mapping[str, Any]  # JSON from which the feed continues after this step


class Feed(Protocol):
    """A task's training data."""

    @property
    def fingerprint(self) -> str:
        """A digest that changes when the examples do."""

    @property
    def epoch_steps(self) -> int | None:
        """The steps in an epoch, or None for a feed that ends by itself.

        It is asked for only when needed, since a streamed corpus must be read through to know.
        """

    def most_rows(self, steps: int, exactly: bool = False) -> int:
        """Enough rows for each of the first `steps` steps, with some to spare unless `exactly`."""

    def steps(self, position: Mapping[str, Any] | None) -> Iterator[StepBatch]:
        """Endless steps, from the start or from a step's `position`."""


@dataclass
class PackedFeed:
    """A feed of examples in memory, shuffled into steps of similar length and packed into rows."""

    lengths: np.ndarray
    fill: Callable[[Rows], Mapping[str, np.ndarray]]  # makes the streams of one step
    fingerprint: str
    row_length: int
    slots: int
    batch_size: int
    seed: int

    def __post_init__(self) -> None:
        self.fingerprint = str(self.fingerprint)  # It is compared with what JSON gave back.

    @property
    def epoch_steps(self) -> int:
        return -(-len(self.lengths) // self.batch_size)

    def most_rows(self, steps: int, exactly: bool = False) -> int:
        longest = longest_step(self.lengths, self.batch_size)
        ceiling = row_ceiling(longest, np.min(self.lengths), self.row_length, self.slots)
        if not exactly and steps > max(_COUNTED_STEPS, _COUNTED_EPOCHS * self.epoch_steps):
            return ceiling
        most = 0
        for examples in itertools.islice(self._dealt(0), steps):
            most = max(most, len(self._pack(examples)))
            if most == ceiling:
                break
        return most

    def steps(self, position: Mapping[str, Any] | None) -> Iterator[StepBatch]:
        start = position["step"] if position else 0
        for step, examples in enumerate(self._dealt(start), start + 1):
            rows = [examples[row].tolist() for row in self._pack(examples)]
            yield StepBatch(self.fill(rows), len(examples), {"step": step})

    def _dealt(self, start: int) -> Iterator[np.ndarray]:
        """The examples of each step from `start` on."""
        first_epoch, skip = divmod(start, self.epoch_steps)
        for epoch in itertools.count(first_epoch):
            yield from deal_epoch(self.lengths, self.batch_size, self.seed, epoch)[skip:]
            skip = 0

    def _pack(self, examples: np.ndarray) -> list[list[int]]:
        return pack_rows(self.lengths[examples], self.row_length, self.slots)
