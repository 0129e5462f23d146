"""Records each stage of a graph for an IPU back end, in operations that the back end has."""

from __future__ import annotations

import dataclasses
import inspect
from typing import Any, Callable, Collection, Mapping, Optional

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.overrides import TorchFunctionMode

from graphs import Graph
from graphs.capture.recorder import record
from graphs.capture.recording import CaptureError, Node, Recording, is_item, leaves, map_leaves
from graphs.capture.stand_ins import stand_ins
from graphs.graph import flatten_boundary, unflatten_boundary
from ipu_lm.backends.custom import SUBSTITUTES, substitute_modules
from ipu_lm.backends.decompositions import Unsupported
from ipu_lm.backends.half_precision import in_half_precision
from ipu_lm.core.errors import UnsupportedStage
from ipu_lm.program.program import Program

Decompositions = Mapping[str, Optional[Callable[..., Any]]]

# torch would take these apart in ways that suit a CPU, so each is recorded as one call.
_WHOLE = (
    "dropout",
    "scaled_dot_product_attention",
    "cosine_similarity",
    "lstm",
    "gru",
    "rnn_tanh",
    "rnn_relu",
)
# A model that asks for float32 leaves no trace in a float32 recording, unless it makes a copy.
_IN_HALF = {"float": lambda tensor, **options: tensor.to(torch.float32, copy=True, **options)}


def boundary_name(position: int) -> str:
    """The input for one tensor of the previous stage's result. No stream can have this name."""
    return f"boundary {position}"


def refusal(backend: str, place: str, reason: str) -> UnsupportedStage:
    return UnsupportedStage(f"{place}: the {backend} back end cannot run this stage, as {reason}")


def record_stages(
    graph: Graph,
    program: Program,
    backend: str,
    decompositions: Decompositions,
    whole: Collection[Any] = (),
    precision: str = "float32",
) -> list[Recording]:
    """Record every stage in float32, on a micro-batch of zeros.

    A recording's outputs are a tuple of nodes, or for the last stage a dict of those that the
    program computes. `whole` has names of torch functions and classes of modules, which are not
    looked into. Stages that compute the same get the same Recording.
    """
    model = graph.copy_with(stand_ins(graph, torch.float32)).train(program.training)
    if not program.training:
        model.requires_grad_(False)
    substitute_modules(model, backend)
    rows = program.batch.micro_batch_size
    streams = {
        name: torch.zeros((rows, *stream.shape), dtype=_recorded_type(stream.dtype))
        for name, stream in graph.inputs.items()
    }
    outputs = list(dict.fromkeys([*program.outputs, *(["loss"] if program.training else [])]))
    substitutes = {**(_IN_HALF if precision == "float16" else {}), **SUBSTITUTES[backend]}
    recordings, distinct, previous = [], {}, None
    try:
        for index in range(len(model.stage_names)):
            recording, previous = _record_stage(
                model, index, previous, streams, outputs, substitutes, whole
            )
            key = recording.fingerprint()
            if key not in distinct:
                distinct[key] = decompose(recording, decompositions, whole)
            recordings.append(distinct[key])
    except CaptureError as error:
        raise refusal(backend, error.place, error.reason) from error
    return _in_half_precision(graph, recordings) if precision == "float16" else recordings


def _in_half_precision(graph: Graph, recordings: list[Recording]) -> list[Recording]:
    retyped: list[Recording] = []
    for index, recording in enumerate(recordings):
        names = graph.stage_parameters(index).items()
        wide = {own for own, name in names if name in graph.float32_parameters}
        previous = retyped[-1].outputs if retyped else ()
        boundary = {boundary_name(at): node for at, node in enumerate(previous)}
        retyped.append(in_half_precision(recording, wide, boundary))
    return retyped


def decompose(
    recording: Recording, table: Decompositions, whole: Collection[Any] = ()
) -> Recording:
    """Replace each call that `table` has a decomposition for, until there is none."""
    nodes: list[Node] = []

    def splice(part: Recording, given: Mapping[str, Node], place: str) -> Any:
        new: dict[Node, Any] = {}
        for old in part.nodes:
            if old.kind == "input" and old.target in given:
                new[old] = given[old.target]
            elif is_item(old) and isinstance(new[old.args[0]], list):
                new[old] = _item(new[old.args[0]], old.args[1], place or old.place)
            else:
                new[old] = add(_with_sources(old, new, place))
        return map_leaves(new.get, part.outputs, Node)

    def add(node: Node) -> Node | list[Node]:
        kept = node.name in whole and not hasattr(node.target, "overloadpacket")
        if node.kind == "call" and node.varies and not node.state and not kept:
            sources = {str(id(source)): source for source in node.sources if source.varies}
            if part := _record_decomposition(node, table, sources):
                results = leaves(splice(part, sources, node.place), Node)
                return results if node.shape is None else results[0]
        nodes.append(node)
        return node

    return Recording.of(nodes, splice(recording, {}, ""))


