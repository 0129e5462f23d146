"""Compares every execution of a graph with the unsplit model."""

from __future__ import annotations

import dataclasses
from contextlib import closing
from typing import Mapping, Sequence

import torch
from torch import Tensor, nn

from graphs import Graph, Stream
from ipu_lm.api import contract
from ipu_lm.api.adapter import for_training
from ipu_lm.api.examples import Data, Streams, training_examples, weighted
from ipu_lm.backends.session import Session
from ipu_lm.core.errors import UserError
from ipu_lm.testing.executions import (
    Execution,
    backends_at_hand,
    executions,
    step_gradients,
    unsplit_gradients,
)
from ipu_lm.training.predictor import inference_plan

# Several micro-batches on each replica, the last of them short.
_ROWS = 7
# A gradient that is really zero is rounding noise of the others' size.
_NOISE = 1e-5


def assert_same_gradients(
    graph: Graph, data: Data, *, backends: Sequence[str] | None = None, tolerance: float = 1e-3
) -> None:
    """Assert that each schedule of each back end gives the gradients of the unsplit model.

    It trains a copy for one step on the first examples of `data`, in float32 with dropout off.
    The back ends are by default the CPU, CUDA if there is a GPU, PopXL and PopTorch, which are
    emulated where there are no IPUs. `tolerance` is a share of each gradient's largest element.
    """
    __tracebackhide__ = True
    try:
        fault = _first_fault(graph, data, backends or backends_at_hand(), tolerance)
    except UserError as error:
        fault = str(error)
    if fault:
        raise AssertionError(fault)


def _first_fault(graph: Graph, data: Data, backends: Sequence[str], tolerance: float) -> str | None:
    batch = training_examples(for_training(graph), data).first(_ROWS)
    contract.check_shapes(graph, batch)
    contract.check_rows(graph, batch)
    steady = _without_dropout(graph, batch)
    model = for_training(steady)
    expected = unsplit_gradients(model, weighted(model, batch))
    for name, gradient in expected.items():
        if not gradient.isfinite().all():
            return f"the unsplit model's own gradient of {name} is not finite"
    for execution in executions(model, backends, _ROWS):
        program, target = execution.program, execution.target
        actual = step_gradients(Session(model, program, target), weighted(model, batch))
        if difference := _first_difference(model, actual, expected, tolerance):
            stage = _first_other_result(steady, batch, execution, tolerance)
            forward = f"Stage {stage!r} is the first to compute another result. " if stage else ""
            return f"On {execution}: {forward}Going back from the loss, {difference}"
    return None


def _without_dropout(graph: Graph, batch: Streams) -> Graph:
    """Back ends draw different masks."""
    model = contract.cpu_copy(graph)
    for module in model.modules():
        if isinstance(module, nn.modules.dropout._DropoutNd):
            module.p = 0.0
        elif isinstance(module, (nn.RNNBase, nn.MultiheadAttention)):
            module.dropout = 0.0
    for index in contract.random_stages(model, batch, training=True):
        # It calls a dropout function itself, so it stays in evaluation mode.
        model.stages[index].eval().train = lambda mode=True: None  # type: ignore[assignment, return-value]
    for index in contract.random_stages(model, batch, training=False):
        raise UserError(
            f"stage {model.stage_names[index]!r} draws random numbers even in evaluation mode, so "
            "its gradients cannot be compared"
        )
    return model


def _first_difference(
    graph: Graph, actual: Mapping[str, Tensor], expected: Mapping[str, Tensor], tolerance: float
) -> str | None:
    """In the order of the backward pass, since a fault spreads to all stages before its own."""
    noise = _NOISE * max((_largest(gradient) for gradient in expected.values()), default=0.0)
    for index in reversed(range(len(graph.stage_names))):
        for name in graph.stage_parameters(index).values():
            if name not in expected:
                continue
            error, size = _largest(actual[name] - expected[name]), _largest(expected[name])
            if not error <= tolerance * size + noise:
                return (
                    f"the first gradient to differ from the unsplit model's is that of {name} in "
                    f"stage {graph.stage_names[index]!r}: by {error:.3g}, where the largest "
                    f"element is {size:.3g}"
                )
    return None


def _first_other_result(
    graph: Graph, batch: Streams, execution: Execution, tolerance: float
) -> str | None:
    """A wrong forward pass changes every gradient, so it is found by running ever more stages."""
    settings = dataclasses.replace(execution.settings, data_parallel=1)
    streams = contract.probe_rows(graph, batch, range(_ROWS))
    results = contract.run_rows(graph, batch, range(_ROWS))
    for count, result in enumerate(results, 1):
        part, expected = graph, result
        if count < len(results):
            stages = dict(zip(graph.stage_names[:count], graph.stages))
            output = {"loss": Stream(tuple(result.shape[1:]), result.dtype)}
            part = Graph({**stages, "its result": _AsOutput()}, graph.inputs, output)
            expected = {"loss": result}
        program = inference_plan(part, execution.target, settings, ["loss"]).program
        with closing(Session(part, program, execution.target)) as session, session:
            actual = torch.as_tensor(session.run(streams)["loss"]).double()
        if not _largest(actual - expected["loss"].double()) <= tolerance * _largest(actual):
            return graph.stage_names[count - 1]
    return None


class _AsOutput(nn.Module):
    def forward(self, result: Tensor) -> dict[str, Tensor]:
        return {"loss": result}


def _largest(tensor: Tensor) -> float:
    return float(tensor.abs().max()) if tensor.numel() else 0.0
