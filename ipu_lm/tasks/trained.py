"""Finding the trained model that a user names, for the classes that predict with one."""

from __future__ import annotations

from pathlib import Path

from ipu_lm.config.schema import Settings
from ipu_lm.core.errors import UserError
from ipu_lm.training.checkpoints import Checkpoint, checkpoint_at
from ipu_lm.training.settings import stored_settings


def find_model(model: str | Path) -> str | Checkpoint:
    """A hub name or a model's folder, for which a run's folder stands too; or a checkpoint."""
    folder = Path(model).expanduser()
    if (folder / "config.json").is_file():
        return str(folder)
    if (folder / "model").is_dir():
        return str(folder / "model")
    if (folder / "config.yml").is_file():
        raise UserError(
            f"the run in {model} has no model yet; its command, repeated, finishes it. For its "
            f"latest weights, give {folder / 'checkpoints'}"
        )
    return checkpoint_at(folder) or str(model)


def settings_of(checkpoint: Checkpoint, settings_class: type[Settings], task: str) -> Settings:
    """The settings that made a checkpoint, from which its model and tokenizer are found again."""
    stored = checkpoint.metadata.get("settings", {})
    if commit := checkpoint.metadata.get("commits", {}).get(stored.get("hf_model")):
        stored = {**stored, "hf_revision": commit}  # Its branch may have moved on.
    settings = stored_settings(settings_class, stored)
    if settings is None:
        raise UserError(f"{checkpoint.path} is not a checkpoint of ipu-lm {task}")
    return settings
