"""Chooses float16 or float32 for each operation of a stage that was recorded in float32.

Weights and their products are float16. What would overflow it, or lose too much in it, is computed
in float32, and any other operation takes the widest type among its operands.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any, Collection, Mapping

import torch
from torch import Tensor

from graphs.capture.recording import Node, Recording, is_item, map_leaves

aten = torch.ops.aten
HALF, FLOAT = torch.float16, torch.float32

_PRODUCTS = {"mm", "bmm", "mv", "dot", "addmm", "addmv", "baddbmm", "convolution"}
_NORMS = {"native_layer_norm", "native_group_norm"}
_WIDENING = {
    *("sum", "mean", "var", "var_mean", "std", "prod", "cumprod", "linalg_vector_norm"),
    *("exp", "expm1", "log", "log1p", "pow", "sqrt", "rsqrt", "reciprocal"),
    *(
        "logsumexp",
        "_log_softmax",
        "nll_loss_forward",
        "nll_loss2d_forward",
        "mse_loss",
        "ctc_loss",
    ),
}
_ARITHMETIC = {"add", "sub", "rsub", "mul", "div"}
_MASKING = {"add", "where", "masked_fill"}
_MASK_LIMIT = -1e9  # A number this low is there to hide a score from a softmax.
_HALF_MASK = -(2.0**14)  # Two such masks and a score still fit in float16.


def in_half_precision(
    stage: Recording, float32_parameters: Collection[str], boundary: Mapping[str, Node]
) -> Recording:
    """Retype a stage, with casts so that each call's float operands share one type.

    `boundary` has the retyped nodes of the previous stage that become this one's inputs. Streams,
    buffers and constants keep their types until an operation takes them.
    """
    return _Retyping(float32_parameters, boundary).run(stage)


class _Retyping:
    """One stage's new nodes, while they are made."""

    def __init__(self, float32_parameters: Collection[str], boundary: Mapping[str, Node]) -> None:
        self._float32_parameters, self._boundary = float32_parameters, boundary
        self._wide_weights: set[Node] = set()  # the float32 parameters and their views
        self._nodes: list[Node] = []
        self._casts: dict[tuple[Node, torch.dtype], Node] = {}
        self._types: dict[Node, torch.dtype] = {}  # of the calls with several results

    def run(self, stage: Recording) -> Recording:
        new: dict[Node, Node] = {}
        for node in stage.nodes:
            args, kwargs, state = map_leaves(new.get, (node.args, node.kwargs, node.state), Node)
            new[node] = own = dataclasses.replace(node, args=args, kwargs=kwargs, state=state)
            own.overwrites = tuple(new[source] for source in node.overwrites)
            if own.kind == "parameter":
                self._parameter(own)
            elif own.kind == "input" and own.target in self._boundary:
                made_by = self._boundary[own.target]
                own.dtype, own.depends = made_by.dtype, own.depends | made_by.depends
            elif own.kind == "call" and own.varies:
                self._call(own)
            self._nodes.append(own)
            if is_item(own) and own.args[0].name in _NORMS and _is_learned(own):
                new[node] = self._cast(own, HALF)  # However large its input, this is small.
        return Recording.of(self._nodes, map_leaves(new.get, stage.outputs, Node))

    def _parameter(self, node: Node) -> None:
        if node.target in self._float32_parameters:
            self._wide_weights.add(node)
        elif _is_float(node):
            node.dtype = HALF

    def _call(self, node: Node) -> None:
        node.depends = node.depends.union(*(source.depends for source in node.sources))
        if "input" not in node.depends and self._wide_weights.intersection(node.sources):
            self._wide_weights.add(node)
        if is_item(node):
            dtype = self._types[node.args[0]]
        else:
            if node.name in _MASKING:
                node.args = tuple(map(self._with_half_mask, node.args))
            self._types[node] = dtype = self._choose(node)
            self._cast_operands(node, dtype)
        if _is_float(node):
            node.dtype = dtype

    def _choose(self, node: Node) -> torch.dtype:
        if node.name == "_to_copy" and _is_float(node):
            return _after_cast(node)
        if node.name in _WIDENING or _has_learned_divisor(node):
            return FLOAT
        is_whole = not hasattr(node.target, "overloadpacket") and node.name != "dropout"
        if node.name in _PRODUCTS or is_whole:
            # A product without weights makes such things as rotary angles.
            narrow = _is_learned(node) and self._wide_weights.isdisjoint(node.sources)
            return HALF if narrow else FLOAT
        counts = any(
            source.dtype != torch.bool and not _is_float(source) for source in node.sources
        )
        if not node.sources or (counts and not _is_learned(node)):
            return FLOAT
        numbers = [] if node.name in _NORMS else [*node.args, *node.kwargs.values()]
        kinds = (int, float) if node.name in _ARITHMETIC else float
        fits = [_holds_number(number) for number in numbers if isinstance(number, kinds)]
        fits += [_holds(source) for source in node.sources if _is_float(source)]
        return HALF if all(fits) else FLOAT

    def _cast_operands(self, node: Node, dtype: torch.dtype) -> None:
        def cast(source: Node) -> Node:
            return self._cast(source, dtype) if _is_float(source) else source

        if node.name != "_to_copy":
            parts = map_leaves(cast, (node.args, node.kwargs, node.state, node.overwrites), Node)
            node.args, node.kwargs, node.state, node.overwrites = parts
        if getattr(node.kwargs.get("dtype"), "is_floating_point", False):
            node.kwargs = {**node.kwargs, "dtype": dtype}

    def _cast(self, source: Node, dtype: torch.dtype) -> Node:
        if source.dtype == dtype:
            return source
        if not source.varies:
            return self._constant(source, source.value.to(dtype))
        if (source, dtype) not in self._casts:
            cast = Node("call", aten._to_copy.default, (source,), {"dtype": dtype}, source.shape)
            cast.dtype, cast.place = dtype, source.place
            cast.requires_grad, cast.depends = source.requires_grad, source.depends
            self._casts[source, dtype] = cast
            self._nodes.append(cast)
        return self._casts[source, dtype]

    def _with_half_mask(self, argument: Any) -> Any:
        if isinstance(argument, float):
            return _HALF_MASK if -math.inf < argument <= _MASK_LIMIT else argument
        if not isinstance(argument, Node) or argument.varies or not _is_float(argument):
            return argument
        value = argument.value.float()
        masks = (value <= _MASK_LIMIT) & value.isfinite()
        return self._constant(argument, value.masked_fill(masks, _HALF_MASK))

    def _constant(self, like: Node, value: Tensor) -> Node:
        node = Node("constant", shape=like.shape, dtype=value.dtype, place=like.place, value=value)
        self._nodes.append(node)
        return node


def _after_cast(node: Node) -> torch.dtype:
    """Return the type that a recorded cast gives in half precision.

    A float32 recording shows a cast between floats only where the model insists on a type.
    """
    return HALF if node.dtype == HALF or node.args[0].dtype == torch.bool else FLOAT


def _has_learned_divisor(node: Node) -> bool:
    """Whether a node divides by a value that has a gradient, and so needs float32.

    PopART's gradient squares the divisor, which float16 holds only from 0.008 to 255.
    """
    return node.name == "div" and isinstance(node.args[1], Node) and node.args[1].requires_grad


def _is_learned(node: Node) -> bool:
    return "parameter" in node.depends


def _is_float(node: Node) -> bool:
    return node.dtype is not None and node.dtype.is_floating_point


def _holds(node: Node) -> bool:
    """Whether float16 will do for an operand: a table must keep every value exactly."""
    if node.varies:
        return node.dtype == HALF
    if node.value.numel() == 1:
        return _holds_number(node.value.item())
    return torch.equal(node.value.half().to(node.value.dtype), node.value)


def _holds_number(number: float) -> bool:
    limits = torch.finfo(HALF)
    return abs(number) in (0, math.inf) or limits.tiny <= abs(number) <= limits.max
