"""The updates that a run has yet to make: their data, their rates and their program."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Callable

from ipu_lm.backends.session import Session
from ipu_lm.core.console import logger
from ipu_lm.core.errors import UserError
from ipu_lm.data.feed import Feed
from ipu_lm.program.planner import check_rates
from ipu_lm.program.program import Program
from ipu_lm.program.target import Target
from ipu_lm.training.programs import Programs
from ipu_lm.training.rates import learning_rate
from ipu_lm.training.settings import RunSettings
from ipu_lm.training.start import Start
from ipu_lm.training.task import Monitor, Task


@dataclass(frozen=True)
class Course:
    task: Task
    settings: RunSettings
    target: Target
    start: Start
    steps: range  # counted from 0, as is the argument of `rate`
    feed: Feed
    rate: Callable[[int], float]
    program: Program
    monitor: Monitor | None

    def compile(self) -> Session:
        return Session(self.task.graph, self.program, self.target, self.start.state)


def prepare_course(programs: Programs, start: Start) -> Course:
    """Read and check the training data, and plan a program with room for it."""
    task, settings, target = programs.task, programs.settings, programs.target
    feed = task.feed()
    if start.metadata.get("data", feed.fingerprint) != feed.fingerprint:
        raise UserError(
            "The training data or its tokenizer has changed since the checkpoint; choose "
            "another --output_dir, with --load to keep the weights"
        )
    total = settings.training.steps or settings.training.epochs * feed.epoch_steps
    if start.state.step > total:
        raise UserError(
            f"The checkpoint is at step {start.state.step}, past this run's {total}; "
            "raise --steps, which counts from the start of training"
        )
    if (warmup := settings.learning_rate.warmup_steps or 0) > total:
        logger.warning(f"The run ends at step {total}, inside its {warmup} --warmup_steps")
    steps = range(start.state.step, total)
    rate = partial(learning_rate, settings.learning_rate, total_steps=total)
    program = programs.training(feed, total)
    check_rates(target, program, steps, rate)
    return Course(task, settings, target, start, steps, feed, rate, program, task.monitor(feed))
