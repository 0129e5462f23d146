"""One command: plan, train, save, export and evaluate a task."""

from __future__ import annotations

import dataclasses
import json
import time
from contextlib import closing
from typing import Any, Callable, Sequence

from ipu_lm.backends import processes
from ipu_lm.backends.discovery import open_target
from ipu_lm.backends.session import Session
from ipu_lm.backends.state import State
from ipu_lm.data.feed import Feed
from ipu_lm.errors import UserError
from ipu_lm.program.plan import describe_plan
from ipu_lm.program.planner import plan_program
from ipu_lm.program.program import Program
from ipu_lm.program.target import Target
from ipu_lm.training import checkpoints
from ipu_lm.training.console import logger, set_up_console
from ipu_lm.training.identity import identity_of
from ipu_lm.training.loop import Update, train
from ipu_lm.training.rates import learning_rate
from ipu_lm.training.reporting import Reporter
from ipu_lm.training.run_folder import RunFolder
from ipu_lm.training.settings import RunSettings
from ipu_lm.training.start import Start, find_start
from ipu_lm.training.task import Evaluation, Task
from ipu_lm.training.tracking import Tracker

_SECONDS_BETWEEN_CHECKPOINTS = 30 * 60
# Fixed, so that one compiled program evaluates any data.
_EVALUATION_ROWS = 32
_SMALLER_PRESETS = {"large": "base", "tiny": "demo"}


def run_task(
    make_task: Callable[[], Task], settings: RunSettings, task_name: str, preset: str
) -> dict[str, float]:
    """Do what the settings ask, and return the validation metrics, if any."""
    actions = settings.actions
    set_up_console(settings.output.log_level, processes.process_index() == 0)
    if not (actions.do_train or actions.do_eval):
        raise UserError("--do_train and --do_eval are both False, which leaves nothing to do")
    folder = RunFolder(settings, f"{task_name}-{preset}")
    with open_target(settings.execution, only_planning=actions.plan) as target:
        if actions.compile_only and not target.is_ipu:
            raise UserError(f"--compile_only is for popxl and poptorch, not {target.backend}")
        logger.info(f"Back end: {target}")
        target = dataclasses.replace(target, offload_dir=str(folder.path))
        run = _Run(make_task(), settings, target, folder, preset)
        if actions.plan:
            run.show_plan()
            return {}
        return run.execute()


