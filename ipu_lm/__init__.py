"""Train language models on Graphcore IPUs, or on a CPU with the same graphs.

What this module, `ipu_lm.testing` and `graphs` export is public. Everything else is private.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ipu_lm.api.planning import plan
    from ipu_lm.api.prediction import predict
    from ipu_lm.api.tasks import TaskResult, pretrain, run_task, sentiment, squad
    from ipu_lm.api.training import TrainResult, train
    from ipu_lm.backends.custom import popxl_rule, substitute
    from ipu_lm.backends.session import Session
    from ipu_lm.data.feed import FedStep, PackedFeed
    from ipu_lm.data.squad.decoding import AnswerSpan
    from ipu_lm.errors import UserError
    from ipu_lm.options import option
    from ipu_lm.program.plan import Plan
    from ipu_lm.storage import staged_folder
    from ipu_lm.tasks.encoder_model import EncoderModel
    from ipu_lm.tasks.model_settings import ModelSettings
    from ipu_lm.tasks.sentiment.predictor import Classification, Classifier
    from ipu_lm.tasks.squad.predictor import QuestionAnswerer
    from ipu_lm.training.console import logger
    from ipu_lm.training.inference import infer, open_inference
    from ipu_lm.training.loop import Update
    from ipu_lm.training.settings import RunSettings
    from ipu_lm.training.task import Monitor, Scores, Task

__all__ = [
    "AnswerSpan",
    "Classification",
    "Classifier",
    "EncoderModel",
    "FedStep",
    "ModelSettings",
    "Monitor",
    "PackedFeed",
    "Plan",
    "QuestionAnswerer",
    "RunSettings",
    "Scores",
    "Session",
    "Task",
    "TaskResult",
    "TrainResult",
    "Update",
    "UserError",
    "infer",
    "logger",
    "open_inference",
    "option",
    "plan",
    "popxl_rule",
    "predict",
    "pretrain",
    "run_task",
    "sentiment",
    "squad",
    "staged_folder",
    "substitute",
    "train",
]

# Each is imported on first use, so that `--help` and the pytest plugin don't wait for torch.
_EXPORTS = {
    "api.planning": ("plan",),
    "api.prediction": ("predict",),
    "api.tasks": ("TaskResult", "pretrain", "run_task", "sentiment", "squad"),
    "api.training": ("TrainResult", "train"),
    "backends.custom": ("popxl_rule", "substitute"),
    "backends.session": ("Session",),
    "data.feed": ("FedStep", "PackedFeed"),
    "data.squad.decoding": ("AnswerSpan",),
    "errors": ("UserError",),
    "options": ("option",),
    "program.plan": ("Plan",),
    "storage": ("staged_folder",),
    "tasks.encoder_model": ("EncoderModel",),
    "tasks.model_settings": ("ModelSettings",),
    "tasks.sentiment.predictor": ("Classification", "Classifier"),
    "tasks.squad.predictor": ("QuestionAnswerer",),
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
