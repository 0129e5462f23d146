"""Training data as the loop sees it: one step after another, resumable at any of them."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any, Callable, Iterator, Mapping, Protocol, Sequence

import numpy as np

from ipu_lm.data.packing import pack_rows
from ipu_lm.data.steps import deal_epoch

Rows = Sequence[Sequence[int]]  # the examples in each row


@dataclass(frozen=True)
class FedStep:
    streams: Mapping[str, np.ndarray]
    samples: int
    position: Mapping[str, Any]  # JSON from which the feed continues after this step


class Feed(Protocol):
    @property
    def fingerprint(self) -> str:
        """Changes when the examples do."""

    @property
    def epoch_steps(self) -> int:
        """Asked for only when needed, since a streamed corpus must be read through to know."""

    def most_rows(self, steps: int) -> int:
        """How many rows the fullest of the first `steps` steps needs."""

    def steps(self, position: Mapping[str, Any] | None) -> Iterator[FedStep]:
        """Endless steps, from the start or from a step's `position`."""


@dataclass
class PackedFeed:
    """Examples held in memory, dealt into equally full steps and packed into rows."""

    lengths: np.ndarray
    fill: Callable[[Rows], Mapping[str, np.ndarray]]  # makes the streams of one step
    fingerprint: str
    row_length: int
    slots: int
    batch_size: int
    seed: int

    @property
    def epoch_steps(self) -> int:
        return -(-len(self.lengths) // self.batch_size)

    def most_rows(self, steps: int) -> int:
        return max(len(rows) for rows in itertools.islice(self._packed_steps(0), steps))

    def steps(self, position: Mapping[str, Any] | None) -> Iterator[FedStep]:
        start = position["step"] if position else 0
        for step, rows in enumerate(self._packed_steps(start), start + 1):
            yield FedStep(self.fill(rows), sum(map(len, rows)), {"step": step})

    def _packed_steps(self, start: int) -> Iterator[Rows]:
        first_epoch, skip = divmod(start, self.epoch_steps)
        for epoch in itertools.count(first_epoch):
            for examples in deal_epoch(self.lengths, self.batch_size, self.seed, epoch)[skip:]:
                rows = pack_rows(self.lengths[examples], self.row_length, self.slots)
                yield [examples[row].tolist() for row in rows]
            skip = 0
