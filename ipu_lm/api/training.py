"""`ipu_lm.train`, which makes a task of a user's graph and data, and runs it."""

from __future__ import annotations

import dataclasses
import math
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, Mapping, Sequence, Union

import numpy as np
import torch
from torch import Tensor

from graphs import Graph
from ipu_lm.api import contract
from ipu_lm.api.adapter import check_graph, check_outputs, for_training
from ipu_lm.api.examples import (
    Data,
    training_examples,
)
from ipu_lm.api.feed import ExampleFeed
from ipu_lm.api.settings import check_schedule, graph_settings, is_number, rate_function
from ipu_lm.api.validation import Metric, Validation
from ipu_lm.core.errors import UserError
from ipu_lm.data.feed import Feed, StepBatch
from ipu_lm.program.target import Target
from ipu_lm.training.run import run
from ipu_lm.training.run_folder import EARLY_STOP, LOG, VALIDATION_LOG
from ipu_lm.training.task import FIRST_METRIC, InternalTask, Monitor, StepResult

LearningRate = Union[float, Sequence[float], Callable[[int], float]]


@dataclass(frozen=True)
class Update:
    """The figures and outputs of one training step, which `train` passes to `on_step`."""

    step: int  # from 1
    loss: float
    learning_rate: float
    samples_per_second: float
    skipped: bool  # because its gradient was not finite
    outputs: dict[str, np.ndarray]  # those that `train` was asked for, with a row for each example


@dataclass(frozen=True)
class TrainResult:
    """The record of a run of `train`, including the steps before it was resumed."""

    losses: list[float] = dataclasses.field(repr=False)  # the mean loss of each step
    validations: list[dict[str, float]] = dataclasses.field(default_factory=list, repr=False)
    best_step: int | None = None  # the step of the weights that validated best


def train(
    graph: Graph,
    data: Data,
    *,
    learning_rate: LearningRate,
    on_step: Callable[[Update], object] | None = None,
    outputs: Sequence[str] = (),
    shuffle: bool = True,
    validation: Data | None = None,
    metric: Metric | None = None,
    greater_is_better: bool | None = None,
    **settings: Any,
) -> TrainResult:
    """Minimise the mean of the graph's `loss`, and write the weights back into its modules.

    `data` is a dict of arrays, a data set or iterable of examples, or a `DataLoader`.
    `learning_rate` is a number, a sequence with one for each step, or a function of the number of
    earlier steps. `on_step` gets each `Update`, which has the named `outputs` too.

    With `validation` data, the graph ends with the weights that had the lowest loss on it, or the
    best `metric(outputs, inputs)`. With an `output_dir` among the `settings`, the run is saved
    there, and the same call resumes it. docs/api.md lists the other settings.

    The weights are also written back after an interrupt, or an error in `data` or `on_step`.
    """
    check_graph(graph)
    check_outputs(graph, outputs)
    model = for_training(contract.cpu_copy(graph, widens_frozen=False))
    model.keep_outputs(graph.outputs if metric else ["loss", *outputs])
    examples = training_examples(model, data)
    given_rate = rate_function(learning_rate)
    peak = given_rate(0) if is_number(learning_rate) else None
    chosen = graph_settings(settings, peak, shuffle, examples.loader)
    if validation is None and (
        metric or chosen.validation.eval_steps or greater_is_better is not None
    ):
        raise UserError("metric, greater_is_better and eval_steps need validation data")
    if metric is None and greater_is_better:
        raise UserError("greater_is_better goes with a metric; without one, the lowest loss wins")

    feed = ExampleFeed(model, examples, chosen.training, shuffle)
    check_schedule(chosen, learning_rate, feed.epoch_steps)
    contract.check_shapes(graph, feed.first)
    contract.check_rows(graph, feed.first)
    monitor = None
    if validation is not None:
        interval = chosen.validation.eval_steps or feed.epoch_steps or sys.maxsize
        maximises = metric is not None and greater_is_better is not False
        monitor = Monitor(Validation(model, validation, metric), interval, FIRST_METRIC, maximises)
    rate = None if chosen.shapes_rate else given_rate
    task = _GraphTask(graph, model, feed, monitor, rate, on_step, outputs)
    result = run(lambda: task, chosen, name=None, quicker="fewer steps", logs=(LOG, VALIDATION_LOG))
    updates, validations = result.logs

    def figures(line: Mapping[str, Any]) -> dict[str, float]:
        return {k: math.nan if v is None else v for k, v in line.items() if k != EARLY_STOP}

    losses = [figures(line)["loss"] for line in updates]
    return TrainResult(losses, list(map(figures, validations)), result.step if monitor else None)


