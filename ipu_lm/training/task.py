"""What a task gives the run."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Mapping, Protocol

from torch import Tensor

from graphs import Graph
from ipu_lm.core.console import logger
from ipu_lm.core.errors import UserError
from ipu_lm.data.feed import Feed
from ipu_lm.training.checkpoints import Checkpoint, check_shapes
from ipu_lm.training.inference import Infer
from ipu_lm.training.loop import StepResult


@dataclass(frozen=True)
class Scores:
    metrics: dict[str, float]
    files: Mapping[str, str] = field(default_factory=dict)  # more results: file name to text
    closing_words: str = ""

    def __post_init__(self) -> None:
        plain = {name: float(value) for name, value in self.metrics.items()}  # not NumPy's
        object.__setattr__(self, "metrics", plain)


class Evaluation(Protocol):
    outputs: tuple[str, ...]  # the output streams that it reads

    def score(self, infer: Infer, step: int) -> Scores:
        """Run all validation data through `infer`, whose weights are from `step`."""


@dataclass(frozen=True)
class Monitor:
    """Validation during training. The weights that score highest are kept in `best/`."""

    evaluation: Evaluation
    interval: int  # in updates; the last update is validated too
    metric: str


class Task(ABC):
    """Constructing one reads neither weights nor data, so that `--plan` is quick."""

    graph: Graph  # on the meta device
    training_outputs: tuple[str, ...] = ("loss",)
    uses_best: bool = False  # export and evaluate the monitor's best weights, not the last

    def stored_architecture(self) -> Mapping[str, Any]:
        """JSON that checkpoints keep for `loaded_weights`."""
        return {}

    def describe_update(self, update: StepResult) -> dict[str, float]:
        """Figures of its own to log with an update."""
        return {}

    def monitor(self, feed: Feed) -> Monitor | None:
        return None

    def rows_to_plan_for(self, batch_size: int) -> int:
        """The most rows that a step could need, for planning without data."""
        return batch_size

    def describe_batch(self, batch_size: int) -> str:
        """What a step holds."""
        return f"{batch_size} examples"

    @abstractmethod
    def feed(self) -> Feed:
        """Read and check the training data."""

    def evaluation(self) -> Evaluation:
        """Read and check the validation data."""
        raise UserError(f"{type(self).__name__} has no evaluation(), so it needs do_eval=False")

    @abstractmethod
    def initial_weights(self, source: str | None) -> Mapping[str, Tensor]:
        """Those of the model `source`, or without one, those that the settings name."""

    def loaded_weights(self, checkpoint: Checkpoint) -> Mapping[str, Tensor]:
        """The starting weights, when `--load` names a checkpoint of any task."""
        check_shapes(checkpoint.state, self.graph)
        logger.info(f"Starting from the weights in {checkpoint.path}")
        return checkpoint.state.weights

    @abstractmethod
    def export(self, folder: Path, weights: Mapping[str, Tensor], write: bool) -> None:
        """Write the model for use elsewhere. Without `write`, only read the weights in order."""
