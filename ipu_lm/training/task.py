"""What a task gives the trainer: a graph, training data, an evaluation and an export."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Callable, Collection, Iterator, Mapping, Protocol, Sequence, Tuple

import numpy as np
from torch import Tensor

from graphs import Graph
from ipu_lm.backends.executor import Outputs
from ipu_lm.core.console import logger
from ipu_lm.core.errors import UserError
from ipu_lm.data.feed import Feed, StepBatch
from ipu_lm.program.target import Target
from ipu_lm.training.checkpoints import Checkpoint, check_shapes

# A Predictor, as much of it as a task sees.
Infer = Callable[
    [Sequence[Any], Callable[[Sequence[Any]], Mapping[str, np.ndarray]]],
    Iterator[Tuple[Sequence[Any], Outputs]],
]

FIRST_METRIC = ""  # as a monitor's metric, whichever its scores list first


@dataclass(frozen=True)
class Scores:
    """The result of an evaluation."""

    metrics: dict[str, float]
    files: Mapping[str, str] = field(default_factory=dict)  # more results: file name to text
    closing_words: str = ""

    def __post_init__(self) -> None:
        plain = {name: float(value) for name, value in self.metrics.items()}  # not NumPy's
        object.__setattr__(self, "metrics", plain)


class Evaluation(Protocol):
    """Validation data, with the way to score a model on it."""

    outputs: tuple[str, ...]  # the output streams that it reads

    def score(self, infer: Infer, step: int) -> Scores:
        """Run all validation data through `infer`, whose weights are from `step`."""


@dataclass(frozen=True)
class Monitor:
    """Validation during training. The weights with the best `metric` are kept in `best/`."""

    evaluation: Evaluation
    interval: int  # in updates; the last update is validated too
    metric: str
    greater_is_better: bool = True


@dataclass(frozen=True)
class StepResult:
    """One finished step of training."""

    step: int  # from 1
    batch: StepBatch
    learning_rate: float
    outputs: Outputs
    seconds: float
    waiting_seconds: float  # of `seconds`, those spent waiting for data

    @property
    def loss(self) -> float:
        return float(self.outputs["loss"].sum())

    @property
    def samples_per_second(self) -> float:
        return self.batch.samples / self.seconds

    @property
    def skipped(self) -> bool:
        return bool(self.outputs.get("skipped", False))


class Task(ABC):
    """A model with its data, evaluation and export. Subclass it, and pass that to `run_task`.

    Training minimises the sum of `loss`, so the task must weight its labels to get a mean.

    Constructing one reads neither weights nor data, so that `--plan` is quick.
    """

    graph: Graph  # its own weights are not read
    uses_best: bool = False  # export and evaluate the monitor's best weights, not the last

    @abstractmethod
    def feed(self) -> Feed:
        """Read and check the training data."""

    def evaluation(self) -> Evaluation:
        """Read and check the validation data."""
        raise UserError(f"{type(self).__name__} has no evaluation(), so it needs do_eval=False")

    def monitor(self, feed: Feed) -> Monitor | None:
        """The validation to make during training, if any."""
        return None

    @abstractmethod
    def initial_weights(self, source: str | None) -> Mapping[str, Tensor]:
        """Return the starting weights: those of the model `source`, if `load` gave one."""

    @abstractmethod
    def export(self, folder: Path, weights: Mapping[str, Tensor], write: bool) -> None:
        """Write the model for use elsewhere. Only rank 0 is called, and `write` is always true."""


class InternalTask(Task):
    """A task with the further hooks that the trainer calls.

    They are kept off `Task`, so that a new one never collides with a name in a user's subclass.
    """

    training_outputs: tuple[str, ...] = ("loss",)
    exports = True  # whether a finished run has a model/ folder and final scores
    export_folders: tuple[str, ...] = ("model",)  # all that `export` writes
    score_files: tuple[str, ...] = ()  # the names in its evaluation's `Scores.files`
    model_settings: Collection[str] = ()  # those that must match to score a trained run
    has_chosen_weights = False  # whether the user named the starting weights, and may score them
    reads_files = False  # whether its data comes through our readers, and not from the user's code
    # It ends the refusal to resume on other data.
    changed_data_advice = ", with --load to keep the weights"
    # Whether a thread may prepare the next step. Dropout draws from torch's global generator, so
    # this is safe only for a feed that never does.
    reads_ahead = False
    # Whether each process may alter its examples at random, while all take them in one order.
    may_augment = False

    def check_on(self, target: Target) -> None:
        """Refuse a model that this target would not compute as plain torch does."""

    def rate(self) -> Callable[[int], float] | None:
        """The learning rate after a number of steps, if the rate settings don't decide it."""
        return None

    def rows_to_plan_for(self, batch_size: int) -> int:
        """The most rows that a step could need, for planning without data."""
        return batch_size

    def describe_batch(self, batch_size: int) -> str:
        """What a step holds, in words."""
        return f"{batch_size} examples"

    def describe_update(self, update: StepResult) -> dict[str, float]:
        """The task's own figures to log with an update."""
        return {}

    def headline(self, metrics: Mapping[str, float]) -> Mapping[str, float]:
        """Select the final scores that are printed in the summary line."""
        return metrics

    def after_update(self, update: StepResult) -> None:
        """Act on an update that has been logged. If this raises, the run saves and ends."""

    def stored_architecture(self) -> Mapping[str, Any]:
        """JSON that checkpoints keep for `loaded_weights`, `continue_from` and `check_resumed`."""
        return {}

    def continue_from(self, architecture: Mapping[str, Any]) -> None:
        """Read data the way that the checkpoint's run did. Called before any is prepared."""

    def check_resumed(self, architecture: Mapping[str, Any]) -> None:
        """Refuse to continue a checkpoint of another model, where the settings can't tell."""

    def was_misread(self) -> bool:
        """Whether earlier readers gave other data, where the feed's fingerprint can't tell."""
        return False

    def stored_position(self, batch: StepBatch) -> Mapping[str, Any]:
        """JSON from which the feed continues after its latest batch."""
        return batch.position

    def loaded_weights(self, checkpoint: Checkpoint) -> Mapping[str, Tensor]:
        """The starting weights, when `--load` names a checkpoint of any task."""
        check_shapes(checkpoint.state, self.graph)
        logger.info(f"Starting from the weights in {checkpoint.path}")
        return checkpoint.state.weights

    def show_results(self, weights: Mapping[str, Tensor]) -> None:
        """Print what the final weights do, after they were scored. Only rank 0 is called."""

    def receive_weights(self, weights: Callable[[], Mapping[str, Tensor]]) -> None:
        """Take the trained weights when training ends or is cut short. Every rank is called."""
