"""Telling one bad batch from a run that has diverged."""

from __future__ import annotations

import math
from pathlib import Path

from ipu_lm.core.errors import UserError
from ipu_lm.training.loop import StepResult

_MOST_SKIPPED_IN_A_ROW = 5


class Health:
    """What the latest updates say about the weights."""

    def __init__(self) -> None:
        self._skipped_in_a_row = 0
        self.is_suspect = False  # whether the last loss was not finite

    def note(self, update: StepResult) -> None:
        # While a dynamic scale can still fall, overflows are how it finds its level.
        can_adapt = float(update.outputs.get("loss_scale", 1.0)) > 1.0
        counts = update.skipped and not can_adapt
        self._skipped_in_a_row = self._skipped_in_a_row + 1 if counts else 0
        self.is_suspect = not math.isfinite(update.loss)

    @property
    def is_stuck(self) -> bool:
        """The weights may be sound, as when the loss scale is too high, but nothing is learned."""
        return self._skipped_in_a_row >= _MOST_SKIPPED_IN_A_ROW

    @property
    def is_ruined(self) -> bool:
        """One bad batch is soon over, so a loss that stays infinite comes from the weights."""
        return self.is_suspect and self._skipped_in_a_row > 1

    def error(self, step: int, checkpoint: Path | None) -> UserError:
        again = f"--resume_from {checkpoint} (or an earlier checkpoint), " if checkpoint else ""
        return UserError(
            f"{self._skipped_in_a_row} updates in a row, up to step {step}, had no finite gradient "
            f"and were skipped. Repeat the command with {again}a new --output_dir if you gave one, "
            "and a lower --maximum or --loss_scaling"
        )
