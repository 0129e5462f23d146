"""What happens between calls to the device: reports, checkpoints, validation and stopping."""

from __future__ import annotations

import math
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Iterator, Sequence

from ipu_lm.backends import processes
from ipu_lm.backends.session import Session
from ipu_lm.data.feed import Feed
from ipu_lm.errors import UserError
from ipu_lm.training.console import logger
from ipu_lm.training.identity import identity_of
from ipu_lm.training.loop import Update, train
from ipu_lm.training.rates import learning_rate
from ipu_lm.training.reporting import LOG, Reporter
from ipu_lm.training.run_folder import RunFolder
from ipu_lm.training.settings import RunSettings
from ipu_lm.training.start import Start
from ipu_lm.training.stopping import Deadline, Stopped, StopSignals
from ipu_lm.training.task import Task
from ipu_lm.training.tracking import Tracker
from ipu_lm.training.validation import Validator

_SECONDS_BETWEEN_CHECKPOINTS = 30 * 60
_MOST_SKIPPED_IN_A_ROW = 5


@dataclass
class Trainer:
    task: Task
    settings: RunSettings
    folder: RunFolder
    tracker: Tracker
    feed: Feed
    total_steps: int
    validator: Validator | None
    deadline: Deadline
    quicker: str  # the advice to give if the run turns out to be long

    def __post_init__(self) -> None:
        self._saved: Path | None = None
        self._resumed_from: Path | None = None
        self._saved_at = time.monotonic()
        self._save_seconds = 0.0
        self._skipped_in_a_row = 0

    def is_validation_owed(self, step: int) -> bool:
        """Whether one fell due in the call to the device that ended at `step`, and wasn't done."""
        call_start = step - self.settings.execution.device_iterations
        done = max(call_start, self.validator.last_step) if self.validator else step
        return any(map(self.is_validated_at, range(done + 1, step + 1)))

    def run(self, session: Session, start: Start) -> Path:
        """Train to the end, and return the last checkpoint."""
        settings, steps = self.settings, range(start.state.step, self.total_steps)
        self._resumed_from = start.checkpoint
        calls = train(
            session,
            self.feed.steps(start.metadata.get("position")),
            lambda step: learning_rate(settings.learning_rate, step, self.total_steps),
            steps,
        )
        reporter = Reporter(
            self.folder, self.tracker, steps, settings.output.log_steps, self.quicker
        )
        with ExitStack() as stack:
            signals = stack.enter_context(StopSignals())
            stack.enter_context(closing(reporter))
            stack.enter_context(closing(calls))
            if settings.actions.profile:
                stack.enter_context(session.trace_to(self.folder.path / "trace.json"))
            step = steps.start
            while step < steps.stop:
                with session:
                    last = self._train_until_validation(session, calls, reporter, signals)
                step = last.step
                if self.validator:
                    self.validator.validate(session.state(), self._metadata(last))
                # One that came during the save or the validation.
                self._stop_if(max(processes.gather(signals.received or 0)), step)
        assert self._saved is not None
        return self._saved

    def _train_until_validation(
        self,
        session: Session,
        calls: Iterator[Sequence[Update]],
        reporter: Reporter,
        signals: StopSignals,
    ) -> Update:
        while True:
            updates = next(calls)
            for update in updates:
                reporter.report(update, self.task.describe(update))
                self._count_skipped(update)
            last = updates[-1]
            pause = last.step == self.total_steps or any(
                self.is_validated_at(update.step) for update in updates
            )
            signal, out_of_time, overdue = self._agreed_causes(updates, signals)
            stop = (signal or out_of_time) and last.step < self.total_steps
            interval = self.settings.output.save_steps or self.total_steps
            due = overdue or any(self._at(interval, update.step) for update in updates)
            # One bad batch is soon over, but a loss that stays infinite means ruined weights,
            # whose checkpoints would push out the good ones.
            suspect = not math.isfinite(last.loss)
            ruined = suspect and self._skipped_in_a_row > 1
            limit = 2 if ruined and (pause or stop) else _MOST_SKIPPED_IN_A_ROW
            diverged = self._skipped_in_a_row >= limit
            if not ruined and (pause or stop or diverged or (due and not suspect)):
                self._save(session, last)
            if diverged:
                raise self._divergence(last.step)
            self._stop_if(signal, last.step, bool(stop))
            if pause:
                return last

    def _divergence(self, step: int) -> UserError:
        saved = self._saved or self._resumed_from
        again = f"--resume_from {saved} (or an earlier checkpoint), " if saved else ""
        return UserError(
            f"{self._skipped_in_a_row} updates in a row, up to step {step}, had no finite gradient "
            f"and were skipped. Repeat the command with {again}a new --output_dir if you gave one, "
            "and a lower --maximum or --loss_scaling"
        )

    def _stop_if(self, signal: int, step: int, out_of_time: bool = False) -> None:
        if signal or out_of_time:
            logger.warning(f"Stopped after step {step}. The same command resumes the run.")
            raise Stopped(signal)

    def is_validated_at(self, step: int) -> bool:
        return self.validator is not None and self._at(self.validator.monitor.interval, step)

    def _at(self, interval: int, step: int) -> bool:
        return step % interval == 0 or step == self.total_steps

    def _agreed_causes(
        self, updates: Sequence[Update], signals: StopSignals
    ) -> tuple[int, bool, bool]:
        """Any signal, whether time is running out, and whether a checkpoint is overdue.

        Processes have their own clocks and signals, but must all save together.
        """
        next_call = sum(update.seconds for update in updates)
        out_of_time = self.deadline.is_within(2 * (next_call + self._save_seconds))
        overdue = time.monotonic() + next_call - self._saved_at >= _SECONDS_BETWEEN_CHECKPOINTS
        numbers, late, stale = zip(*processes.gather((signals.received or 0, out_of_time, overdue)))
        return max(numbers), any(late), any(stale)

    def _count_skipped(self, update: Update) -> None:
        # While a dynamic scale can still fall, overflows are how it finds its level.
        can_adapt = float(update.outputs.get("loss_scale", 1.0)) > 1.0
        self._skipped_in_a_row = (
            self._skipped_in_a_row + 1 if update.skipped and not can_adapt else 0
        )

    def _save(self, session: Session, update: Update) -> None:
        began = time.monotonic()
        self.folder.sync_log(LOG)
        self._saved = self.folder.save_checkpoint(session.state(), self._metadata(update))
        logger.info(f"Checkpoint saved in {self._saved}")
        self.folder.run_on_save(self._saved)
        self._saved_at = time.monotonic()
        self._save_seconds = self._saved_at - began

    def _metadata(self, update: Update) -> dict[str, Any]:
        return {
            "settings": identity_of(self.settings),
            "architecture": dict(self.task.architecture()),
            "data": self.feed.fingerprint,
            "position": update.fed.position,
            "loss_scaling": self.settings.execution.loss_scaling,
            "wandb_id": self.tracker.run_id,
        }
