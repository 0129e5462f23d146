"""Compares every execution of a graph with the user's own modules in plain torch."""

from __future__ import annotations

import dataclasses
from contextlib import ExitStack, closing, contextmanager
from typing import Iterator, Mapping, Sequence
from unittest import mock

import torch
from torch import Tensor, nn

from graphs import Graph, Stream
from graphs.capture.checking import model_step
from graphs.capture.graph import CapturedGraph
from graphs.capture.outcomes import Step, largest, lent
from graphs.copying import keep_mode
from graphs.graph import Boundary, flatten_boundary
from ipu_lm.api import contract
from ipu_lm.api.adapter import LABEL_WEIGHTS, for_training
from ipu_lm.api.examples import Data, Streams, training_examples, weighted
from ipu_lm.backends.session import Session
from ipu_lm.core.errors import UserError
from ipu_lm.testing.executions import (
    Execution,
    backends_at_hand,
    executions,
    step_gradients,
)
from ipu_lm.training.predictor import inference_plan

# Several micro-batches on each replica, the last of them short.
_ROWS = 7
# A gradient that is really zero is rounding noise of the others' size.
_NOISE = 1e-5


def assert_same_gradients(
    graph: Graph, data: Data, *, backends: Sequence[str] | None = None, tolerance: float = 1e-3
) -> None:
    """Assert that each schedule of each back end gives the gradients of the graph's own modules.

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
    for backend in backends if not isinstance(backends, str) else ():
        contract.check_step(graph, batch, backend)
    with lent(graph), _dropout_off(graph, batch):
        steady = contract.cpu_copy(graph)
        model = for_training(steady)
        expected = _own_gradients(graph, weighted(model, batch))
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


@contextmanager
def _dropout_off(graph: Graph, batch: Streams) -> Iterator[None]:
    """Turn it off in the user's modules for a while, since back ends draw different masks."""
    with ExitStack() as stack:
        for module in graph.modules():
            if isinstance(module, nn.modules.dropout._DropoutNd):
                stack.enter_context(mock.patch.object(module, "p", 0.0))
            elif isinstance(module, (nn.RNNBase, nn.MultiheadAttention)):
                stack.enter_context(mock.patch.object(module, "dropout", 0.0))
        # These call a dropout function themselves, so they stay in evaluation mode.
        random = [graph.stages[i] for i in contract.random_stages(graph, batch, training=True)]
        for stage in graph.stages if random and isinstance(graph, CapturedGraph) else random:
            for module in stage.eval().modules():
                stack.enter_context(mock.patch.object(module, "train", keep_mode))
        for index in contract.random_stages(graph, batch, training=False):
            raise UserError(
                f"stage {graph.stage_names[index]!r} draws random numbers even in evaluation mode, "
                "so its gradients cannot be compared"
            )
        yield


def _own_gradients(graph: Graph, streams: Streams) -> dict[str, Tensor]:
    """Run the user's own modules on the whole step, in plain torch."""
    given = {name: torch.tensor(streams[name]) for name in graph.inputs}
    if isinstance(graph, CapturedGraph):
        if not graph.stages[0].training:
            graph.model.eval()
        outcome = model_step(graph, given, sketch=torch.clone)
    else:
        with Step(graph, sketch=torch.clone) as step:
            loss = graph(**given)["loss"]
            if LABEL_WEIGHTS not in graph.inputs:
                loss = loss * torch.as_tensor(streams[LABEL_WEIGHTS])
            step.backward(loss.sum())
        outcome = step.outcome
    return {
        name: outcome.gradients.get(name, torch.zeros_like(parameter))
        for name, parameter in graph.named_parameters()
        if parameter.requires_grad
    }


def _first_difference(
    graph: Graph, actual: Mapping[str, Tensor], expected: Mapping[str, Tensor], tolerance: float
) -> str | None:
    """Find the first gradient that differs.

    In the order of the backward pass, since a fault spreads to all stages before its own.
    """
    noise = _NOISE * max((largest(gradient) for gradient in expected.values()), default=0.0)
    for index in reversed(range(len(graph.stage_names))):
        for name in graph.stage_parameters(index).values():
            if name not in expected:
                continue
            error, size = largest(actual[name] - expected[name]), largest(expected[name])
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
    if isinstance(graph, CapturedGraph):  # whose stages cannot stand in another graph
        return None
    settings = dataclasses.replace(execution.settings, data_parallel=1)
    streams = contract.probe_rows(graph, batch, range(_ROWS))
    results = contract.run_rows(graph, batch, range(_ROWS))
    for count, result in enumerate(results, 1):
        part, expected = graph, result
        if count < len(results):
            stages = dict(zip(graph.stage_names[:count], graph.stages))
            expected = _AsOutput()(result)
            output = {"loss": Stream(tuple(expected["loss"].shape[1:]), torch.float32)}
            part = Graph({**stages, "its result": _AsOutput()}, graph.inputs, output)
        program = inference_plan(part, execution.target, settings, ["loss"]).program
        with closing(Session(part, program, execution.target)) as session, session:
            actual = torch.as_tensor(session.run(streams)["loss"]).double()
        if not largest(actual - expected["loss"].double()) <= tolerance * largest(actual):
            return graph.stage_names[count - 1]
    return None


class _AsOutput(nn.Module):
    """A last stage that gives all that the stage before it handed on, as one output."""

    def forward(self, result: Boundary) -> dict[str, Tensor]:
        parts = [tensor.float().reshape(len(tensor), -1) for tensor in flatten_boundary(result)]
        return {"loss": torch.cat(parts, 1)}
