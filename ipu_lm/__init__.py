"""Train language models on Graphcore IPUs, or on a CPU with the same graphs.

What this module, `ipu_lm.testing` and `graphs` export is public. Everything else is private.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ipu_lm.backends.session import Session
    from ipu_lm.data.feed import FedStep, PackedFeed
    from ipu_lm.errors import UserError
    from ipu_lm.options import option
    from ipu_lm.storage import staged_folder
    from ipu_lm.tasks.encoder_model import EncoderModel
    from ipu_lm.tasks.model_settings import ModelSettings
    from ipu_lm.training.console import logger
    from ipu_lm.training.inference import infer, open_inference
    from ipu_lm.training.loop import Update
    from ipu_lm.training.settings import RunSettings
    from ipu_lm.training.task import Monitor, Scores, Task

__all__ = [
    "EncoderModel",
    "FedStep",
    "ModelSettings",
    "Monitor",
    "PackedFeed",
    "RunSettings",
    "Scores",
    "Session",
    "Task",
    "Update",
    "UserError",
    "infer",
    "logger",
    "open_inference",
    "option",
    "staged_folder",
]

# Each is imported on first use, so that `--help` and the pytest plugin don't wait for torch.
_EXPORTS = {
    "backends.session": ("Session",),
    "data.feed": ("FedStep", "PackedFeed"),
    "errors": ("UserError",),
    "options": ("option",),
    "storage": ("staged_folder",),
    "tasks.encoder_model": ("EncoderModel",),
    "tasks.model_settings": ("ModelSettings",),
    "training.console": ("logger",),
    "training.inference": ("infer", "open_inference"),
    "training.loop": ("Update",),
    "training.settings": ("RunSettings",),
    "training.task": ("Monitor", "Scores", "Task"),
}

if not TYPE_CHECKING:  # A type checker would accept any name from a module with `__getattr__`.

    def __getattr__(name: str) -> Any:
        for module, names in _EXPORTS.items():
            if name in names:
                return getattr(importlib.import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
