"""Compares each stage as back ends run it with the user's own module in plain torch."""

from __future__ import annotations

import functools
from typing import Any, Callable, Collection, Mapping, Sequence

import torch
from torch import Tensor, nn

from graphs.capture.outcomes import Outcome, Step, lent
from graphs.capture.recorder import record
from graphs.capture.recording import CaptureError, leaves, map_leaves
from graphs.graph import Boundary, Graph, flatten_boundary, map_boundary, unflatten_boundary

Streams = Mapping[str, Tensor]
RunStage = Callable[[Any, Streams], Any]

_WHEN_RUN_AGAIN = (
    "differs from plain torch's when a copy of the stage runs twice on each micro-batch. It may "
    "keep state between calls, share a tensor with another stage, or have a hook that changes "
    "gradients across rows"
)
_WHEN_COMPILED = (
    "differs from plain torch's once the stage is compiled, which drops gradient hooks and the "
    "backward pass of a custom autograd.Function; write it with torch operations and detach(), or "
    "use the cpu or cuda back end"
)


def rehearse(
    graph: Graph,
    copy: Graph,
    streams: Streams,
    micro_batches: Sequence[slice],
    kept_whole: Callable[[nn.Module], bool] | None,
) -> None:
    """Raise unless each stage of a back end's `copy` has the results and gradients of `graph`'s.

    A back end runs a stage on all micro-batches without gradients, and later again with them. One
    that compiles runs a recording, in which it has its own form of the modules `kept_whole`.
    Stages are compared one at a time, so this needs the memory of one.
    """
    previous: Boundary | None = None
    with lent(graph), lent(copy):
        for index, name in enumerate(graph.stage_names):
            place = f"stage {name!r}"
            plain, again = (functools.partial(each.run_stage, index) for each in (graph, copy))
            uses = copy.stage_parameters(index).values()
            expected = _run(graph, index, uses, plain, previous, streams, [slice(None)])
            runs: dict[str, RunStage] = {_WHEN_RUN_AGAIN: again}
            if kept_whole:
                handed, given = _rows_of(previous, streams, micro_batches[0])
                runs[_WHEN_COMPILED] = _replaying(copy, index, handed, given, kept_whole)
            for cause, run in runs.items():
                try:
                    actual = _run(copy, index, uses, run, previous, streams, micro_batches, True)
                except RuntimeError as error:
                    detail = str(error).partition("\n")[0]
                    raise CaptureError(place, f"its behaviour {cause} ({detail})") from error
                if difference := actual[1].difference(expected[1]):
                    raise CaptureError(place, f"{difference} {cause}")
            previous = expected[0]


def _run(
    graph: Graph,
    index: int,
    uses: Collection[str],
    run: RunStage,
    previous: Boundary | None,
    streams: Streams,
    micro_batches: Sequence[slice],
    twice: bool = False,
) -> tuple[Any, Outcome]:
    """A stage's result, and the gradients of a fixed weighted sum of it."""
    place, is_last = f"stage {graph.stage_names[index]!r}", index == len(graph.stage_names) - 1
    rows = len(next(iter(streams.values())))
    previous = map_boundary(lambda t: t.detach().requires_grad_(t.is_floating_point()), previous)
    results = []
    with Step(graph, uses=uses) as step:
        for chosen in micro_batches if twice else ():
            with torch.no_grad():
                step.run(place, run, *_rows_of(previous, streams, chosen))
        for chosen in micro_batches:
            result = step.run(place, run, *_rows_of(previous, streams, chosen))
            if is_last:
                result = {name: result[name] for name in graph.outputs}
            roots = leaves(result["loss"] if is_last else result, Tensor)
            if roots := [root for root in roots if root.requires_grad]:
                step.backward(roots, [_weights(root, rows)[chosen] for root in roots])
            results.append(map_leaves(Tensor.detach, result, Tensor))
    names = graph.outputs if is_last else range(len(flatten_boundary(results[0])))
    for name, *parts in zip(names, *(leaves(result, Tensor) for result in results)):
        step.outcome.outputs[name if is_last else f"result {name}"] = torch.cat(parts)
    for position, tensor in enumerate(flatten_boundary(previous)):
        if tensor.grad is not None:
            step.outcome.gradients[f"its input {position}"] = tensor.grad
    return results[0], step.outcome


def _rows_of(previous: Boundary | None, streams: Streams, chosen: slice) -> Any:
    """Copy the chosen rows of a stage's arguments, since it may change them in place."""
    return map_leaves(lambda tensor: tensor[chosen].clone(), (previous, dict(streams)), Tensor)


def _weights(result: Tensor, rows: int) -> Tensor:
    shape = (rows, *result.shape[1:])
    return torch.arange(1.0, torch.Size(shape).numel() + 1).sin().view(shape).to(result.dtype)


def _replaying(
    graph: Graph,
    index: int,
    previous: Boundary | None,
    streams: Streams,
    kept_whole: Callable[[nn.Module], bool],
) -> RunStage:
    """A function that replays a stage, or runs it if a back end will refuse or replace it."""
    stage = graph.stages[index]

    def named(previous: Boundary | None, streams: Streams) -> dict[str, Tensor]:
        return {**{f"previous {n}": t for n, t in enumerate(flatten_boundary(previous))}, **streams}

    def run(**inputs: Tensor) -> Any:
        handed = [tensor for name, tensor in inputs.items() if name not in streams]
        return graph.run_stage(index, unflatten_boundary(handed, previous), inputs)

    example = map_boundary(lambda t: t.detach().requires_grad_(t.is_floating_point()), previous)
    try:
        recording = record(
            run,
            named(example, streams),
            stage,
            whole_functions=("dropout", "scaled_dot_product_attention", "lstm", "gru"),
            whole_module=kept_whole,
        )
    except CaptureError:
        return functools.partial(graph.run_stage, index)
    tensors = dict(stage.named_parameters(), **dict(stage.named_buffers()))
    return lambda previous, streams: recording.replay({**tensors, **named(previous, streams)})
