"""When a run saves a checkpoint, and what it records beside the state."""

from __future__ import annotations

import time
from typing import Any, Mapping, Sequence

from ipu_lm.core import distributed
from ipu_lm.core.console import logger
from ipu_lm.core.state import State
from ipu_lm.training.course import Course
from ipu_lm.training.identity import identity_of
from ipu_lm.training.loop import StepResult
from ipu_lm.training.reporting import LOG
from ipu_lm.training.run_folder import RunFolder

_SECONDS_BETWEEN_CHECKPOINTS = 30 * 60


class Checkpointer:
    def __init__(self, course: Course, folder: RunFolder, wandb_id: str | None) -> None:
        self._course, self._folder, self._wandb_id = course, folder, wandb_id
        self._saved_at = time.monotonic()
        self.latest = course.start.checkpoint
        self.seconds = 0.0  # that the latest took

    def is_due(self, updates: Sequence[StepResult]) -> bool:
        """After this call to the device: by --save_steps, or by any process's clock."""
        interval = self._course.settings.output.save_steps
        if interval and any(update.step % interval == 0 for update in updates):
            return True
        after_next_call = time.monotonic() + sum(update.seconds for update in updates)
        overdue = after_next_call - self._saved_at >= _SECONDS_BETWEEN_CHECKPOINTS
        return any(distributed.gather(overdue))

    def save(self, state: State, update: StepResult) -> None:
        began = time.monotonic()
        self._folder.sync_log(LOG)
        self.latest = self._folder.save_checkpoint(state, self.metadata(update))
        logger.info(f"Checkpoint saved in {self.latest}")
        self._folder.run_on_save(self.latest)
        self._saved_at = time.monotonic()
        self.seconds = self._saved_at - began

    def metadata(self, update: StepResult) -> Mapping[str, Any]:
        course = self._course
        return {
            "settings": identity_of(course.settings),
            "architecture": dict(course.task.stored_architecture()),
            "data": course.feed.fingerprint,
            "position": update.fed.position,
            "loss_scaling": course.settings.execution.loss_scaling,
            "wandb_id": self._wandb_id,
        }
