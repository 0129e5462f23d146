"""One run of a task, from its settings to its scores: plan, train, export and evaluate."""

from __future__ import annotations

import dataclasses
import json
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Callable, Mapping, Sequence

from ipu_lm.core import distributed
from ipu_lm.core.console import format_figures, headlines, logger
from ipu_lm.core.errors import UserError
from ipu_lm.core.state import State
from ipu_lm.interop.hub import one_commit_each
from ipu_lm.program.plan import Plan
from ipu_lm.program.planner import check_rates
from ipu_lm.program.target import Target
from ipu_lm.training import graphcore
from ipu_lm.training.agreement import agree_on_weights
from ipu_lm.training.logs import Reporter, Tracker
from ipu_lm.training.predictor import Predictor, inference_plan
from ipu_lm.training.rates import learning_rate
from ipu_lm.training.run_folder import METRICS, RunFolder, RunRecord, without_nan
from ipu_lm.training.settings import RunSettings
from ipu_lm.training.start import earlier_metadata, find_start, folder_of, open_run
from ipu_lm.training.stopping import Deadline
from ipu_lm.training.task import InternalTask, Scores
from ipu_lm.training.trainer import Trainer, training_plan
from ipu_lm.training.validation import Validator

_PRESUMED_CALLS = 1000  # to the device, in a run whose length only its data can tell


@dataclass(frozen=True)
class RunResult:
    """What a run leaves: its record, its scores if any, and the step of its final weights."""

    record: RunRecord
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)
    step: int = 0
    logs: Sequence[list[dict[str, Any]]] = ()  # the lines of those that `run` was asked for

    @property
    def folder(self) -> Path:
        assert self.record.path is not None
        return self.record.path.resolve()


def run(
    make_task: Callable[[], InternalTask],
    settings: RunSettings,
    name: str | None,
    quicker: str = "fewer --steps",
    logs: Sequence[str] = (),
) -> RunResult:
    """Run a task: plan it, or train, export and evaluate it, as the settings ask.

    `name` begins the default folder's name. With neither it nor an `output_dir`, nothing is
    written. `quicker` is the advice to give if the run turns out to be long. The named `logs`
    are read while the processes are still joined, so that each of them gets the lines.
    """
    actions, deadline = settings.actions, Deadline(settings.actions.max_hours)
    with open_run(settings, name=name) as target, ExitStack() as stack:
        folder = folder_of(settings, name)
        distributed.agree({"the use of a folder": bool(folder)}, "give output_dir to all or none")
        if folder:
            target = dataclasses.replace(target, offload_dir=str(folder.path))
        stack.enter_context(one_commit_each(earlier_metadata(settings, folder).get("commits", {})))
        task = make_task()
        if actions.plan and folder:
            _show_plan(plan_without_data(task, settings, target), folder)
            return RunResult(folder)
        # Impossible settings are refused before any data is read.
        if actions.do_train:
            training_plan(task, settings, target, rows=1)
        else:
            Predictor(task.graph, (), settings, target)
        with folder or nullcontext():
            task.check_on(target)
            prepared = _Run(task, settings, target, folder)
            result = prepared.compile() if actions.compile_only else prepared.go(deadline, quicker)
            return dataclasses.replace(result, logs=[result.record.read_log(log) for log in logs])


def plan_without_data(task: InternalTask, settings: RunSettings, target: Target) -> Plan:
    """The plan that `--plan` shows."""
    execution = settings.execution
    if not settings.actions.do_train:
        return inference_plan(task.graph, target, execution, outputs=())
    if execution.rows_per_step == "auto":
        rows = task.rows_to_plan_for(settings.training.global_batch_size)
        logger.info(f"Planning for {rows} rows, one example in each; see --rows_per_step")
    else:
        rows = execution.rows_per_step
    plan = training_plan(task, settings, target, rows)
    if not settings.training.resume_from:  # which may start anywhere in the rate's schedule
        total = settings.training.steps or _PRESUMED_CALLS * execution.device_iterations
        rate = partial(learning_rate, settings.learning_rate, total_steps=total)
        check_rates(target, plan.program, range(total), rate)
    return plan


def _show_plan(plan: Plan, folder: RunFolder) -> None:
    text = str(plan)  # In every process, so that each is timed while the others compute too.
    if folder.is_writer:
        picture = folder.path / "timeline.png"
        print(text)
        folder.make()
        plan.draw(picture)
        print(f"Timeline: {picture}")
        if plan.problem:
            raise UserError("this plan is not expected to fit")