class _GraphTask(InternalTask):
    """A user's graph as a task. It trains a copy, and writes the weights back into the original."""

    uses_best, exports = True, False
    changed_data_advice = ""

    def __init__(
        self,
        original: Graph,
        model: Graph,
        feed: ExampleFeed,
        monitor: Monitor | None,
        rate: Callable[[int], float] | None,
        on_step: Callable[[Update], object] | None,
        outputs: Sequence[str],
    ) -> None:
        self._original, self.graph, self._feed, self._monitor = original, model, feed, monitor
        self._rate, self._on_step, self._outputs = rate, on_step, outputs
        self.training_outputs = tuple(dict.fromkeys(["loss", *outputs]))
        self.may_augment = feed.is_indexed

    def feed(self) -> Feed:
        return self._feed

    def check_on(self, target: Target) -> None:
        contract.check_step(self._original, self._feed.first, target.backend)

    def rate(self) -> Callable[[int], float] | None:
        return self._rate

    def monitor(self, feed: Feed) -> Monitor | None:
        return self._monitor

    def initial_weights(self, source: str | None) -> Mapping[str, Tensor]:
        return {name: tensor.detach() for name, tensor in self.graph.named_parameters()}

    def after_update(self, update: StepResult) -> None:
        if self._on_step:
            outputs = {name: update.outputs[name] for name in self._outputs}
            figures = update.loss, update.learning_rate, update.samples_per_second
            self._on_step(Update(update.step, *figures, update.skipped, outputs))

    def stored_architecture(self) -> Mapping[str, Any]:
        return {name: _signature(buffer) for name, buffer in self._original.named_buffers()}

    def check_resumed(self, architecture: Mapping[str, Any]) -> None:
        for name, signature in self.stored_architecture().items():
            if not math.isclose(signature, architecture.get(name, signature), rel_tol=1e-6):
                raise UserError(
                    f"the buffer {name} has changed since the checkpoint, which holds only "
                    "parameters; if it is random, call torch.manual_seed before building the graph"
                )

    def stored_position(self, batch: StepBatch) -> Mapping[str, Any]:
        return self._feed.stored_position(batch)

    def receive_weights(self, weights: Callable[[], Mapping[str, Tensor]]) -> None:
        trained = weights()
        for _ in trained.values():
            pass  # Reading one may raise, and the graph must get all of them or none.
        with torch.no_grad():
            for name, parameter in self._original.named_parameters():
                tensor = trained[name]
                # A frozen one may be rounded in a checkpoint of format 1. If it differs by
                # more, the run trained with another, and the trained ones go with it.
                if parameter.requires_grad or not _is_rounded(parameter, tensor):
                    parameter.copy_(tensor)

    def export(self, folder: Path, weights: Mapping[str, Tensor], write: bool) -> None:
        """Write nothing, since the trained weights go back into the user's modules."""


def _is_rounded(original: Tensor, copy: Tensor) -> bool:
    precisions = torch.float32, torch.float16, torch.bfloat16
    return any(torch.equal(original.cpu().to(each), copy.to(each)) for each in precisions)


def _signature(tensor: Tensor) -> float:
    """Summarise a tensor as one number, which rounding differences barely change."""
    values = tensor.detach().cpu().flatten().double().nan_to_num().atan() + 2  # all above 0
    return float(values @ torch.linspace(1, 2, len(values), dtype=torch.float64))
