"""The built-in tasks as functions."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, Mapping

from ipu_lm.api.catalogue import find_task
from ipu_lm.config.keywords import settings_from
from ipu_lm.core.errors import UserError
from ipu_lm.program.settings import ExecutionSettings
from ipu_lm.training.reporting import LOG
from ipu_lm.training.settings import RunSettings

if TYPE_CHECKING:
    from ipu_lm.training.task import Task

# A model predicts where it trained. The rest was chosen for training's memory.
_INHERITED = ("backend", "emulate", "precision", "target", "executable_cache_dir")
_DEFAULTS = ExecutionSettings()


@dataclass(frozen=True)
class TaskResult:
    """What a task left in its output folder. `metrics` is empty if nothing was evaluated."""

    metrics: dict[str, float]
    folder: Path
    _open_model: Callable[[], Any] = field(repr=False, compare=False)

    @cached_property
    def model(self) -> Any:
        """The trained model, ready to predict with."""
        return self._open_model()

    @property
    def losses(self) -> list[float]:
        """The loss of each step, including those before the run was resumed."""
        log = self.folder / LOG
        lines = log.read_text("utf-8").splitlines() if log.exists() else []
        losses = (json.loads(line)["loss"] for line in lines)
        return [float("nan") if loss is None else loss for loss in losses]


def squad(config: str | Path | None = None, **flags: Any) -> TaskResult:
    """Do what `ipu-lm squad` does. The result's model is a `QuestionAnswerer`."""

    def open_model(source: str, settings: Any) -> Any:
        from ipu_lm.tasks.squad.predictor import QuestionAnswerer

        length = settings.model.sequence_length
        return QuestionAnswerer(source, sequence_length=length, **_inherited(settings))

    return _run("squad", config, flags, open_model)


def sentiment(config: str | Path | None = None, **flags: Any) -> TaskResult:
    """Do what `ipu-lm sentiment` does. The result's model is a `Classifier`."""

    def open_model(source: str, settings: RunSettings) -> Any:
        from ipu_lm.tasks.sentiment.predictor import Classifier

        return Classifier(source, **_inherited(settings))

    return _run("sentiment", config, flags, open_model)


def pretrain(config: str | Path | None = None, **flags: Any) -> TaskResult:
    """Do what `ipu-lm pretrain` does. The result's model is Transformers' fill-mask pipeline."""

    def open_model(source: str, settings: RunSettings) -> Any:
        from transformers import pipeline

        return pipeline("fill-mask", model=source)

    return _run("pretrain", config, flags, open_model)


def run_task(
    task_class: Callable[[Any], Task], settings_class: type[RunSettings] = RunSettings, **flags: Any
) -> TaskResult:
    """Run a task of your own as the built-in ones run, with checkpoints, logs and resuming.

    `flags` fill `settings_class`, and `task_class` is called with the result.
    """
    from ipu_lm.training import run

    settings = settings_from(settings_class, flags)
    result = run.run_command(
        lambda: task_class(settings), settings, "own", task_class.__name__.lower()
    )
    folder = result.folder.resolve()

    def open_model() -> Any:
        raise UserError(f"only your task can open what it exported to {folder / 'model'}")

    return TaskResult(result.metrics, folder, open_model)


def _run(
    name: str,
    config: str | Path | None,
    flags: Mapping[str, Any],
    open_model: Callable[[str, Any], Any],
) -> TaskResult:
    task = find_task(name)
    settings = task.settings(config, flags)
    result = task.run(config, settings)
    folder = result.folder.resolve()
    return TaskResult(
        result.metrics, folder, lambda: open_model(_model_source(folder, settings), settings)
    )


def _model_source(folder: Path, settings: Any) -> str:
    """The run's own model or, if it only evaluated, the one that it was given."""
    if (folder / "model").is_dir():
        return str(folder / "model")
    given = settings.training.load or getattr(settings.model, "hf_model", None)
    if settings.actions.do_train or not given:
        raise UserError(f"the run in {folder} trained no model")
    return given


def _inherited(settings: RunSettings) -> dict[str, Any]:
    values = {name: getattr(settings.execution, name) for name in _INHERITED}
    return {name: value for name, value in values.items() if value != getattr(_DEFAULTS, name)}
