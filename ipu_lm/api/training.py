"""`ipu_lm.train`: a user's graph through the one training loop."""

from __future__ import annotations

import dataclasses
import itertools
import math
import numbers
import sys
import zlib
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any, Callable, Iterator, Mapping, Sequence, Union

import numpy as np
import torch

from graphs import Graph
from ipu_lm.api import contract
from ipu_lm.api.adapter import check_graph, check_outputs, for_training
from ipu_lm.api.examples import Data
from ipu_lm.api.feed import epochs_of, training_examples, weighted
from ipu_lm.api.planning import GraphSettings
from ipu_lm.backends.discovery import open_target
from ipu_lm.backends.session import Session
from ipu_lm.config.keywords import settings_from
from ipu_lm.core import distributed
from ipu_lm.core.console import headlines, logger, progress_bar, set_up_console
from ipu_lm.core.errors import Stopped, UserError
from ipu_lm.core.state import State
from ipu_lm.data.feed import StepBatch
from ipu_lm.program.planner import check_rates, fitting_program
from ipu_lm.training import loop
from ipu_lm.training.idle_settings import report_idle_settings
from ipu_lm.training.settings import RunSettings
from ipu_lm.training.stopping import StopSignals

LearningRate = Union[float, Sequence[float], Callable[[int], float]]


@dataclass(frozen=True)
class Update:
    """One step of `train`."""

    step: int  # from 1
    loss: float
    learning_rate: float
    samples_per_second: float
    skipped: bool  # because its gradient was not finite
    outputs: dict[str, np.ndarray]  # those that `train` was asked for, with a row for each example


@dataclass(frozen=True)
class TrainResult:
    """`losses` has the mean loss of each step."""

    losses: list[float] = dataclasses.field(repr=False)


def train(
    graph: Graph,
    data: Data,
    *,
    learning_rate: LearningRate,
    on_step: Callable[[Update], object] | None = None,
    outputs: Sequence[str] = (),
    shuffle: bool = True,
    **settings: Any,
) -> TrainResult:
    """Minimise the mean of the graph's `loss`, and write the weights back into its modules.

    `data` is a dict of arrays, or a data set or iterable of examples. `learning_rate` is a number,
    a sequence with one for each step, or a function of the number of earlier steps. `on_step`
    gets each `Update`, which has the named `outputs` too. `settings` are `steps`, `epochs`,
    `global_batch_size`, `seed`, and the command line's optimiser and execution settings.

    The weights are also written back after an interrupt, or an error in `data` or `on_step`.
    """
    check_graph(graph)
    chosen, model = GraphSettings.of(settings), for_training(contract.cpu_copy(graph))
    training, batch_size = chosen.training, chosen.training.global_batch_size
    check_outputs(graph, outputs)
    examples = training_examples(model, data)
    total = training.steps
    if total is None and examples.count:
        total = training.epochs * math.ceil(examples.count / batch_size)
    rate = _rate_function(learning_rate, total)
    epochs = None if training.steps else training.epochs
    batches = epochs_of(examples, batch_size, epochs, training.seed if shuffle else None)
    first = next(batches)
    contract.check_shapes(graph, first)
    contract.check_rows(graph, first)

    with open_target(chosen.execution) as target:
        set_up_console(None, distributed.rank() == 0)
        headlines.info(f"Back end: {target}")
        report_idle_settings(settings_from(RunSettings, settings), target)
        program = fitting_program(chosen.plan(model, target, outputs))
        if total:
            check_rates(target, program, range(total), rate)
        rows = program.batch.rows if target.is_ipu else 0
        feed = (
            StepBatch(weighted(model, batch, rows), len(next(iter(batch.values()))), {})
            for batch in itertools.chain([first], batches)
        )
        weights = {name: tensor.detach() for name, tensor in model.named_parameters()}
        _check_same_everywhere(weights)
        state = State(weights, seed=training.seed)
        with closing(Session(model, program, target, state)) as session, session:
            try:
                losses = list(_losses(session, feed, rate, total, on_step, outputs))
            except BaseException:
                try:
                    _write_back(session, graph)
                except UserError:
                    logger.warning("An update failed, so the graph keeps its starting weights")
                raise
            _write_back(session, graph)
    return TrainResult(losses)


def _check_same_everywhere(weights: Mapping[str, torch.Tensor]) -> None:
    """Replicas exchange only gradients, so those that start apart would stay apart."""
    checksums = tuple(zlib.crc32(tensor.contiguous().numpy().data) for tensor in weights.values())
    if len(set(distributed.gather(checksums))) > 1:
        raise UserError(
            "the processes start from different weights; call torch.manual_seed with the same "
            "number in each, before building the graph"
        )


def _losses(
    session: Session,
    feed: Iterator[StepBatch],
    rate: Callable[[int], float],
    total: int | None,
    on_step: Callable[[Update], object] | None,
    outputs: Sequence[str],
) -> Iterator[float]:
    """Without a `total`, it trains until the feed ends."""
    with ExitStack() as stack:
        signals = stack.enter_context(StopSignals("keeping the weights"))
        bar = stack.enter_context(progress_bar("Training", total, "step"))
        calls = loop.run_updates(session, feed, rate, range(total or sys.maxsize))
        for updates in stack.enter_context(closing(calls)):
            for update in updates:
                bar.set_postfix(loss=update.loss, refresh=False)
                bar.update()
                if on_step:
                    on_step(_for_the_user(update, outputs))
                yield update.loss
            if signal := max(distributed.gather(signals.received or 0)):
                raise Stopped(f"Stopped after step {updates[-1].step}", signal)


def _for_the_user(update: loop.StepResult, outputs: Sequence[str]) -> Update:
    return Update(
        update.step,
        update.loss,
        update.learning_rate,
        update.samples_per_second,
        update.skipped,
        {name: update.outputs[name][: update.fed.samples] for name in outputs},  # without filler
    )


def _write_back(session: Session, graph: Graph) -> None:
    weights = session.state().weights
    with torch.no_grad():
        for name, parameter in graph.named_parameters():
            # A frozen one would come back rounded from a float16 device.
            if parameter.requires_grad:
                parameter.copy_(weights[name])


def _rate_function(given: LearningRate, total: int | None) -> Callable[[int], float]:
    constant = isinstance(given, numbers.Real) or getattr(given, "ndim", None) == 0
    if isinstance(given, str) or not (constant or callable(given) or hasattr(given, "__len__")):
        raise UserError(f"learning_rate must be a number, a sequence or a function, not {given!r}")
    rates: Any = given

    def check_length(steps: int) -> None:
        if not constant and not callable(rates) and len(rates) < steps:
            raise UserError(f"learning_rate has {len(rates)} values, too few for {steps} steps")

    def rate(step: int) -> float:
        check_length(step + 1)
        value = float(rates if constant else rates(step) if callable(rates) else rates[step])
        if not 0 <= value < math.inf:
            raise UserError(f"the learning rate of step {step + 1} is {value}; expected 0 or more")
        return value

    check_length(total or 0)
    return rate
