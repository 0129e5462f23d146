"""Tasks as functions: the built-in ones, and `run_task` for a user's own."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Callable, Mapping

from torch import Tensor

from ipu_lm.config.resolve import settings_from
from ipu_lm.core.errors import UserError
from ipu_lm.core.state import LazyTensors
from ipu_lm.data.feed import Feed
from ipu_lm.program.settings import ExecutionSettings
from ipu_lm.tasks.catalogue import find_task
from ipu_lm.training.run import run
from ipu_lm.training.run_folder import LOG
from ipu_lm.training.settings import RunSettings
from ipu_lm.training.task import Evaluation, InternalTask, Monitor, Task

# A model predicts where it trained. The rest was chosen for training's memory.
_INHERITED = ("backend", "emulate", "precision", "target", "executable_cache_dir")
_DEFAULTS = ExecutionSettings()


@dataclass(frozen=True)
class TaskResult:
    """The scores, folder and model of a task's run. `metrics` is empty if nothing was scored."""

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
    """Fine-tune a model for question answering, as `ipu-lm squad` does.

    `config` is a preset or a YAML file. The result's `model` is a `QuestionAnswerer`.
    """
    return _run("squad", config, flags)


def sentiment(config: str | Path | None = None, **flags: Any) -> TaskResult:
    """Train a text classifier, as `ipu-lm sentiment` does.

    `config` is a preset or a YAML file. The result's `model` is a `Classifier`.
    """
    return _run("sentiment", config, flags)


def pretrain(config: str | Path | None = None, **flags: Any) -> TaskResult:
    """Pre-train a language model, as `ipu-lm pretrain` does.

    `config` is a preset or a YAML file. The result's `model` is a Transformers pipeline.
    """
    return _run("pretrain", config, flags)


def finetune(config: str | Path | None = None, **flags: Any) -> TaskResult:
    """Fine-tune a model on chats, pairs or texts, as `ipu-lm finetune` does.

    `config` is a preset or a YAML file. The result's `model` is a `TextGenerator`.
    """
    return _run("finetune", config, flags)


def run_task(
    task_class: Callable[[Any], Task], settings_class: type[RunSettings] = RunSettings, **flags: Any
) -> TaskResult:
    """Run a task of your own as the built-in ones run, with checkpoints, logs and resuming.

    `flags` fill `settings_class`, and `task_class` is called with the result.
    """
    settings, name = settings_from(settings_class, flags), f"own-{task_class.__name__.lower()}"
    result = run(lambda: _KitTask(task_class(settings), settings), settings, name)
    folder = result.folder

    def open_model() -> Any:
        raise UserError(f"only your task can open what it exported to {folder / 'model'}")

    return TaskResult(result.metrics, folder, open_model)


class _KitTask(InternalTask):
    """A user's task, of which only the documented members are read."""

    def __init__(self, task: Task, settings: RunSettings) -> None:
        self._task, self.graph = task, task.graph
        self.model_settings = tuple(vars(getattr(settings, "model", settings)))

    @property
    def uses_best(self) -> bool:  # type: ignore[override]
        return self._task.uses_best

    def feed(self) -> Feed:
        return self._task.feed()

    def evaluation(self) -> Evaluation:
        return self._task.evaluation()

    def monitor(self, feed: Feed) -> Monitor | None:
        return self._task.monitor(feed)

    def initial_weights(self, source: str | None) -> Mapping[str, Tensor]:
        return self._task.initial_weights(source)

    def export(self, folder: Path, weights: Mapping[str, Tensor], write: bool) -> None:
        def widened(name: str) -> Tensor:  # A frozen one has the type that it came in.
            tensor = weights[name]
            return tensor.float() if tensor.is_floating_point() else tensor

        self._task.export(folder, LazyTensors(weights, widened), write)


def _run(name: str, config: str | Path | None, flags: Mapping[str, Any]) -> TaskResult:
    task = find_task(name)
    settings = task.settings(config, flags)
    result = task.run(config, settings)
    folder = result.folder

    def open_model() -> Any:
        return task.open_model(_model_source(folder, settings), settings, _inherited(settings))

    return TaskResult(result.metrics, folder, open_model)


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
