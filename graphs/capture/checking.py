"""Compares a captured graph with the model that it was made from, before it is trusted."""

from __future__ import annotations

import copy
from typing import Any, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from graphs.capture.graph import CapturedGraph
from graphs.capture.outcomes import Outcome, Step, lent
from graphs.capture.padding import pad_to
from graphs.capture.recording import CaptureError
from graphs.graph import Stream

# Longer rows would show nothing more, and cost a large model minutes.
_SHORT = 24
Streams = Mapping[str, Tensor]


def verify(graph: CapturedGraph, examples: Streams) -> None:
    """Raise unless the stages, on micro-batches, give what the model does on all of `examples`.

    It also finds out whether the graph may skip padding. The model is left as it was.
    """
    blueprint = graph.blueprint
    with lent(graph):
        buffers = _stored_buffers(graph.model)
        streams, expected = _short_step(graph, examples)
        _compare(graph, streams, expected)
        for name, buffer in _stored_buffers(graph.model).items():
            before = buffers.get(name, buffer)
            if before.shape == buffer.shape and not before.allclose(buffer, 0, 0, equal_nan=True):
                reason = f"it changes its buffer {name!r}, but buffers are constants"
                raise CaptureError(type(graph.model).__name__, reason)
        if blueprint.sequences.masks:
            unpadded = blueprint.sequences.without_padding(streams)
            _compare(graph, unpadded, model_step(graph, unpadded))
        if streams is not examples:
            blueprint.skips_padding = True
            try:
                trimmed = _split_step(graph, streams, expected, trim=True)
            finally:
                blueprint.skips_padding = False
            for name in trimmed.outputs.keys() - {"loss"}:
                # Only results at real positions count. Run alone, the first row has no others.
                first, own = trimmed.outputs[name][0], expected.outputs[name][0]
                trimmed.outputs[name], expected.outputs[name] = first.where(first != 0, own), own
            blueprint.skips_padding = not trimmed.difference(expected)


def _stored_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Copies of the buffers that are saved with the model, unlike its caches."""
    stored = model.state_dict().keys()
    return {name: buffer.clone() for name, buffer in model.named_buffers() if name in stored}


def short_rows(graph: CapturedGraph, examples: Streams) -> Streams:
    """Short rows that end in padding, if the model takes such rows, or else `examples`."""
    streams = graph.blueprint.sequences.shorten(examples, _SHORT)
    try:
        graph.stages[0].part({name: stream[:1] for name, stream in streams.items()})
    except CaptureError:
        return examples
    return streams


def _short_step(graph: CapturedGraph, examples: Streams) -> tuple[Streams, Outcome]:
    streams = short_rows(graph, examples)
    expected = model_step(graph, streams)
    if streams is not examples and "loss" in graph.outputs and "loss" not in expected.outputs:
        return examples, model_step(graph, examples)  # The short rows have lost their labels.
    return streams, expected


def _compare(graph: CapturedGraph, streams: Streams, expected: Outcome) -> None:
    try:
        difference = _split_step(graph, streams, expected).difference(expected)
    except RuntimeError as error:
        reason = f"its stages fail where the model doesn't, so its blocks may share state ({error})"
        raise CaptureError(type(graph.model).__name__, reason) from error
    if not difference:
        return
    first = {name: stream[:1] for name, stream in streams.items()}
    alone = model_step(graph, first)
    reason = (
        "it mixes rows: one row's result depends on the others in its micro-batch, as with a "
        "contrastive loss, or batch normalisation that is not both frozen and in eval()"
    )
    if _split_step(graph, first, alone).difference(alone):
        reason = (
            f"{difference} changes when it is cut into stages. Its blocks may share state, or it "
            "has a gradient hook or a custom autograd.Function between them; choose other `cuts`"
        )
    raise CaptureError(type(graph.model).__name__, reason)


def model_step(graph: CapturedGraph, streams: Streams, sketch: Any = None) -> Outcome:
    """Run the model itself. A loss that isn't finite, as when no row has a label, is left out."""
    given = {name: stream.clone() for name, stream in streams.items()}
    with Step(graph.model, sketch) as step:
        outputs = dict(step.run(step.place, graph.call_model, graph.model, given))
        if "loss" in outputs:
            if outputs["loss"].ndim:
                outputs["loss"] = (outputs["loss"] * _shares(graph, streams)).sum()
            if not outputs["loss"].isfinite():
                del outputs["loss"]
            elif outputs["loss"].requires_grad:
                step.backward(outputs["loss"])
    step.outcome.outputs = {n: outputs[n].detach() for n in graph.outputs if n in outputs}
    return step.outcome


def _split_step(
    graph: CapturedGraph, streams: Streams, like: Outcome, trim: bool = False
) -> Outcome:
    """Run the first row and the others as two micro-batches, for outputs shaped as in `like`."""
    rows = len(next(iter(streams.values())))
    last = copy.copy(graph.stages[-1])
    last.outputs = {name: Stream(t.shape[1:], torch.float32) for name, t in like.outputs.items()}
    shares = _shares(graph, streams) if "loss" in like.outputs else None
    results = []
    with Step(graph) as step:
        for chosen in (slice(0, 1), slice(1, rows))[:rows]:
            given: Streams = {name: stream[chosen] for name, stream in streams.items()}
            given = graph.drop_padding(given) if trim else given
            result: Any = None
            for stage in (*graph.stages[:-1], last):
                result = stage(result, **given)
            if shares is not None:
                loss = pad_to(result["loss"], shares.shape[1:])
                result["loss"] = (loss * shares[chosen]).sum()[None]
                if result["loss"].requires_grad:
                    step.backward(result["loss"])
            results.append(result)
    for name in like.outputs:
        joined = torch.cat([result[name].detach() for result in results])
        step.outcome.outputs[name] = joined.sum() if name == "loss" else joined
    return step.outcome


def _shares(graph: CapturedGraph, streams: Streams) -> Tensor:
    """What each value of the graph's loss counts for in the step's."""
    weights = graph.weigh_labels(streams)
    if weights is None:
        weights = np.ones(graph.stages[-1].part(streams).outputs["loss"].shape, np.float32)
    return torch.as_tensor(weights / (weights.sum() or 1))
