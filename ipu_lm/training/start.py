"""Where a run starts from: its own folder, then --resume_from, --load, or the task's model."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Mapping

from ipu_lm.backends.state import State
from ipu_lm.errors import UserError
from ipu_lm.training import checkpoints, graphcore
from ipu_lm.training.console import logger
from ipu_lm.training.identity import differences
from ipu_lm.training.run_folder import RunFolder
from ipu_lm.training.settings import RateSettings, RunSettings
from ipu_lm.training.task import Task

_MAY_CHANGE_IN_A_NEW_FOLDER = (
    *(rate_field.name for rate_field in dataclasses.fields(RateSettings)),
    *("steps", "epochs", "load", "resume_from"),
)


@dataclass(frozen=True)
class Start:
    state: State
    metadata: Mapping[str, Any] = field(default_factory=dict)  # of the checkpoint continued


def find_start(task: Task, settings: RunSettings, folder: RunFolder) -> Start:
    training = settings.training
    if training.load and training.resume_from:
        raise UserError("--load and --resume_from both say where to start; give one of them")
    if own := checkpoints.latest_checkpoint(folder.checkpoints):
        if changed := differences(settings, own.metadata.get("settings", {})):
            raise UserError(
                f"{folder.path} holds a run with other settings: {'; '.join(changed)}. Repeat "
                "them, or choose another --output_dir"
            )
        return _continued(own, task, settings)
    if training.resume_from:
        other = _checkpoint_at(Path(training.resume_from))
        if other is None:
            raise UserError(f"--resume_from {training.resume_from}: there is no checkpoint there")
        stored = other.metadata.get("settings", {})
        if changed := differences(settings, stored, _MAY_CHANGE_IN_A_NEW_FOLDER):
            raise UserError(
                f"--resume_from lets only the rate and the steps change, but {'; '.join(changed)}. "
                "To take the weights alone, use --load"
            )
        start = _continued(other, task, settings)
        return Start(start.state, {**start.metadata, "wandb_id": None})
    if training.load and (loaded := _checkpoint_at(Path(training.load))):
        return Start(State(task.loaded_weights(loaded), seed=training.seed))
    if training.load and graphcore.is_checkpoint(training.load):
        weights = graphcore.load_weights(training.load, task.graph, training.seed)
        return Start(State(weights, seed=training.seed))
    return Start(State(task.initial_weights(training.load), seed=training.seed))


def _continued(checkpoint: checkpoints.Checkpoint, task: Task, settings: RunSettings) -> Start:
    state = checkpoint.state
    checkpoints.check_shapes(state, task.graph)
    if checkpoint.metadata.get("loss_scaling") != settings.execution.loss_scaling:
        state = dataclasses.replace(state, loss_scale=None)
    logger.info(f"Resuming from {checkpoint.path}")
    return Start(state, checkpoint.metadata)


def _checkpoint_at(path: Path) -> checkpoints.Checkpoint | None:
    """`path` may be a checkpoint, a folder of them, or a run's folder."""
    if not path.is_dir():
        return None
    if checkpoints.is_checkpoint(path):
        return checkpoints.open_checkpoint(path)
    inner = path / "checkpoints"
    return checkpoints.latest_checkpoint(inner if inner.is_dir() else path)
