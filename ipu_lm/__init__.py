"""Train language models on Graphcore IPUs, or on a CPU with the same graphs.

What this module, `ipu_lm.testing`, `ipu_lm.task_kit` and `graphs` export is public, with the
members that docs/api.md lists. Everything else is private.
"""

import importlib as _importlib
from typing import TYPE_CHECKING, Any

from ipu_lm import backends as _backends  # noqa: F401 - it registers the back ends

if TYPE_CHECKING:
    from ipu_lm.api.planning import plan as plan
    from ipu_lm.api.prediction import predict as predict
    from ipu_lm.api.tasks import TaskResult as TaskResult
    from ipu_lm.api.tasks import finetune as finetune
    from ipu_lm.api.tasks import pretrain as pretrain
    from ipu_lm.api.tasks import sentiment as sentiment
    from ipu_lm.api.tasks import squad as squad
    from ipu_lm.api.to_graph import to_graph as to_graph
    from ipu_lm.api.training import TrainResult as TrainResult
    from ipu_lm.api.training import Update as Update
    from ipu_lm.api.training import train as train
    from ipu_lm.backends.custom import popxl_rule as popxl_rule
    from ipu_lm.backends.custom import substitute as substitute
    from ipu_lm.core.errors import UserError as UserError
    from ipu_lm.program.plan import Plan as Plan
    from ipu_lm.tasks.finetune.generator import TextGenerator as TextGenerator
    from ipu_lm.tasks.sentiment.predictor import Classification as Classification
    from ipu_lm.tasks.sentiment.predictor import Classifier as Classifier
    from ipu_lm.tasks.squad.decoding import AnswerSpan as AnswerSpan
    from ipu_lm.tasks.squad.predictor import QuestionAnswerer as QuestionAnswerer

# Each name is imported on first use, so that `--help` doesn't wait for torch.
_SOURCES = {
    "Classification": "tasks.sentiment.predictor",
    "Classifier": "tasks.sentiment.predictor",
    "plan": "api.planning",
    "predict": "api.prediction",
    "QuestionAnswerer": "tasks.squad.predictor",
    "TaskResult": "api.tasks",
    "TextGenerator": "tasks.finetune.generator",
    "finetune": "api.tasks",
    "pretrain": "api.tasks",
    "sentiment": "api.tasks",
    "squad": "api.tasks",
    "to_graph": "api.to_graph",
    "TrainResult": "api.training",
    "Update": "api.training",
    "train": "api.training",
    "popxl_rule": "backends.custom",
    "substitute": "backends.custom",
    "AnswerSpan": "tasks.squad.decoding",
    "UserError": "core.errors",
    "Plan": "program.plan",
}
__all__ = sorted(_SOURCES)


def __getattr__(name: str) -> Any:
    if name not in _SOURCES:
        raise AttributeError(f"module 'ipu_lm' has no attribute {name!r}")
    return getattr(_importlib.import_module(f"ipu_lm.{_SOURCES[name]}"), name)


def __dir__() -> "list[str]":
    return __all__
