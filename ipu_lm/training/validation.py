"""Validation during training, which keeps the best weights."""

from __future__ import annotations

import math
from typing import Any, Mapping

from ipu_lm.backends import processes
from ipu_lm.backends.state import State
from ipu_lm.training import checkpoints
from ipu_lm.training.console import format_figures, logger
from ipu_lm.training.evaluator import Evaluator
from ipu_lm.training.run_folder import RunFolder
from ipu_lm.training.task import Monitor, Scores
from ipu_lm.training.tracking import Tracker

_LOG = "validation.jsonl"


class Validator:
    def __init__(
        self, monitor: Monitor, evaluator: Evaluator, folder: RunFolder, tracker: Tracker, step: int
    ) -> None:
        """`step` is where training starts or resumes."""
        self.monitor, self._evaluator = monitor, evaluator
        self._folder, self._tracker = folder, tracker
        self.last_step = folder.rewind_log(_LOG, step)
        self.last_scores: Scores | None = None
        # Best weights from beyond `step` belong to training that is about to be done again.
        if folder.is_writer:
            checkpoints.discard_after(folder.best, step)
        processes.barrier()
        self.best = checkpoints.latest_checkpoint(folder.best)

    def validate(self, state: State, metadata: Mapping[str, Any]) -> None:
        scores = self._evaluator.score(self.monitor.evaluation, state)
        logger.info(f"Validation at step {state.step}: {format_figures(scores.metrics)}")
        score = scores.metrics[self.monitor.metric]
        # On a tie the later weights win.
        if score >= (self.best.metadata["score"] if self.best else -math.inf):
            path = self._folder.save_best(state, {**metadata, "score": score})
            self.best = checkpoints.open_checkpoint(path)
            self._folder.run_on_save(path)
        # Last, because this line tells a resumed run that the validation is done.
        self._folder.append_log(_LOG, {"step": state.step, **scores.metrics})
        self._tracker.log({f"validation/{k}": v for k, v in scores.metrics.items()}, state.step)
        self.last_step, self.last_scores = state.step, scores
