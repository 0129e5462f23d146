"""Replays a stage's recording on the IPU's tensors, while PopTorch traces."""

from __future__ import annotations

import math
from typing import Any, Mapping

import torch
from torch import Tensor

from graphs.capture.recording import Node, Recording, call, leaves, map_leaves
from ipu_lm.backends.recording import refusal
from ipu_lm.core.errors import UserError

aten = torch.ops.aten

_ON_DEVICE = {torch.int64: torch.int32, torch.float64: torch.float32}
_PRIMS = ("sum", "div")  # torch 2.0's decompositions take a mean with these
_WITH_A_CONDITION = ("where", "masked_fill")


def replay(stage: Recording, tensors: Mapping[str, Tensor], device: torch.device) -> Any:
    """Return the stage's outputs, given its inputs and parameters by name.

    What depends on neither is compiled in. That includes buffers, which no stage may change.
    """
    values = _Values(device)
    for node in stage.nodes:
        if node.kind in ("input", "parameter"):
            values[node] = _converted(tensors[node.target], node.dtype)
        elif node.varies:
            try:
                values[node] = _call(node, values)
            except Exception as error:
                raise cannot_compile(node.place, error) from error
    return map_leaves(values.__getitem__, stage.outputs, Node)


def check_constants(stage: Recording) -> None:
    """Refuse an integer constant beyond 32 bits, which PopTorch would silently truncate."""
    for node in (node for node in stage.nodes if node.varies):
        wide = [source for source in node.sources if source.dtype == torch.int64]
        constants = [source.value for source in wide if not source.varies]
        if wide and _is_pointwise(node):
            constants += map(torch.tensor, leaves(node.args, int))
        if any((constant != constant.int()).any() for constant in constants):
            raise refusal("poptorch", node.place, "an IPU cannot hold integers beyond 32 bits")


def cannot_compile(place: str, error: Exception) -> UserError:
    return refusal("poptorch", place, f"PopTorch refuses it: {one_line(error).rstrip('.')}")


def one_line(error: Exception) -> str:
    """Return an error's message on one line, without the C++ trace of a `poptorch.Error`."""
    return " ".join((getattr(error, "message", "") or str(error) or repr(error)).split())


class _Values(dict):
    """The tensor of each node. A constant moves to the device when it is first read."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def __missing__(self, node: Node) -> Tensor:
        self[node] = self.constant(node.value)
        return self[node]

    def constant(self, value: Tensor) -> Tensor:
        return _converted(value.detach(), value.dtype).contiguous().to(self.device)


def _converted(tensor: Tensor, dtype: Any) -> Tensor:
    return tensor.to(_ON_DEVICE.get(dtype, dtype))


def _call(node: Node, values: _Values) -> Any:
    def operation(*args: Any, **kwargs: Any) -> Any:
        if _is_arithmetic(node):
            # PopTorch would divide integers as integers, and take no root of one.
            args = map_leaves(lambda tensor: _converted(tensor, node.dtype), args, Tensor)
        if "device" in kwargs:
            kwargs["device"] = values.device
        return node.target(*args, **kwargs)

    if node.name == "_to_copy":
        return _converted(values[node.args[0]], node.dtype)
    if node.name == "gelu":
        return call(node, _gelu, values)
    if node.name == "gather":
        return _gather(node, values)
    if node.name == "max_pool2d_with_indices":  # PopTorch gives no indices.
        return call(node, aten.max_pool2d, values)
    if node.name in _PRIMS and getattr(node.target, "namespace", "") == "prims":
        return call(node, getattr(torch, node.name), values)
    return call(node, operation, values)


def _is_pointwise(node: Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ())


def _is_arithmetic(node: Node) -> bool:
    numeric = node.dtype not in (None, torch.bool)
    return _is_pointwise(node) and numeric and node.name not in _WITH_A_CONDITION


def _gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """Compute GELU in the form that the stage asked for.

    PopTorch's own is always the tanh form, which in float16 serves for the exact one too.
    """
    if approximate != "none" or input.dtype == torch.float16:
        return aten.gelu(input, approximate="tanh")
    return input * 0.5 * (1.0 + torch.erf(input * math.sqrt(0.5)))


def _gather(node: Node, values: _Values) -> Tensor:
    """Look up whole rows where the index repeats along the last axes.

    PopTorch would look each element up on its own, or lose an axis if there is just one row.
    """
    source, dim, index = node.args[:3]
    shape, rank = source.shape, len(source.shape)
    compact = index.args[0].shape if index.name == "expand" else index.shape
    compact, dim, split = (1,) * (rank - len(compact)) + compact, dim % rank, rank
    while (
        split > dim + 1 and compact[split - 1] == 1 and index.shape[split - 1] == shape[split - 1]
    ):
        split -= 1
    if split == rank and index.shape[dim] == 1 and source.dtype.is_floating_point:
        return _pick(values[source], dim, values[index], values)
    numbers = torch.arange(math.prod(shape[:split]), device="cpu").reshape(shape[:split])
    firsts = numbers.narrow(dim, 0, 1)[tuple(slice(size) for size in index.shape[:split])]
    positions = values[index][(..., *[0] * (rank - split))]
    rows = positions * math.prod(shape[dim + 1 : split]) + values.constant(firsts)
    table = values[source].reshape(-1, math.prod(shape[split:]))
    return table.index_select(0, rows.flatten()).reshape(index.shape)


def _pick(source: Tensor, dim: int, index: Tensor, values: _Values) -> Tensor:
    """One element of each row, by a mask and a sum.

    A lookup would make every logit of a micro-batch a row of one table.
    """
    covered = [slice(None if axis == dim else size) for axis, size in enumerate(index.shape)]
    places = torch.arange(source.shape[dim], device="cpu")
    others = index != values.constant(places.reshape(-1, *[1] * (index.dim() - dim - 1)))
    return source[tuple(covered)].masked_fill(others, 0).sum(dim, keepdim=True)
