"""Validation during training, which keeps the best weights."""

from __future__ import annotations

import math
from typing import Any, Mapping

from ipu_lm.core import distributed
from ipu_lm.core.console import format_figures, logger
from ipu_lm.core.state import State
from ipu_lm.training import checkpoints
from ipu_lm.training.course import Course
from ipu_lm.training.evaluator import Evaluator
from ipu_lm.training.run_folder import RunFolder
from ipu_lm.training.task import Monitor, Scores
from ipu_lm.training.tracking import Tracker

_LOG = "validation.jsonl"


class Validator:
    def __init__(
        self,
        course: Course,
        monitor: Monitor,
        evaluator: Evaluator,
        folder: RunFolder,
        tracker: Tracker,
    ) -> None:
        self._course, self.monitor, self._evaluator = course, monitor, evaluator
        self._folder, self._tracker = folder, tracker
        self._last_step = folder.rewind_log(_LOG, course.steps.start)
        self.last_scores: Scores | None = None
        # Best weights from beyond the start belong to training that is about to be done again.
        if folder.is_writer:
            checkpoints.discard_after(folder.best, course.steps.start)
        distributed.barrier()
        best = checkpoints.latest_checkpoint(folder.best)
        self._best_score = best.metadata["score"] if best else -math.inf

    def is_due(self, step: int) -> bool:
        """Whether one fell due in the call to the device that ended at `step`, and isn't done."""
        call_start = step - self._course.program.batch.device_iterations
        return any(
            number % self.monitor.interval == 0 or number == self._course.steps.stop
            for number in range(max(call_start, self._last_step) + 1, step + 1)
        )

    def validate(self, state: State, metadata: Mapping[str, Any]) -> None:
        scores = self._evaluator.score(self.monitor.evaluation, state)
        logger.info(f"Validation at step {state.step}: {format_figures(scores.metrics)}")
        score = scores.metrics[self.monitor.metric]
        # On a tie the later weights win.
        if score >= self._best_score:
            path = self._folder.save_best(state, {**metadata, "score": score})
            self._best_score = score
            self._folder.run_on_save(path)
        # Last, because this line tells a resumed run that the validation is done.
        self._folder.append_log(_LOG, {"step": state.step, **scores.metrics})
        self._tracker.log({f"validation/{k}": v for k, v in scores.metrics.items()}, state.step)
        self._last_step, self.last_scores = state.step, scores
