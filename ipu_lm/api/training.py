"""`ipu_lm.train`: a user's graph through the one training loop."""

from __future__ import annotations

import dataclasses
import itertools
import math
import numbers
import sys
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any, Callable, Iterator, Sequence, Union

import torch

from graphs import Graph
from ipu_lm.api import contract
from ipu_lm.api.adapter import check_graph, for_training
from ipu_lm.api.examples import Data
from ipu_lm.api.feed import epochs_of, training_examples, weighted
from ipu_lm.api.planning import GraphSettings
from ipu_lm.api.prediction import check_outputs
from ipu_lm.backends import processes
from ipu_lm.backends.discovery import open_target
from ipu_lm.backends.poptorch.limits import check_updates
from ipu_lm.backends.session import Session
from ipu_lm.backends.state import State
from ipu_lm.data.feed import FedStep
from ipu_lm.errors import UserError
from ipu_lm.training import loop
from ipu_lm.training.console import logger, progress_bar, set_up_console
from ipu_lm.training.loop import Update
from ipu_lm.training.stopping import StopSignals

LearningRate = Union[float, Sequence[float], Callable[[int], float]]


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
        set_up_console(None, processes.process_index() == 0)
        logger.info(f"Back end: {target}")
        if target.backend == "poptorch" and total:
            check_updates(range(total), rate, chosen.execution.device_iterations)
        program = chosen.program(model, target, outputs)
        rows = program.batch.rows if target.is_ipu else 0
        feed = (
            FedStep(weighted(model, batch, rows), len(next(iter(batch.values()))), {})
            for batch in itertools.chain([first], batches)
        )
        weights = {name: tensor.detach() for name, tensor in model.named_parameters()}
        state = State(weights, seed=training.seed)
        with closing(Session(model, program, target, state)) as session, session:
            try:
                losses = list(_losses(session, feed, rate, total, on_step))
            except BaseException:
                try:
                    _write_back(session, graph)
                except UserError:
                    logger.warning("An update failed, so the graph keeps its starting weights")
                raise
            _write_back(session, graph)
    return TrainResult(losses)


def _losses(
    session: Session,
    feed: Iterator[FedStep],
    rate: Callable[[int], float],
    total: int | None,
    on_step: Callable[[Update], object] | None,
) -> Iterator[float]:
    """Without a `total`, it trains until the feed ends."""
    with ExitStack() as stack:
        signals = stack.enter_context(StopSignals("keeping the weights"))
        bar = stack.enter_context(progress_bar("Training", total, "step"))
        calls = loop.train(session, feed, rate, range(total or sys.maxsize))
        for updates in itertools.takewhile(bool, stack.enter_context(closing(calls))):
            for update in updates:
                if update.skipped:
                    logger.warning(f"Update {update.step} was skipped: its gradient was not finite")
                bar.set_postfix(loss=update.loss, refresh=False)
                bar.update()
                if on_step:
                    on_step(_without_filler(update))
                yield update.loss
            if any(processes.gather(signals.received)):
                raise KeyboardInterrupt(f"Stopped after step {updates[-1].step}")


def _without_filler(update: Update) -> Update:
    rows = update.fed.samples
    streams = {name: array[:rows] for name, array in update.fed.streams.items()}
    outputs = {name: out[:rows] if out.ndim else out for name, out in update.outputs.items()}
    fed = dataclasses.replace(update.fed, streams=streams)
    return dataclasses.replace(update, fed=fed, outputs=outputs)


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
