"""Shape propagation: torch runs a trace once on filler, and what is constant is kept."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Mapping

import torch
from torch import Tensor, fx, nn

from ipu_lm.backends.popxl.tracing import Trace, first_line, operation_name, refusal

# These read only the shape and type of their tensor, so they are constant even when it is not.
_READS_NO_DATA = frozenset(
    {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full", "new_tensor"}
)
_DESCRIBES = frozenset({"getattr", "size", "dim", "numel", "len", "is_floating_point"})


@dataclass(frozen=True)
class Spec:
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Shapes:
    """Every node of a trace is either constant or has a Spec (or a tuple of them)."""

    constants: Mapping[fx.Node, Any]
    specs: Mapping[fx.Node, Any]
    outputs: Mapping[str, Spec]
    differentiable: frozenset[str]  # the inputs and parameters that get a gradient


def propagate_shapes(trace: Trace, inputs: Mapping[str, Spec], differentiate: str | None) -> Shapes:
    """Floats are float32 here, as torch 2.0 has no float16 kernels on a CPU.

    `differentiate` names the output that the backward pass starts from, if there is one.
    """
    variables = {name: _filler(inputs[name], True) for name in trace.inputs}
    for name, tensor in trace.attributes.items():
        if isinstance(tensor, nn.Parameter):
            variables[name] = _filler(_spec(tensor), tensor.requires_grad)
    attributes = {**trace.attributes, **variables}

    values: dict[fx.Node, Any] = {}
    specs: dict[fx.Node, Any] = {}
    *nodes, output = (node for node in trace.graph.nodes if node.op != "placeholder")
    with torch.random.fork_rng(devices=[]), torch.set_grad_enabled(differentiate is not None):
        for node in nodes:
            if node.op == "get_attr":
                values[node], varies = attributes[str(node.target)], node.target in variables
            else:
                values[node], random = _evaluate(node, values)
                varies = random or _varies(node, values[node], specs)
            if varies:
                specs[node] = fx.node.map_aggregate(_plain(values[node]), _spec)

    results = {name: fx.map_arg(node, values.__getitem__) for name, node in trace.outputs.items()}
    if not all(isinstance(result, Tensor) for result in results.values()):
        raise refusal(output.meta["place"], "it must return a tensor, or last a dict of tensors")
    reached = _leaves(results[differentiate]) if differentiate else set()
    return Shapes(
        constants={node: value for node, value in values.items() if node not in specs},
        specs=specs,
        outputs={name: _spec(result) for name, result in results.items()},
        differentiable=frozenset(name for name, leaf in variables.items() if id(leaf) in reached),
    )


def _filler(spec: Spec, differentiable: bool) -> Tensor:
    if spec.dtype.is_floating_point:
        return torch.zeros(spec.shape, dtype=torch.float32, requires_grad=differentiable)
    return torch.zeros(spec.shape, dtype=spec.dtype)


def _evaluate(node: fx.Node, values: Mapping[fx.Node, Any]) -> tuple[Any, bool]:
    """The node's value, and whether it drew random numbers."""
    args: Any = fx.map_arg(node.args, values.__getitem__)
    kwargs: Any = fx.map_arg(node.kwargs, values.__getitem__)
    random_state = torch.get_rng_state()
    try:
        if isinstance(node.target, str):
            value = getattr(args[0], node.target)(*args[1:], **kwargs)
        else:
            value = node.target(*args, **kwargs)
    except Exception as error:
        reason = f"`{operation_name(node)}` fails on rows of zeros ({first_line(error)})"
        raise refusal(node.meta["place"], reason) from error
    if isinstance(value, Tensor) and value.is_floating_point():
        value = value.float()
    return value, not torch.equal(random_state, torch.get_rng_state())


def _varies(node: fx.Node, value: Any, specs: Mapping[fx.Node, Any]) -> bool:
    name = operation_name(node)
    sources = node.all_input_nodes
    if name in _READS_NO_DATA or (name in _DESCRIBES and not isinstance(value, Tensor)):
        sources = sources[1:]
    return any(source in specs for source in sources)


def _plain(value: Any) -> Any:
    """torch's named tuples of results cannot be rebuilt from a list."""
    return tuple(value) if isinstance(value, (tuple, list)) else value


def _spec(tensor: Any) -> Any:
    return Spec(tuple(tensor.shape), tensor.dtype) if isinstance(tensor, Tensor) else None


def _leaves(result: Tensor) -> set[int]:
    """The ids of the tensors that `result.backward()` would give a gradient to."""
    leaves, seen, pending = {id(result)}, set(), [result.grad_fn]
    while pending:
        function = pending.pop()
        if function is not None and function not in seen:
            seen.add(function)
            leaves.add(id(getattr(function, "variable", None)))
            pending += [source for source, _ in function.next_functions]
    return leaves
