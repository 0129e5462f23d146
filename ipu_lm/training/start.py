"""Where a run starts from: its own folder, then --resume_from, --load, or the task's model."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Mapping

from torch import Tensor

from ipu_lm.core.console import logger
from ipu_lm.core.errors import UserError
from ipu_lm.core.state import State
from ipu_lm.training import checkpoints, graphcore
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
    checkpoint: Path | None = None


def find_start(task: Task, settings: RunSettings, folder: RunFolder) -> Start:
    training = settings.training
    if own := checkpoints.latest_checkpoint(folder.checkpoints):
        _check_same_run(settings, own, folder)
        return _continued(own, task, settings)
    folder.check_unused()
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
        return dataclasses.replace(start, metadata={**start.metadata, "wandb_id": None})
    load = training.load
    if not (load or settings.actions.do_train):
        if (folder.path / "model").is_dir():
            load = str(folder.path)
        elif "hf_model" not in settings.actions.given:
            logger.warning(
                f"{folder.path} holds no trained run, so this scores the starting weights. "
                "To score a run, repeat its flags or give its --output_dir"
            )
    return Start(State(_weights(task, load, training.seed), seed=training.seed))


def _weights(task: Task, load: str | None, seed: int) -> Mapping[str, Tensor]:
    if load is None:
        return task.initial_weights(None)
    if loaded := _checkpoint_at(Path(load)):
        return task.loaded_weights(loaded)
    if Path(load, "config.yml").is_file() and Path(load, "model").is_dir():
        return task.initial_weights(str(Path(load, "model")))  # its checkpoints were deleted
    if graphcore.is_checkpoint(load):
        return graphcore.load_weights(load, task.graph, seed)
    return task.initial_weights(load)


def _check_same_run(settings: RunSettings, own: checkpoints.Checkpoint, folder: RunFolder) -> None:
    stored = own.metadata.get("settings", {})
    # To score a run, it is enough to describe its model, and to ask for no other weights.
    sources = (name for name in ("load", "resume_from") if getattr(settings.training, name))
    fixed = {
        *vars(getattr(settings, "model", settings)),
        *set(sources) & set(settings.actions.given),
    }
    allowed = () if settings.actions.do_train else [name for name in stored if name not in fixed]
    if changed := differences(settings, stored, allowed):
        only_length_or_rate = not differences(settings, stored, _MAY_CHANGE_IN_A_NEW_FOLDER)
        continues = only_length_or_rate and settings.actions.do_train
        how = f", with --resume_from {folder.path} to continue this run" * continues
        raise UserError(
            f"{folder.path} holds a run with other settings: {'; '.join(changed)}. Repeat "
            f"them, or choose another --output_dir{how}"
        )


def _continued(checkpoint: checkpoints.Checkpoint, task: Task, settings: RunSettings) -> Start:
    state = checkpoint.state
    checkpoints.check_shapes(state, task.graph)
    if checkpoint.metadata.get("loss_scaling") != settings.execution.loss_scaling:
        state = dataclasses.replace(state, loss_scale=None)
    logger.info(f"Resuming from {checkpoint.path}")
    return Start(state, checkpoint.metadata, checkpoint.path)


def _checkpoint_at(path: Path) -> checkpoints.Checkpoint | None:
    """`path` may be a checkpoint, a folder of them, or a run's folder."""
    if not path.is_dir():
        return None
    if checkpoints.is_checkpoint(path):
        return checkpoints.open_checkpoint(path)
    inner = path / "checkpoints"
    return checkpoints.latest_checkpoint(inner if inner.is_dir() else path)
