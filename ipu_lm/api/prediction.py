"""`ipu_lm.predict`, which runs a user's graph forward over their data."""

from __future__ import annotations

import itertools
from contextlib import closing
from typing import Any, Iterator, Sequence

import numpy as np

from graphs import Graph
from ipu_lm.api import contract
from ipu_lm.api.adapter import LABEL_WEIGHTS, check_graph, check_outputs, for_inference
from ipu_lm.api.examples import Data, Examples, Streams, filled, in_steps, row_count
from ipu_lm.core import distributed
from ipu_lm.core.console import set_up_console
from ipu_lm.core.errors import UserError
from ipu_lm.training.predictor import Predictor

_ROWS_READ_AT_ONCE = 1024


def predict(
    graph: Graph, data: Data, *, outputs: Sequence[str] | None = None, **execution: Any
) -> dict[str, np.ndarray]:
    """Run the graph on every example, and return the named outputs as arrays, in order.

    By default, every output but the loss is returned.

    `data` is as for `train`, and may lack streams that these outputs don't depend on, such as
    labels. `execution` takes the command line's execution settings.
    """
    check_graph(graph)
    check_outputs(graph, outputs or ())
    names = list(outputs or [name for name in graph.outputs if name != "loss"] or graph.outputs)
    streams = dict(graph.inputs)
    if "loss" in graph.outputs:
        streams.setdefault(LABEL_WEIGHTS, graph.outputs["loss"])  # so training data serves too
    examples = Examples(data, streams, optional=streams)
    batches = examples.batches(_ROWS_READ_AT_ONCE)
    first = next(batches, None)
    if not first:
        raise UserError("the data holds no examples")
    contract.check_inference(graph, first)
    _check_unused(graph, first, names)

    set_up_console(None, distributed.rank() == 0)
    model = for_inference(contract.cpu_copy(graph, widens_frozen=False))
    weights = {name: tensor.detach() for name, tensor in model.named_parameters()}

    def steps(size: int) -> Iterator[Streams]:
        for batch in itertools.chain([first], batches):
            if batch.keys() != first.keys():
                raise UserError(f"examples have {list(first)} at first, then {list(batch)}")
            yield from in_steps(_completed(graph, batch), size)

    with closing(Predictor.of(model, names, execution)) as predictor, predictor.using(weights):
        found = predictor.run(steps(predictor.rows), examples.count, "Predicting")
        results = [outputs for _, outputs in found]
    return {name: np.concatenate([result[name] for result in results]) for name in names}


def _completed(graph: Graph, batch: Streams, value: int | None = None) -> Streams:
    """Add the missing streams, full of `value`, or by default of their padding."""
    return {
        name: batch.get(name, filled(each, row_count(batch), value or getattr(each, "fill", 0)))
        for name, each in graph.inputs.items()
    }


def _check_unused(graph: Graph, batch: Streams, outputs: Sequence[str]) -> None:
    """Refuse data that lacks a stream on which the requested outputs depend."""
    missing = [name for name in graph.inputs if name not in batch]
    if not missing:
        return
    zeros, ones = (
        contract.run_rows(graph, _completed(graph, batch, v), [0])[-1] for v in (None, 1)
    )
    for name in outputs:
        if not np.array_equal(zeros[name], ones[name]):
            raise UserError(f"the data lacks {missing}, without which there is no {name!r}")
