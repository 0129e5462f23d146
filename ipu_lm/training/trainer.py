"""What happens between calls to the device: reports, checkpoints, validation and stopping."""

from __future__ import annotations

from contextlib import ExitStack, closing
from typing import Iterator, Sequence

from ipu_lm.backends.session import Session
from ipu_lm.core import distributed
from ipu_lm.core.console import logger
from ipu_lm.core.errors import Stopped, UserError
from ipu_lm.core.state import State
from ipu_lm.emulator import counters
from ipu_lm.training import checkpoints, loop
from ipu_lm.training.checkpointer import Checkpointer
from ipu_lm.training.course import Course
from ipu_lm.training.divergence import Health
from ipu_lm.training.loop import StepResult
from ipu_lm.training.reporting import Reporter
from ipu_lm.training.run_folder import RunFolder
from ipu_lm.training.stopping import Deadline, StopSignals
from ipu_lm.training.validation import Validator


class Trainer:
    def __init__(
        self,
        course: Course,
        folder: RunFolder,
        reporter: Reporter,
        checkpointer: Checkpointer,
        validator: Validator | None,
        deadline: Deadline,
    ) -> None:
        self._course, self._folder, self._reporter = course, folder, reporter
        self._checkpointer, self._validator, self._deadline = checkpointer, validator, deadline
        self._health, self._signals = Health(), StopSignals()

    def run(self) -> State:
        """Train to the end, and return the final state."""
        course, start = self._course, self._course.start
        if self._validator and self._validator.is_due(start.state.step):
            self._validator.validate(start.state, start.metadata)  # It was cut short last time.
        if not course.steps:
            logger.info(f"Training is already complete, at step {start.state.step}")
            return start.state
        self._folder.remove_scores()
        with closing(course.compile()) as session:
            self._train(session)
        # From disk, so that the session's memory is free for evaluation.
        assert self._checkpointer.latest is not None
        return checkpoints.open_checkpoint(self._checkpointer.latest).state

    def _train(self, session: Session) -> None:
        course = self._course
        feed = course.feed.steps(course.start.metadata.get("position"))
        calls = loop.run_updates(session, feed, course.rate, course.steps)
        with self._signals, self._reporter, closing(calls), ExitStack() as tracing:
            if course.settings.actions.profile:
                tracing.enter_context(session.trace_to(self._folder.path / "trace.json"))
                tracing.enter_context(counters.recording_to(self._folder.path / "counters.json"))
            step = course.steps.start
            while step < course.steps.stop:
                # Validation takes its turn on the same devices.
                with session:
                    last = self._train_until_pause(session, calls)
                step = last.step
                if self._validator:
                    self._validator.validate(session.state(), self._checkpointer.metadata(last))
                if signal := max(distributed.gather(self._signals.received or 0)):
                    raise _stopped(signal, step)

    def _train_until_pause(
        self, session: Session, calls: Iterator[Sequence[StepResult]]
    ) -> StepResult:
        """Until a validation or the end, with a checkpoint saved there."""
        for updates in calls:
            for update in updates:
                self._reporter.report(update, self._course.task.describe_update(update))
                self._health.note(update)
            last = updates[-1]
            ends = last.step == self._course.steps.stop
            pauses = ends or bool(self._validator and self._validator.is_due(last.step))
            signal, out_of_time = self._causes_to_stop(updates)
            stops = bool(signal) or (out_of_time and not ends)
            self._save_if_due(session, updates, leaving=pauses or stops)
            if stops:
                raise _stopped(signal, last.step)
            if pauses:
                return last
        raise UserError(f"The task's feed ended before step {self._course.steps.stop}")

    def _causes_to_stop(self, updates: Sequence[StepResult]) -> tuple[int, bool]:
        """Any process's signal, and whether any might overrun with another call and a save."""
        needed = sum(update.seconds for update in updates) + self._checkpointer.seconds
        own = self._signals.received or 0, self._deadline.is_within(2 * needed)
        signals, out_of_time = zip(*distributed.gather(own))
        return max(signals), any(out_of_time)

    def _save_if_due(self, session: Session, updates: Sequence[StepResult], leaving: bool) -> None:
        """A diverged run ends here. Ruined weights would push out the good checkpoints."""
        health, checkpointer, last = self._health, self._checkpointer, updates[-1]
        due = checkpointer.is_due(updates)
        if leaving or health.is_stuck:
            if not health.is_ruined:
                checkpointer.save(session.state(), last)
            if health.is_ruined or health.is_stuck:
                raise health.error(last.step, checkpointer.latest)
        elif due and not health.is_suspect:
            checkpointer.save(session.state(), last)


def _stopped(signal: int, step: int) -> Stopped:
    logger.warning(f"Stopped after step {step}. The same command resumes the run.")
    return Stopped("Training was stopped and saved; the same settings resume it", signal)
