"""What ends a run before its last step: a signal, the time limit, or divergence."""

from __future__ import annotations

import math
import os
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from ipu_lm.core.errors import UserError
from ipu_lm.training.task import StepResult

# Under torch 2.0's torchrun, one Ctrl-C arrives twice: from the terminal, and passed on.
_ECHO_SECONDS = 1.0
_MOST_SKIPPED_IN_A_ROW = 5


class StopSignals:
    """A context in which Ctrl-C, SIGTERM and SIGHUP are only noted, until a second Ctrl-C."""

    def __init__(self, saves: bool) -> None:
        outcome = "with a checkpoint" if saves else "keeping the weights"
        self._message = f"\nStopping after this update, {outcome}. Ctrl-C stops at once.\n"
        self.received = 0  # the signal's number
        self._echo_until = 0.0
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> StopSignals:
        if threading.current_thread() is threading.main_thread():
            numbers = [signal.SIGINT, signal.SIGTERM]
            # A closed terminal, unless the run is under nohup.
            if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
                numbers.append(signal.SIGHUP)
            self._handlers = {number: signal.signal(number, self._note) for number in numbers}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: object) -> None:
        if time.monotonic() < self._echo_until:
            return
        if self.received and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = number
        if "TORCHELASTIC_RUN_ID" in os.environ:
            self._echo_until = time.monotonic() + _ECHO_SECONDS
        # Not through the logger, which the signal may have interrupted.
        with suppress(OSError):
            os.write(2, self._message.encode())


class Deadline:
    """The time at which `--max_hours` runs out."""

    def __init__(self, hours: float | None) -> None:
        self._end = time.monotonic() + (hours * 3600 if hours else float("inf"))

    def is_within(self, seconds: float) -> bool:
        return time.monotonic() + seconds >= self._end


class DivergenceGuard:
    """Tells one bad batch from a run that has diverged, by its latest updates."""

    def __init__(self, total: int | None) -> None:
        self._total = total
        self._skipped_in_a_row = self._step = 0
        self.is_suspect = False  # whether the last loss was not finite

    def note(self, update: StepResult) -> None:
        # While a dynamic scale can still fall, overflows are how it finds its level.
        can_adapt = float(update.outputs.get("loss_scale", 1.0)) > 1.0
        counts = update.skipped and not can_adapt
        self._skipped_in_a_row = self._skipped_in_a_row + 1 if counts else 0
        self._step = update.step
        self.is_suspect = not math.isfinite(update.loss)

    @property
    def is_stuck(self) -> bool:
        """Whether too many updates in a row were skipped. The weights may still be sound."""
        return self._skipped_in_a_row >= _MOST_SKIPPED_IN_A_ROW

    @property
    def has_diverged(self) -> bool:
        """Whether the loss stays infinite, which points to the weights and not to one batch.

        A run that skipped all of its updates counts too, or it would pass for a finished one.
        """
        skipped = self._skipped_in_a_row
        return (self.is_suspect and skipped > 1) or skipped == self._total

    def error(self, checkpoint: Path | None) -> UserError:
        again = f"--resume_from {checkpoint} (or an earlier checkpoint), " if checkpoint else ""
        skipped = (
            f"{self._skipped_in_a_row} updates in a row, up to step {self._step}, had no finite "
            "gradient and were skipped"
            if self._skipped_in_a_row > 1
            else "The only update had no finite gradient and was skipped"
        )
        return UserError(
            f"{skipped}. Run again with {again}a new --output_dir if you gave one, and a lower "
            "--learning_rate or --loss_scaling"
        )
