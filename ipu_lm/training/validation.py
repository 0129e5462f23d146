"""Validation during training, which keeps the best weights and decides when to stop early."""

from __future__ import annotations

import dataclasses
import math

from ipu_lm.core import distributed
from ipu_lm.core.console import format_figures, logger
from ipu_lm.core.errors import UserError
from ipu_lm.core.state import State
from ipu_lm.training.logs import Tracker
from ipu_lm.training.predictor import Predictor
from ipu_lm.training.run_folder import EARLY_STOP, VALIDATION_LOG, RunRecord
from ipu_lm.training.start import Start
from ipu_lm.training.task import FIRST_METRIC, Monitor, Scores


class Validator:
    """Runs a task's validations, and tracks the best score across resumed runs."""

    def __init__(
        self,
        monitor: Monitor,
        patience: int | None,
        predictor: Predictor,
        record: RunRecord,
        tracker: Tracker,
    ) -> None:
        self._monitor, self._patience, self._predictor = monitor, patience, predictor
        self._record, self._tracker = record, tracker
        self._metric = monitor.metric
        self._sign = 1 if monitor.greater_is_better else -1
        self._best: float | None = None  # times the sign; None before the first validation
        self._reached = 0  # the step at which the best score was first reached
        self._steps: list[int] = []  # those validated
        self.scores_at: dict[int, Scores] = {}  # the latest, by its step

    def is_due(self, step: int, is_last: bool = False) -> bool:
        falls_here = is_last or step % self._monitor.interval == 0
        return falls_here and step > self._record.last_validated

    def validate(self, saved: Start) -> None:
        """Score the state that was just saved, and log the result."""
        if self._best is None:
            self._best = self._resume()
        step, scores = saved.state.step, self._score(saved.state)
        logger.info(f"Validation at step {step}: {format_figures(scores.metrics)}")
        score = scores.metrics[self._metric]
        if self._sign * score > self._best:
            self._reached = step
        self._steps.append(step)
        stale = sum(each > self._reached for each in self._steps)
        if self._sign * score >= self._best:  # On a tie the later weights win.
            self._best = self._sign * score
            self._record.save_best(saved.state, saved.metadata, score)
        line = {"step": step, **scores.metrics}
        if self._patience and stale >= self._patience:
            logger.info(f"Stopping early: no better {self._metric} in {stale} validation(s)")
            line[EARLY_STOP] = True
        # Last, because this line tells a resumed run that the validation is done.
        self._record.note_validation(line)
        self._tracker.log({f"validation/{k}": v for k, v in scores.metrics.items()}, step)
        self.scores_at = {step: scores}

    def _resume(self) -> float:
        """Take up a stopped run's validations, and return the score to beat.

        The best weights are scored again, since the validation data or the metric may have changed.
        """
        lines = self._record.read_log(VALIDATION_LOG)
        self._steps = [line["step"] for line in lines]
        if not (best := self._record.best()):
            return -math.inf
        logger.info(f"Scoring the best weights so far, from step {best.state.step}")
        score = self._sign * self._score(best.state).metrics[self._metric]
        ties = (line["step"] for line in lines if line.get(self._metric) == best.score)
        self._reached = min(ties, default=best.state.step)
        return -math.inf if math.isnan(score) else score

    def _score(self, state: State) -> Scores:
        with self._predictor.using(state.weights):
            scores = self._monitor.evaluation.score(self._predictor, state.step)
        self._predictor.free_memory()
        # Processes that disagreed about the best weights would wait for each other for ever.
        scores = dataclasses.replace(scores, metrics=distributed.broadcast(scores.metrics))
        if self._metric == FIRST_METRIC:
            self._metric = next(iter(scores.metrics))
        if self._metric not in scores.metrics:
            raise UserError(
                f"The monitor's metric {self._metric!r} is not among the scores: "
                f"{', '.join(scores.metrics)}"
            )
        return scores
