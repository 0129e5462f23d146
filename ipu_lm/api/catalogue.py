"""The built-in tasks, which are both commands and functions. Listing them imports no torch."""

from __future__ import annotations

import importlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Mapping

from ipu_lm.config.resolve import resolve_settings
from ipu_lm.config.schema import suggestion
from ipu_lm.core.errors import UserError
from ipu_lm.tasks.pretrain.settings import PretrainSettings
from ipu_lm.tasks.sentiment.settings import SentimentSettings
from ipu_lm.tasks.squad.settings import SquadSettings
from ipu_lm.training.settings import RunSettings

if TYPE_CHECKING:
    from ipu_lm.training.run import RunResult
    from ipu_lm.training.task import Task

_TRAINING_DATA = ("train_file", "input_files", "aclimdb_path")


@dataclass(frozen=True)
class TaskCommand:
    name: str
    summary: str
    settings_class: type[RunSettings]
    task_class: str  # in ipu_lm.tasks.NAME.task
    default_preset: str

    def settings(self, config: str | Path | None, flags: Mapping[str, Any]) -> RunSettings:
        chosen = str(config or self.default_preset)
        return resolve_settings(self.name, self.settings_class, chosen, flags)

    def make_task(self, settings: RunSettings) -> Task:
        module = importlib.import_module(f"ipu_lm.tasks.{self.name}.task")
        return getattr(module, self.task_class)(settings)

    def run(self, config: str | Path | None, settings: RunSettings) -> RunResult:
        from ipu_lm.training.run import run_command

        def make_task() -> Task:
            if not settings.actions.plan:
                _check_data_exists(settings)
            return self.make_task(settings)

        preset = Path(config or self.default_preset).stem.lower()
        return run_command(make_task, settings, self.name, preset)


TASKS = (
    TaskCommand("squad", "Fine-tune BERT to answer questions.", SquadSettings, "SquadTask", "base"),
    TaskCommand(
        "sentiment", "Train a classifier of texts.", SentimentSettings, "SentimentTask", "lstm"
    ),
    TaskCommand(
        "pretrain",
        "Pre-train BERT, ALBERT, RoBERTa, ERNIE or SKEP.",
        PretrainSettings,
        "PretrainTask",
        "base_128",
    ),
)


def find_task(name: str) -> TaskCommand:
    tasks = {task.name: task for task in TASKS}
    if name not in tasks:
        raise UserError(f"{name} is not one of {', '.join(tasks)}{suggestion(name, tasks)}")
    return tasks[name]


def _check_data_exists(settings: Any) -> None:
    """A mistyped name is refused before the model is fetched, which can take minutes."""
    given, actions = {**vars(settings.data), **vars(settings.validation)}, settings.actions
    names = [*_TRAINING_DATA * actions.do_train, *["validation_file"] * actions.do_eval]
    for name in filter(given.get, names):
        if isinstance(given[name], tuple):  # pre-training's, which may be patterns
            from ipu_lm.tasks.pretrain.data.shards import find_files

            find_files(given[name])
        elif not os.path.exists(given[name]):
            raise UserError(f"--{name} {given[name]}: there is no such file")
