"""Operations that only rearrange elements."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from ipu_lm.backends.popxl.builder import DeviceTensor
from ipu_lm.backends.popxl.rules.table import Lowering, Operand, Unsupported, rule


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
