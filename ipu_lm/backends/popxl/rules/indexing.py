"""Views, slices and gathers. PopXL's own `gather` takes whole slices, as `numpy.take` does."""

from __future__ import annotations

import math
from typing import Any, Sequence

import numpy as np
import torch

from ipu_lm.backends.decompositions import Unsupported
from ipu_lm.backends.popxl.builder import DeviceTensor
from ipu_lm.backends.popxl.rules.elementwise import equal
from ipu_lm.backends.popxl.rules.table import Lowering, Operand, rule


@rule("reshape")
def reshape(low: Lowering, input: DeviceTensor, shape: Sequence[int]) -> DeviceTensor:
    return low.reshape(input, shape)


@rule("permute")
def permute(low: Lowering, input: DeviceTensor, dims: Sequence[int]) -> DeviceTensor:
    return low.transpose(input, dims)


@rule("transpose", "t")
def transpose(low: Lowering, input: DeviceTensor, dim0: int = 0, dim1: int = -1) -> DeviceTensor:
    return low.swap_axes(input, dim0, dim1)


@rule("expand")
def expand(low: Lowering, input: DeviceTensor, *args: Any, **kwargs: Any) -> DeviceTensor:
    tensor = low.reshape(input, (1,) * (len(low.shape) - input.rank) + input.shape)
    expanded = _broadcast(low, tensor, low.shape)
    low.unexpanded[expanded] = low.unexpanded.get(tensor, tensor)
    return expanded


def _broadcast(low: Lowering, operand: Operand, shape: Sequence[int]) -> Operand:
    """Broadcast by adding zeros, since PopXL has no such operation."""
    if not low.on_device(operand):
        return operand.expand(tuple(shape))
    if operand.shape == tuple(shape):
        return operand
    grown = [new if new != old else 1 for old, new in zip(operand.shape, shape)]
    zeros = low.builder.constant(np.zeros(grown), operand.dtype)
    return operand | zeros if operand.dtype == low.popxl.bool else operand + zeros


@rule("cat")
def concatenate(low: Lowering, tensors: Sequence[Operand], dim: int = 0) -> DeviceTensor:
    pieces = [low.tensor(each, low.dtype) for each in tensors if 0 not in each.shape]
    return low.builder.concat(pieces, dim % len(low.shape))


@rule("stack")
def stack(low: Lowering, tensors: Sequence[Operand], dim: int = 0) -> DeviceTensor:
    shape = list(low.shape)
    shape[dim] = 1
    return concatenate(low, [low.reshape(each, shape) for each in tensors], dim)


@rule("slice")
def slice_axis(
    low: Lowering, input: DeviceTensor, dim: int = 0, start: Any = 0, end: Any = None, step: int = 1
) -> DeviceTensor:
    tensor = low.narrow(input, dim, *slice(start, end).indices(input.shape[dim])[:2])
    return tensor if step == 1 else low.ops.subsample(tensor, [1] * (dim % input.rank) + [step])


@rule("select")
def select(low: Lowering, input: DeviceTensor, dim: int, index: int) -> DeviceTensor:
    index %= input.shape[dim]
    return low.reshape(low.narrow(input, dim, index, index + 1), low.shape)


@rule("flip")
def flip(low: Lowering, input: DeviceTensor, dims: Sequence[int]) -> DeviceTensor:
    for axis in dims:
        input = take(low, input, torch.arange(input.shape[axis]).flip(0), axis)
    return input


def take(low: Lowering, table: Operand, indices: Operand, axis: int) -> DeviceTensor:
    tensor = low.tensor(table)
    return low.ops.gather(
        tensor,
        low.tensor(indices),
        axis % tensor.rank,
        available_memory_proportion=low.memory_proportion,
    )


@rule("index_select")
def index_select(low: Lowering, input: Operand, dim: int, index: Operand) -> DeviceTensor:
    return low.reshape(take(low, input, index, dim), low.shape)


@rule("embedding")
def embedding(
    low: Lowering,
    weight: Operand,
    indices: Operand,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> DeviceTensor:
    if scale_grad_by_freq:
        raise Unsupported("with scale_grad_by_freq")
    rows = take(low, weight, indices, 0)
    if padding_idx < 0:
        return rows
    ids = low.reshape(indices, (*indices.shape, 1))
    return low.ops.where(equal(low, ids, padding_idx), low.detached(rows), rows)


@rule("gather")
def gather(
    low: Lowering, input: Operand, dim: int, index: Operand, sparse_grad: bool = False
) -> DeviceTensor:
    """Gather elements along an axis.

    The axes along which the index repeats are taken together, as one row for each lookup.
    """
    axis, rank = dim % len(low.shape), len(low.shape)
    for other, size in enumerate(low.shape):
        input = input if other == axis else low.narrow(input, other, 0, size)
    index = _without_repeats(low, index)
    in_row = [other for other in range(rank) if other != axis and index.shape[other] == 1]
    width = math.prod(low.shape[other] for other in in_row)
    if width == 1 and low.shape[axis] == 1 and low.is_float(low.dtype):
        return _pick(low, input, axis, index)

    outer = [other for other in range(rank) if other != axis and other not in in_row]
    order = [*outer, axis, *in_row]
    tables = math.prod(low.shape[other] for other in outer)
    places = low.reshape(low.transpose(index, order), (tables, index.shape[axis]))
    starts = torch.arange(tables)[:, None].expand(-1, low.shape[axis]) * input.shape[axis]
    places = places + (low.tensor(starts) if low.on_device(places) else starts)
    rows = low.reshape(low.transpose(input, order), (tables * input.shape[axis], width))
    taken = low.reshape(take(low, rows, places, 0), [low.shape[other] for other in order])
    return low.transpose(taken, np.argsort(order).tolist())


def _without_repeats(low: Lowering, index: Operand) -> Operand:
    """An index with a size of 1 along each axis that it is known to repeat along."""
    if low.on_device(index):
        return low.unexpanded.get(index, index)
    for axis in range(index.dim()):
        first = index.narrow(axis, 0, 1)
        index = first if bool((index == first).all()) else index
    return index


def _pick(low: Lowering, input: Operand, axis: int, index: Operand) -> DeviceTensor:
    """One element of each row. A mask and a sum cost less than a lookup for each element."""
    places = torch.arange(input.shape[axis]).reshape(-1, *[1] * (len(input.shape) - axis - 1))
    chosen = low.ops.where(equal(low, index, places), low.tensor(input), low.tensor(0, low.dtype))
    return low.ops.sum(chosen, [axis], True)
