"""Views, slices and gathers. PopXL's own `gather` takes whole slices, as `numpy.take` does."""

from __future__ import annotations

import math
from typing import Any, Sequence

import numpy as np

from ipu_lm.backends.popxl.builder import DeviceTensor
from ipu_lm.backends.popxl.rules.elementwise import equal, less
from ipu_lm.backends.popxl.rules.table import Lowering, Operand, Unsupported, rule


@rule("getitem")
def getitem(low: Lowering, input: Any, key: Any) -> Any:
    if isinstance(input, tuple):  # the results of `split` and the like
        return input[key]
    tensor = low.tensor(input)
    keys = _written_out(key if isinstance(key, tuple) else (key,), tensor.rank)
    real_keys = [each for each in keys if each is not None]
    lookups: dict[int, DeviceTensor] = {}
    for axis, each in enumerate(real_keys):
        if isinstance(each, int):
            index = each % tensor.shape[axis]
            tensor = low.narrow(tensor, axis, index, index + 1)
        elif isinstance(each, slice):
            tensor = _slice(low, tensor, axis, each)
        else:
            lookups[axis] = low.tensor(each)
    if lookups:
        places = [at for at, each in enumerate(keys) if not isinstance(each, _PLAIN_KEYS)]
        if places[-1] - places[0] >= len(places):
            raise Unsupported("with index tensors on axes that are not neighbours")
        tensor = _look_up(low, tensor, lookups)
    return low.reshape(tensor, low.result.shape)


_PLAIN_KEYS = (int, slice, type(None))


def _written_out(keys: Sequence[Any], rank: int) -> list[Any]:
    """The keys with `...` replaced by the slices that it stands for."""
    skipped = rank - sum(each is not None and each is not Ellipsis for each in keys)
    return [
        written
        for each in keys
        for written in ([slice(None)] * skipped if each is Ellipsis else [each])
    ]


def _slice(low: Lowering, tensor: DeviceTensor, axis: int, key: slice) -> DeviceTensor:
    if any(low.on_device(bound) for bound in (key.start, key.stop, key.step)):
        raise Unsupported("with bounds that depend on data")
    start, stop, step = key.indices(tensor.shape[axis])
    tensor = low.narrow(tensor, axis, start, stop)
    return tensor if step == 1 else low.ops.subsample(tensor, [1] * axis + [step])


def _look_up(low: Lowering, tensor: DeviceTensor, lookups: dict[int, DeviceTensor]) -> DeviceTensor:
    """Index neighbouring axes, which are merged so that one gather serves them all."""
    flat: DeviceTensor = None
    for axis, index in lookups.items():
        if index.dtype != low.popxl.int32:
            raise Unsupported("with a mask, since the result's shape would depend on data")
        size = low.builder.int32(tensor.shape[axis])
        index = low.ops.where(less(low, index, 0), index + size, index)
        flat = index if flat is None else flat * size + index
    first, last = min(lookups), max(lookups) + 1
    shape = tensor.shape
    merged = low.reshape(tensor, (*shape[:first], math.prod(shape[first:last]), *shape[last:]))
    return take(low, merged, flat, first)


def take(low: Lowering, tensor: DeviceTensor, indices: DeviceTensor, axis: int) -> DeviceTensor:
    proportion = low.builder.target.ipu.available_memory_proportion[0]
    return low.ops.gather(tensor, indices, axis, available_memory_proportion=proportion)


@rule("index_select")
def index_select(low: Lowering, input: Operand, dim: int, index: Operand) -> DeviceTensor:
    tensor = low.tensor(input)
    return low.reshape(take(low, tensor, low.tensor(index), dim % tensor.rank), low.result.shape)


@rule("gather")
def gather(low: Lowering, input: Operand, dim: int, index: Operand) -> DeviceTensor:
    tensor, indices = low.tensor(input), low.tensor(index)
    axis = dim % tensor.rank
    for other, size in enumerate(indices.shape):
        if other != axis:
            tensor = low.narrow(tensor, other, 0, size)
    # An index that was expanded over the later axes picks whole rows, which is far cheaper.
    source: DeviceTensor = low.unexpanded.get(indices, indices)
    if source.shape == indices.shape[: axis + 1] + (1,) * (indices.rank - axis - 1):
        indices = source
    return low.reshape(take_along(low, tensor, indices, axis), low.result.shape)


@rule("take_along_dim")
def take_along_dim(low: Lowering, input: Operand, indices: Operand, dim: int) -> DeviceTensor:
    tensor = low.tensor(input)
    taken = take_along(low, tensor, low.tensor(indices), dim % tensor.rank)
    return low.reshape(taken, low.result.shape)


