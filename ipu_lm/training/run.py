"""One command: plan, train, export and evaluate a task."""

from __future__ import annotations

import dataclasses
import json
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Callable

from ipu_lm.backends import processes
from ipu_lm.backends.discovery import open_target
from ipu_lm.backends.poptorch.limits import check_updates
from ipu_lm.backends.session import Session
from ipu_lm.backends.state import State
from ipu_lm.config.files import preset_names
from ipu_lm.data.feed import Feed
from ipu_lm.errors import UserError, without_secrets
from ipu_lm.program.program import Program
from ipu_lm.program.target import Target
from ipu_lm.training import checkpoints, graphcore, save_hook
from ipu_lm.training.console import format_figures, logger, set_up_console
from ipu_lm.training.evaluator import Evaluator
from ipu_lm.training.idle_settings import report_idle_settings
from ipu_lm.training.programs import Programs
from ipu_lm.training.rates import learning_rate
from ipu_lm.training.run_folder import RunFolder
from ipu_lm.training.settings import RunSettings
from ipu_lm.training.start import find_start
from ipu_lm.training.stopping import Deadline
from ipu_lm.training.task import Monitor, Scores, Task
from ipu_lm.training.tracking import Tracker
from ipu_lm.training.trainer import Trainer
from ipu_lm.training.validation import Validator

_SMALLER_PRESETS = ("base", "tiny", "demo")


@dataclass(frozen=True)
class RunResult:
    folder: Path
    metrics: dict[str, float]  # empty if nothing was evaluated


def run_task(
    make_task: Callable[[], Task], settings: RunSettings, task_name: str, preset: str
) -> RunResult:
    """Do what the settings ask. `preset` only names the default folder."""
    actions = settings.actions
    deadline = Deadline(actions.max_hours)
    if not (actions.do_train or actions.do_eval or settings.output.save):
        raise UserError("--do_train and --do_eval are both False, which leaves nothing to do")
    if actions.profile and not actions.do_train:
        raise UserError("--profile records the first updates, and --do_train False makes none")
    save_hook.parse_command(actions.on_save)
    _refuse_secrets(settings)
    with open_target(settings.execution, only_planning=actions.plan) as target:
        set_up_console(settings.output.log_level, processes.process_index() == 0)
        if actions.compile_only and not target.is_ipu:
            raise UserError(f"--compile_only is for popxl and poptorch, not {target.backend}")
        logger.info(f"Back end: {target}")
        report_idle_settings(settings, target)
        folder = RunFolder(settings, f"{task_name}-{preset}")
        target = dataclasses.replace(target, offload_dir=str(folder.path))
        programs = Programs(make_task(), settings, target)
        if actions.plan:
            if folder.is_writer:
                folder.make()
                programs.show_plan(folder.path / "timeline.png")
            return RunResult(folder.path, {})
        programs.check_placement()
        with folder:
            run = _Run(programs, folder)
            if actions.compile_only:
                run.compile()
                return RunResult(folder.path, {})
            return RunResult(folder.path, run.execute(deadline, _quicker(task_name, preset)))


def _quicker(task_name: str, preset: str) -> str:
    """What to try instead of a long run: the first of the task's smaller presets."""
    first = {"large": 0, "tiny": 2, "demo": 3}.get(preset, 1)
    smaller = [name for name in _SMALLER_PRESETS[first:] if name in preset_names(task_name)]
    return f"--config {smaller[0]}, or fewer --steps" if smaller else "fewer --steps"


def _refuse_secrets(settings: RunSettings) -> None:
    """Settings are copied to config.yml, checkpoints and Weights & Biases, all but --on_save."""
    for section in dataclasses.asdict(settings).values():
        for name, value in section.items():
            if name != "on_save" and without_secrets(str(value)) != str(value):
                raise UserError(
                    f"--{name} holds a key or an address with a password or query, which would be "
                    "saved with the run. Download the file first, or set HF_TOKEN"
                )


@dataclass(frozen=True)
class _Training:
    feed: Feed
    total_steps: int
    program: Program
    monitor: Monitor | None


