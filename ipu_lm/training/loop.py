"""The training loop, for every task and back end."""

from __future__ import annotations

import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Callable, Generator, Iterator, Sequence

from ipu_lm.backends.executor import Outputs
from ipu_lm.backends.session import Session
from ipu_lm.core.console import logger
from ipu_lm.data.feed import StepBatch


@dataclass(frozen=True)
class StepResult:
    step: int  # from 1
    fed: StepBatch
    learning_rate: float
    outputs: Outputs
    seconds: float
    waiting_seconds: float  # of `seconds`, those spent waiting for data

    @property
    def loss(self) -> float:
        return float(self.outputs["loss"].sum())

    @property
    def samples_per_second(self) -> float:
        return self.fed.samples / self.seconds

    @property
    def skipped(self) -> bool:
        return bool(self.outputs.get("skipped", False))


def run_updates(
    session: Session, feed: Iterator[StepBatch], rate: Callable[[int], float], steps: range
) -> Generator[Sequence[StepResult], None, None]:
    """Yield the updates of each call to the device; between calls the state may be saved.

    `steps` counts from 0, as does the argument of `rate`. It ends early if the feed does.
    """
    per_call = session.program.batch.device_iterations
    calls = (range(first, min(first + per_call, steps.stop)) for first in steps[::per_call])
    # One thread prepares the next call's data while the device runs this one.
    with ThreadPoolExecutor(1, "feed") as reader:
        upcoming = reader.submit(list, itertools.islice(feed, min(per_call, len(steps))))
        for numbers in calls:
            began = time.perf_counter()
            fed: list[StepBatch] = upcoming.result()
            if not fed:
                return
            waiting = (time.perf_counter() - began) / len(fed)
            remaining = steps.stop - numbers.stop
            upcoming = reader.submit(list, itertools.islice(feed, min(per_call, remaining)))
            rates = [rate(number) for number in numbers[: len(fed)]]
            results = session.run_steps(
                [{**step.streams, "learning_rate": value} for step, value in zip(fed, rates)]
            )
            seconds = (time.perf_counter() - began) / len(fed)
            updates = [
                StepResult(number + 1, step, value, outputs, seconds, waiting)
                for number, step, value, outputs in zip(numbers, fed, rates, results)
            ]
            for update in updates:
                if update.skipped:
                    logger.warning(f"Update {update.step} was skipped: its gradient was not finite")
            yield updates
