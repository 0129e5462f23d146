"""The training loop, for every task and back end."""

from __future__ import annotations

import itertools
import time
from dataclasses import dataclass
from typing import Callable, Iterator, Sequence

from ipu_lm.backends.executor import Outputs
from ipu_lm.backends.session import Session
from ipu_lm.data.feed import FedStep


@dataclass(frozen=True)
class Update:
    step: int  # from 1
    fed: FedStep
    learning_rate: float
    outputs: Outputs
    seconds: float

    @property
    def loss(self) -> float:
        return float(self.outputs["loss"].sum())

    @property
    def samples_per_second(self) -> float:
        return self.fed.samples / self.seconds

    @property
    def skipped(self) -> bool:
        return bool(self.outputs.get("skipped", False))


def train(
    session: Session, feed: Iterator[FedStep], rate: Callable[[int], float], steps: range
) -> Iterator[Sequence[Update]]:
    """Yield the updates of each call to the device; between calls the state may be saved.

    `steps` counts from 0, as does the argument of `rate`.
    """
    per_call = session.program.batch.device_iterations
    for first in steps[::per_call]:
        began = time.perf_counter()
        numbers = range(first, min(first + per_call, steps.stop))
        fed = list(itertools.islice(feed, len(numbers)))
        rates = [rate(number) for number in numbers]
        results = session.run_steps(
            [{**step.streams, "learning_rate": value} for step, value in zip(fed, rates)]
        )
        seconds = (time.perf_counter() - began) / len(numbers)
        yield [
            Update(number + 1, step, value, outputs, seconds)
            for number, step, value, outputs in zip(numbers, fed, rates, results)
        ]