class _Run:
    def __init__(
        self, task: Task, settings: RunSettings, target: Target, folder: RunFolder, preset: str
    ) -> None:
        self._task, self._settings, self._target, self._folder = task, settings, target, folder
        self._quicker = f"--config {_SMALLER_PRESETS.get(preset, 'tiny')}, or fewer --steps"
        self._tracker = Tracker()

    def show_plan(self) -> None:
        rows = self._settings.execution.rows_per_step
        if rows == "auto":
            rows = self._settings.training.global_batch_size
            logger.info("Planning for one example a row; with packing, --rows_per_step is lower")
        program = self._training_program(rows, must_fit=False)
        plan = describe_plan(self._task.graph, program, self._target)
        if self._folder.is_writer:
            print(plan)
            self._folder.path.mkdir(parents=True, exist_ok=True)
            plan.draw(self._folder.path / "timeline.png")
            print(f"Timeline: {self._folder.path / 'timeline.png'}")

    def execute(self) -> dict[str, float]:
        """Everything that can be refused is checked before the first update."""
        actions, graph = self._settings.actions, self._task.graph
        # An impossible placement is refused before the data is read.
        self._training_program(1) if actions.do_train else self._inference_program(())
        start = find_start(self._task, self._settings, self._folder)
        feed = self._task.feed() if actions.do_train else None
        evaluation = self._task.evaluation() if actions.do_eval else None
        training = self._plan_training(feed, start) if feed else None
        inference = self._inference_program(evaluation.outputs) if evaluation else None
        if actions.compile_only:
            for program in filter(None, (training, inference)):
                Session(graph, program, self._target, start.state).close()
            logger.info(f"Compiled into {self._target.ipu.cache_dir}")
            return {}

        self._folder.create()
        logger.info(f"Output folder: {self._folder.path}")
        if self._settings.output.wandb and self._folder.is_writer:
            self._tracker.start(self._settings, self._folder.path, start.metadata.get("wandb_id"))
        succeeded = False
        try:
            state = start.state
            if feed and training:
                state = self._train(feed, training, start)
                model = self._folder.path / "model"
                self._task.export(model, state.weights, self._folder.is_writer)
                logger.info(f"Model saved in {model}")
            metrics = (
                self._evaluate(evaluation, inference, state) if evaluation and inference else {}
            )
            succeeded = True
            return metrics
        finally:
            self._tracker.finish(succeeded)

    def _training_program(self, rows: int, must_fit: bool = True) -> Program:
        return plan_program(
            self._task.graph,
            self._target,
            self._settings.execution,
            rows=rows,
            optimizer=self._settings.optimizer,
            must_fit=must_fit,
        )

    def _inference_program(self, outputs: Sequence[str]) -> Program:
        execution = self._settings.execution
        rows = _EVALUATION_ROWS if execution.rows_per_step == "auto" else execution.rows_per_step
        return plan_program(self._task.graph, self._target, execution, rows=rows, outputs=outputs)

    def _total_steps(self, feed: Feed) -> int:
        return self._settings.training.steps or self._settings.training.epochs * feed.epoch_steps

    def _plan_training(self, feed: Feed, start: Start) -> Program:
        if start.metadata.get("data", feed.fingerprint) != feed.fingerprint:
            raise UserError(
                "The training data or its tokenizer has changed since the checkpoint; choose "
                "another --output_dir, with --load to keep the weights"
            )
        total, rows = self._total_steps(feed), self._settings.execution.rows_per_step
        needed = feed.most_rows(total)
        if rows != "auto" and rows < needed:
            raise UserError(f"--rows_per_step is {rows}, but the fullest step needs {needed}")
        program = self._training_program(needed if rows == "auto" else rows)
        logger.info(
            f"Batch: {self._settings.training.global_batch_size} examples in up to {needed} packed "
            f"rows; room for {program.batch}; {total} updates, {feed.epoch_steps} an epoch"
        )
        blocks = ", ".join(block.name for block in program.blocks)
        logger.info(f"Schedule: {program.schedule} ({blocks}); offload: {program.offload}")
        return program

    def _train(self, feed: Feed, program: Program, start: Start) -> State:
        """Returns the final state, read from its checkpoint, so that the session can be freed."""
        settings, total = self._settings, self._total_steps(feed)
        steps = range(start.state.step, total)
        if not steps:
            logger.info(f"Training is already complete, at step {start.state.step}")
            return start.state
        session = Session(self._task.graph, program, self._target, start.state)
        reporter = Reporter(
            self._folder, self._tracker, steps, settings.output.log_steps, self._quicker
        )
        calls = train(
            session,
            feed.steps(start.metadata.get("position")),
            lambda step: learning_rate(settings.learning_rate, step, total),
            steps,
        )
        saved_at = time.monotonic()
        with closing(session), session, closing(reporter):
            for updates in calls:
                for update in updates:
                    reporter.report(update)
                if self._checkpoint_is_due(updates, total, saved_at):
                    metadata = self._metadata(feed, updates[-1])
                    path = self._folder.save_checkpoint(session.state(), metadata)
                    saved_at = time.monotonic()
                    logger.info(f"Checkpoint saved in {path}")
        return checkpoints.open_checkpoint(path).state

    def _checkpoint_is_due(self, updates: Sequence[Update], total: int, saved_at: float) -> bool:
        interval = self._settings.output.save_steps or total
        if any(update.step % interval == 0 or update.step == total for update in updates):
            return True
        after_next_call = time.monotonic() + sum(update.seconds for update in updates)
        return bool(processes.share(after_next_call - saved_at >= _SECONDS_BETWEEN_CHECKPOINTS))

    def _metadata(self, feed: Feed, update: Update) -> dict[str, Any]:
        return {
            "settings": identity_of(self._settings),
            "data": feed.fingerprint,
            "position": update.fed.position,
            "loss_scaling": self._settings.execution.loss_scaling,
            "wandb_id": self._tracker.run_id,
        }

    def _evaluate(self, evaluation: Evaluation, program: Program, state: State) -> dict[str, float]:
        session = Session(self._task.graph, program, self._target, State(state.weights))
        with closing(session), session:
            scores = evaluation.score(session)
        files = {**scores.files, "metrics.json": json.dumps(scores.metrics, indent=2) + "\n"}
        for name, text in files.items():
            self._folder.write_text(name, text)
        self._tracker.summarise(scores.metrics)
        logger.info(" ".join(f"{name}: {value:.6g}" for name, value in scores.metrics.items()))
        if scores.closing_words and self._folder.is_writer:
            print(scores.closing_words)
        return scores.metrics