def take_along(
    low: Lowering, tensor: DeviceTensor, indices: DeviceTensor, axis: int
) -> DeviceTensor:
    """`torch.take_along_dim`, but for the result's shape. Only the elements' order is kept."""
    whole_rows = math.prod(indices.shape[axis + 1 :]) == 1
    indexed = tensor.shape[: axis + 1] if whole_rows else tensor.shape
    indices = low.reshape(indices, indices.shape[: len(indexed)])
    starts = np.arange(math.prod(indexed)).reshape(indexed).take([0], axis)
    flat = indices * low.builder.int32(math.prod(indexed[axis + 1 :])) + low.builder.int32(starts)
    rows = low.reshape(tensor, (math.prod(indexed), math.prod(tensor.shape[len(indexed) :])))
    return take(low, rows, flat, 0)


@rule("embedding")
def embedding(
    low: Lowering,
    input: Operand,
    weight: Operand,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> DeviceTensor:
    if max_norm is not None or scale_grad_by_freq:
        raise Unsupported("with max_norm or scale_grad_by_freq")
    table, ids = low.tensor(weight), low.tensor(input)
    rows = take(low, table, ids, 0)
    if padding_idx is None:
        return rows
    padding = low.reshape(equal(low, ids, padding_idx % table.shape[0]), (*ids.shape, 1))
    return low.ops.where(padding, low.detached(rows), rows)


@rule("one_hot")
def one_hot(low: Lowering, input: DeviceTensor, num_classes: int = -1) -> DeviceTensor:
    if num_classes < 0:
        raise Unsupported("without num_classes")
    classes = low.builder.int32(np.arange(num_classes))
    return low.tensor(equal(low, low.reshape(input, (*input.shape, 1)), classes), low.popxl.int32)


@rule("reshape", "view", "view_as", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze")
@rule("contiguous", "clone")
def reshape(low: Lowering, input: Operand, *args: Any, **kwargs: Any) -> DeviceTensor:
    """All of these keep the elements' order, and torch has already worked out the shape."""
    tensor = low.tensor(input)
    if low.is_float(tensor) != low.result.dtype.is_floating_point:
        raise Unsupported("as another type")
    return low.reshape(tensor, low.result.shape)


@rule("permute")
def permute(low: Lowering, input: DeviceTensor, *order: Any, dims: Any = ()) -> DeviceTensor:
    return low.transpose(input, np.ravel(order or dims).tolist())


@rule("transpose", "swapaxes", "t")
def transpose(low: Lowering, input: DeviceTensor, dim0: int = 0, dim1: int = -1) -> DeviceTensor:
    return low.swap_axes(input, dim0, dim1)


@rule("getattr")
def attribute(low: Lowering, input: Any, name: str) -> DeviceTensor:
    if isinstance(input, tuple):
        return input[("values", "indices").index(name)]
    if name == "T":
        return low.transpose(input, range(input.rank)[::-1])
    if name == "mT":
        return low.swap_axes(input, -2, -1)
    raise Unsupported(f"of `{name}`")


@rule("expand", "expand_as", "broadcast_to")
def expand(low: Lowering, input: Operand, *args: Any, **kwargs: Any) -> DeviceTensor:
    """PopXL has no such operation, but adding zeros broadcasts."""
    shape, tensor = low.result.shape, low.tensor(input)
    tensor = low.reshape(tensor, (1,) * (len(shape) - tensor.rank) + tensor.shape)
    grown = [new if new != old else 1 for old, new in zip(tensor.shape, shape)]
    zeros = low.builder.constant(np.zeros(grown), tensor.dtype)
    expanded = tensor | zeros if tensor.dtype == low.popxl.bool else tensor + zeros
    low.unexpanded[expanded] = tensor
    return expanded


@rule("cat", "concat", "concatenate")
def concatenate(low: Lowering, tensors: Sequence[Operand], dim: int = 0) -> DeviceTensor:
    return low.builder.concat(low.promote(*tensors), dim % len(low.result.shape))


@rule("stack")
def stack(low: Lowering, tensors: Sequence[Operand], dim: int = 0) -> DeviceTensor:
    shape = list(low.result.shape)
    shape[dim] = 1
    return concatenate(low, [low.reshape(each, shape) for each in low.promote(*tensors)], dim)


@rule("split", "chunk")
def split(
    low: Lowering,
    input: DeviceTensor,
    split_size_or_sections: Any = None,
    dim: int = 0,
    *,
    chunks: Any = None,
) -> tuple[DeviceTensor, ...]:
    """As slices, so that a piece which nothing uses needs no gradient."""
    ends = np.cumsum([piece.shape[dim] for piece in low.result]).tolist()
    axis = dim % input.rank
    return tuple(low.narrow(input, axis, start, end) for start, end in zip([0, *ends], ends))


@rule("unbind")
def unbind(low: Lowering, input: DeviceTensor, dim: int = 0) -> tuple[DeviceTensor, ...]:
    return tuple(
        low.reshape(low.narrow(input, dim % input.rank, index, index + 1), piece.shape)
        for index, piece in enumerate(low.result)
    )
