"""One command: plan, train, export and evaluate a task."""

from __future__ import annotations

import dataclasses
import json
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Callable

from ipu_lm.backends.discovery import open_target
from ipu_lm.core import distributed
from ipu_lm.core.console import format_figures, headlines, logger, set_up_console
from ipu_lm.core.errors import UserError
from ipu_lm.core.state import State
from ipu_lm.training import checkpoints, graphcore
from ipu_lm.training.checkpointer import Checkpointer
from ipu_lm.training.course import Course, prepare_course
from ipu_lm.training.evaluator import Evaluator
from ipu_lm.training.idle_settings import report_idle_settings
from ipu_lm.training.programs import Programs
from ipu_lm.training.refusals import refuse_bad_settings
from ipu_lm.training.reporting import Reporter, quicker_run
from ipu_lm.training.run_folder import RunFolder, without_nan
from ipu_lm.training.settings import RunSettings
from ipu_lm.training.start import find_start
from ipu_lm.training.stopping import Deadline
from ipu_lm.training.task import Scores, Task
from ipu_lm.training.tracking import Tracker
from ipu_lm.training.trainer import Trainer
from ipu_lm.training.validation import Validator


@dataclass(frozen=True)
class RunResult:
    folder: Path
    metrics: dict[str, float]  # empty if nothing was evaluated


def run_command(
    make_task: Callable[[], Task], settings: RunSettings, task_name: str, preset: str
) -> RunResult:
    """Do what the settings ask. `preset` only names the default folder, and guides advice."""
    actions = settings.actions
    deadline = Deadline(actions.max_hours)
    refuse_bad_settings(settings)
    with open_target(settings.execution, only_planning=actions.plan) as target:
        set_up_console(settings.output.log_level, distributed.rank() == 0)
        if actions.compile_only and not target.is_ipu:
            raise UserError(f"--compile_only is for popxl and poptorch, not {target.backend}")
        headlines.info(f"Back end: {target}")
        report_idle_settings(settings, target)
        folder = RunFolder(settings, f"{task_name}-{preset}")
        target = dataclasses.replace(target, offload_dir=str(folder.path))
        programs = Programs(make_task(), settings, target)
        if actions.plan:
            _show_plan(programs, folder)
            return RunResult(folder.path, {})
        programs.check_settings()
        with folder:
            run = _Run(programs, folder)
            if actions.compile_only:
                run.compile()
                return RunResult(folder.path, {})
            return RunResult(folder.path, run.execute(deadline, quicker_run(task_name, preset)))


def _show_plan(programs: Programs, folder: RunFolder) -> None:
    if folder.is_writer:
        plan, picture = programs.plan(), folder.path / "timeline.png"
        print(plan)
        folder.make()
        plan.draw(picture)
        print(f"Timeline: {picture}")
        if plan.problem:
            raise UserError("this plan is not expected to fit")


class _Run:
    """Constructing it reads and checks everything, so that nothing is refused once it trains."""

    def __init__(self, programs: Programs, folder: RunFolder) -> None:
        task, settings, target = programs.task, programs.settings, programs.target
        self._task, self._settings, self._target, self._folder = task, settings, target, folder
        self._saver = None
        if settings.output.save:
            self._saver = graphcore.Saver(settings.output, task.graph, target, folder)
        self._start = find_start(task, settings, folder)
        self._evaluation = task.evaluation() if settings.actions.do_eval else None
        self._course = prepare_course(programs, self._start) if settings.actions.do_train else None
        monitor = self._course.monitor if self._course else None
        self._evaluator = None
        if scored := [each for each in (self._evaluation, monitor and monitor.evaluation) if each]:
            outputs = tuple(dict.fromkeys(name for each in scored for name in each.outputs))
            self._evaluator = Evaluator(task.graph, programs.inference(outputs), target)
        self._tracker = Tracker()

    def compile(self) -> None:
        if self._course:
            self._course.compile().close()
        if self._evaluator:
            self._evaluator.compile(self._start.state).close()
        cache = self._target.ipu.cache_dir
        kept = f"the executable cache is {cache}" if cache else "with no cache, nothing is kept"
        logger.info(f"Compiled; {kept}")

    def execute(self, deadline: Deadline, quicker: str) -> dict[str, float]:
        folder = self._folder
        folder.begin()
        logger.info(f"Output folder: {folder.path}")
        with ExitStack() as stack:
            stack.enter_context(self._tracker)
            if folder.is_writer:
                self._tracker.start(
                    self._settings, folder.path, self._start.metadata.get("wandb_id")
                )
            if self._evaluator:
                stack.enter_context(closing(self._evaluator))
            state, scores = self._start.state, None
            if self._course:
                state, scores = self._train(self._course, deadline, quicker)
            if self._task.uses_best and (best := checkpoints.latest_checkpoint(folder.best)):
                logger.info(f"Taking the best weights, from step {best.state.step}")
                state, scores = best.state, None
            if self._course:
                self._task.export(folder.path / "model", state.weights, folder.is_writer)
                logger.info(f"Model saved in {folder.path / 'model'}")
            if self._saver:
                self._saver.save(state, self._tracker)
            if not (self._evaluation and self._evaluator):
                return {}
            scores = scores or self._evaluator.score(self._evaluation, state)
            self._publish(scores)
            return scores.metrics

    def _train(
        self, course: Course, deadline: Deadline, quicker: str
    ) -> tuple[State, Scores | None]:
        """The final state and, if the last validation was the evaluation itself, its scores."""
        folder, tracker = self._folder, self._tracker
        reporter = Reporter(folder, tracker, course.steps, self._settings.output.log_steps, quicker)
        checkpointer = Checkpointer(course, folder, tracker.run_id)
        validator = None
        if course.monitor and self._evaluator:
            validator = Validator(course, course.monitor, self._evaluator, folder, tracker)
        state = Trainer(course, folder, reporter, checkpointer, validator, deadline).run()
        if validator and validator.monitor.evaluation is self._evaluation:
            return state, validator.last_scores
        return state, None

    def _publish(self, scores: Scores) -> None:
        metrics = without_nan(scores.metrics)
        files = {**scores.files, "metrics.json": json.dumps(metrics, indent=2) + "\n"}
        for name, text in files.items():
            self._folder.write_text(name, text)
        self._tracker.summarise(scores.metrics)
        headlines.info(format_figures(scores.metrics))
        if scores.closing_words and self._folder.is_writer:
            print(scores.closing_words)