class _Run:
    """Constructing it reads and checks everything, so that nothing is refused once it trains."""

    def __init__(self, programs: Programs, folder: RunFolder) -> None:
        self._task, self._settings, self._folder = programs.task, programs.settings, folder
        self._target: Target = programs.target
        actions, output = self._settings.actions, self._settings.output
        self._saver = None
        if output.save:
            self._saver = graphcore.Saver(output, self._task.graph, self._target, folder)
        self._start = find_start(self._task, self._settings, folder)
        self._evaluation = self._task.evaluation() if actions.do_eval else None
        self._training = self._prepare_training(programs) if actions.do_train else None
        monitor = self._training and self._training.monitor
        scored = self._evaluation or (monitor.evaluation if monitor else None)
        self._evaluator = None
        if scored:
            program = programs.inference(scored.outputs)
            self._evaluator = Evaluator(self._task.graph, program, self._target)
        self._tracker = Tracker()

    def compile(self) -> None:
        for part in (self._training, self._evaluator):
            if part:
                self._session(part.program).close()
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
            if self._training:
                state, scores = self._train(self._training, deadline, quicker)
            if self._task.uses_best and (best := checkpoints.latest_checkpoint(folder.best)):
                logger.info(f"Taking the best weights, from step {best.state.step}")
                state, scores = best.state, None
            if self._training:
                self._task.export(folder.path / "model", state.weights, folder.is_writer)
                logger.info(f"Model saved in {folder.path / 'model'}")
            if self._saver:
                self._saver.save(state, self._tracker)
            if not (self._evaluation and self._evaluator):
                return {}
            scores = scores or self._evaluator.score(self._evaluation, state)
            self._publish(scores)
            return scores.metrics

    def _session(self, program: Program) -> Session:
        return Session(self._task.graph, program, self._target, self._start.state)

    def _prepare_training(self, programs: Programs) -> _Training:
        feed, training = self._task.feed(), self._settings.training
        if self._start.metadata.get("data", feed.fingerprint) != feed.fingerprint:
            raise UserError(
                "The training data or its tokenizer has changed since the checkpoint; choose "
                "another --output_dir, with --load to keep the weights"
            )
        total = training.steps or training.epochs * feed.epoch_steps
        if self._start.state.step > total:
            raise UserError(
                f"The checkpoint is at step {self._start.state.step}, past this run's {total}; "
                "raise --steps, which counts from the start of training"
            )
        if (warmup := self._settings.learning_rate.warmup_steps or 0) > total:
            logger.warning(f"The run ends at step {total}, inside its {warmup} --warmup_steps")
        if self._target.backend == "poptorch":
            check_updates(
                range(self._start.state.step, total),
                lambda step: learning_rate(self._settings.learning_rate, step, total),
                self._settings.execution.device_iterations,
            )
        return _Training(feed, total, programs.training(feed, total), self._task.monitor(feed))

    def _train(
        self, training: _Training, deadline: Deadline, quicker: str
    ) -> tuple[State, Scores | None]:
        """The final state and, if the last validation was the evaluation itself, its scores."""
        folder, start, state = self._folder, self._start, self._start.state
        validator = None
        if training.monitor and self._evaluator:
            validator = Validator(
                training.monitor, self._evaluator, folder, self._tracker, state.step
            )
        trainer = Trainer(
            self._task,
            self._settings,
            folder,
            self._tracker,
            training.feed,
            training.total_steps,
            validator,
            deadline,
            quicker,
        )
        if validator and trainer.is_validation_owed(state.step):
            validator.validate(state, start.metadata)  # the run ended between saving and this
        if state.step == training.total_steps:
            logger.info(f"Training is already complete, at step {state.step}")
        else:
            folder.remove_scores()
            with closing(self._session(training.program)) as session:
                last_checkpoint = trainer.run(session, start)
            # Read from disk, so that the session's memory is free for evaluation.
            state = checkpoints.open_checkpoint(last_checkpoint).state
        reusable = validator and validator.monitor.evaluation is self._evaluation
        return state, validator.last_scores if validator and reusable else None

    def _publish(self, scores: Scores) -> None:
        files = {**scores.files, "metrics.json": json.dumps(scores.metrics, indent=2) + "\n"}
        for name, text in files.items():
            self._folder.write_text(name, text)
        self._tracker.summarise(scores.metrics)
        logger.info(format_figures(scores.metrics))
        if scores.closing_words and self._folder.is_writer:
            print(scores.closing_words)