class _Run:
    """A run whose inputs have all been read and checked, so that nothing is refused later."""

    def __init__(
        self, task: InternalTask, settings: RunSettings, target: Target, folder: RunFolder | None
    ) -> None:
        self._task, self._settings, self._target, self._folder = task, settings, target, folder
        self._record, actions = folder or RunRecord(), settings.actions
        self._saver = None
        if folder and settings.output.save:
            self._saver = graphcore.Saver(settings.output, task.graph, target, folder)
        self._start = find_start(task, settings, folder)
        step = {"the starting step": self._start.state.step}
        distributed.agree(step, "every machine must see the same checkpoints")
        self._evaluation = task.evaluation() if actions.do_eval else None
        self._trainer, monitor = None, None
        if actions.do_train:
            self._trainer = Trainer(task, settings, target, self._record, self._start)
            monitor = self._trainer.monitor
        agree_on_weights(self._start.state.weights)
        if actions.early_stopping_patience and not monitor:
            logger.warning("No effect in a run that never validates: early_stopping_patience")
        self._predictor = None
        if scored := [each for each in (self._evaluation, monitor and monitor.evaluation) if each]:
            outputs = tuple(dict.fromkeys(name for each in scored for name in each.outputs))
            beside = self._trainer.spare_target if self._trainer and monitor else target
            self._predictor = Predictor(task.graph, outputs, settings, beside)
        self._tracker = Tracker()
        self._scores_at: Mapping[int, Scores] = {}  # those that validation has found already

    def compile(self) -> RunResult:
        if self._trainer:
            self._trainer.compile().close()
        if self._predictor:
            self._predictor.compile(self._start.state.weights, self._target).close()
        cache = self._target.ipu.cache_dir
        kept = f"the executable cache is {cache}" if cache else "with no cache, nothing is kept"
        logger.info(f"Compiled; {kept}")
        return RunResult(self._record)

    def go(self, deadline: Deadline, quicker: str) -> RunResult:
        folder, task, state = self._folder, self._task, self._start.state
        with self._tracker, closing(self._predictor) if self._predictor else nullcontext():
            if not folder:
                return RunResult(self._record, step=self._train(deadline, quicker).step)
            folder.begin()
            logger.info(f"Output folder: {folder.path}")
            folder.wandb_id = self._start.metadata.get("wandb_id")
            if folder.is_writer:
                folder.wandb_id = self._tracker.start(self._settings, folder.path, folder.wandb_id)

            was_finished = folder.is_finished(self._trainer.total if self._trainer else state.step)
            if self._trainer:
                state = self._train(deadline, quicker)
            elif folder.prefers_best(state.step, task.uses_best, or_so_far=not was_finished):
                state = folder.best_or(state)
            if was_finished:
                state = self._as_exported(folder, state)
            elif self._trainer and task.exports:
                folder.export(lambda path: task.export(path, state.weights, True))
            if self._saver:
                self._saver.save(state, self._tracker)
            return RunResult(folder, self._evaluate(folder, state), state.step)

    def _train(self, deadline: Deadline, quicker: str) -> State:
        trainer, settings, record = self._trainer, self._settings, self._record
        assert trainer is not None
        steps = self._start.state.step, trainer.total
        reporter = Reporter(record, self._tracker, *steps, settings.output.log_steps, quicker)
        if not (trainer.monitor and self._predictor):
            return trainer.run(reporter, None, deadline)
        patience = settings.actions.early_stopping_patience
        validator = Validator(trainer.monitor, patience, self._predictor, record, self._tracker)
        state = trainer.run(reporter, validator, deadline)
        if trainer.monitor.evaluation is self._evaluation:
            self._scores_at = validator.scores_at
        return state

    def _as_exported(self, folder: RunFolder, state: State) -> State:
        """Return the state to score for a finished run: `model/` if its checkpoint is gone."""
        first = self._start.state.step
        has_trained = self._trainer is not None and self._trainer.has_trained
        lost_best = folder.prefers_best(first, self._task.uses_best) and not folder.best()
        if not (has_trained or lost_best):
            return state
        logger.warning(f"The checkpoint behind {folder.model} is gone, and that model is kept")
        self._scores_at = {}
        return State(self._task.initial_weights(str(folder.model)), step=state.step)

    def _evaluate(self, folder: RunFolder, state: State) -> dict[str, float]:
        if not (self._evaluation and self._predictor):
            return {}
        if not (scores := self._scores_at.get(state.step)):
            with self._predictor.using(state.weights):
                scores = self._evaluation.score(self._predictor, state.step)
        metrics = json.dumps(without_nan(scores.metrics), indent=2) + "\n"
        folder.write_scores({**scores.files, METRICS: metrics})
        self._tracker.summarise(scores.metrics)
        headlines.info(format_figures(self._task.headline(scores.metrics)))
        if folder.is_writer:
            self._task.show_results(state.weights)
            if scores.closing_words:
                print(scores.closing_words)
        return scores.metrics