def _record_stage(
    model: Graph,
    index: int,
    previous: Any,
    streams: Mapping[str, Tensor],
    outputs: list[str],
    substitutes: Mapping[Any, Callable[..., Any]],
    whole: Collection[Any],
) -> tuple[Recording, Any]:
    """Returns the recording, and an example of the boundary that the stage hands on."""
    name, last = model.stage_names[index], index == len(model.stage_names) - 1
    handed = {boundary_name(at): tensor for at, tensor in enumerate(flatten_boundary(previous))}
    results = []

    def run(**inputs: Tensor) -> Any:
        boundary = unflatten_boundary([inputs[key] for key in handed], previous)
        with _Substituting(substitutes):
            result = model.run_stage(index, boundary, inputs)
        results.append(result)
        wanted = {key: result[key] for key in outputs} if last else flatten_boundary(result)
        returned = wanted.values() if isinstance(wanted, dict) else wanted
        if not all(isinstance(each, Tensor) for each in returned):
            reason = "it must return a tensor or a flat tuple of them, or last a dict of tensors"
            raise CaptureError(name, reason)
        return wanted

    recording = record(
        run,
        {**handed, **{key: streams[key] for key in model.stage_streams[index]}},
        model.stages[index],
        name=name,
        whole_functions={*_WHOLE, *whole},
        whole_module=lambda module: type(module) in whole,
    )
    if last:
        return recording, None
    examples = [
        tensor.detach()
        .clone(memory_format=torch.contiguous_format)
        .requires_grad_(node.requires_grad)
        for tensor, node in zip(flatten_boundary(results[0]), recording.outputs)
    ]
    return recording, unflatten_boundary(examples, results[0])


def _recorded_type(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point else dtype


class _Substituting(TorchFunctionMode):
    """Calls a user's substitutes in the place of torch functions."""

    def __init__(self, substitutes: Mapping[Any, Callable[..., Any]]) -> None:
        super().__init__()
        self._substitutes = substitutes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", None)
        if name not in self._substitutes:
            return func(*args, **(kwargs or {}))
        # Left out meanwhile, so that a substitute can call the operation that it replaces.
        with _Substituting({key: each for key, each in self._substitutes.items() if key != name}):
            return self._substitutes[name](*args, **(kwargs or {}))


def _record_decomposition(
    node: Node, table: Decompositions, sources: Mapping[str, Node]
) -> Recording | None:
    """What takes the place of a call, with `sources` as its inputs, or None if it stays."""
    if node.name not in table:
        return None
    function = table[node.name] or decomposition_table.get(node.target)
    if function is None:
        return None

    def run(**tensors: Tensor) -> Any:
        args, kwargs = map_leaves(
            lambda source: tensors.get(str(id(source)), source.value),
            (node.args, node.kwargs),
            Node,
        )
        return function(*args, **kwargs)

    examples = {
        key: torch.zeros((), dtype=source.dtype, requires_grad=source.requires_grad).expand(
            source.shape or ()
        )
        for key, source in sources.items()
    }
    try:
        if table[node.name]:
            inspect.signature(function).bind(*node.args, **node.kwargs)
        part = record(run, examples, whole_functions=_WHOLE)
    except TypeError as error:
        reason = f"it has no rule for `{node.name}` called so ({error})"
        raise CaptureError(node.place, reason) from error
    except CaptureError as error:
        cause = error.__cause__
        detail = cause if isinstance(cause, Unsupported) else f"called so ({error.reason})"
        raise CaptureError(node.place, f"it has no rule for `{node.name}` {detail}") from error
    return None if part.outputs is NotImplemented else part


def _with_sources(old: Node, new: Mapping[Node, Node], place: str) -> Node:
    """A copy of a node that reads the `new` forms of its sources."""
    args, kwargs, state = map_leaves(new.get, (old.args, old.kwargs, old.state), Node)
    node = dataclasses.replace(old, args=args, kwargs=kwargs, state=state, place=place or old.place)
    node.overwrites = tuple(new[source] for source in old.overwrites)
    if old.shape is not None and 0 in old.shape:
        value = torch.zeros(old.shape, dtype=old.dtype)
        return Node("constant", shape=old.shape, dtype=old.dtype, value=value)
    if old.kind == "call":
        node.requires_grad &= any(source.requires_grad for source in node.sources)
        node.depends = frozenset(old.depends & {"random"}).union(*(s.depends for s in node.sources))
    return node


def _item(results: list[Node], index: int, place: str) -> Node:
    if index >= len(results):
        raise CaptureError(place, "it has no rule for that result of the call, such as its indices")
    return results[index]
