"""Runs a model for its shapes alone: without its weights, and without its costly products."""

from __future__ import annotations

import math
import mmap
from contextlib import suppress
from typing import Any, Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from graphs.capture.recording import leaves, map_leaves

aten = torch.ops.aten

# Where each product has its two matrices among its arguments.
_PRODUCTS = {
    aten.mm.default: 0,
    aten.bmm.default: 0,
    aten.addmm.default: 1,
    aten.baddbmm.default: 1,
}
_DROPOUT_STEPS = (aten.bernoulli_.float, aten.div_.Scalar)  # that make its mask in place
# With fewer elements, computing takes less time than importing the meta kernels.
_LARGE = 2**22


def stand_ins(model: nn.Module, dtype: torch.dtype) -> Callable[[str, Tensor], Tensor]:
    """A `convert` for copying a model: parameters become zeros of `dtype` that take no memory.

    Meta tensors would also hide the values of masks and positions, which a recording needs.
    """
    parameters = dict(model.named_parameters())
    largest = max((tensor.numel() for tensor in parameters.values()), default=0)
    # The system maps no page of this, since nothing writes to it.
    zeros = torch.from_numpy(np.zeros(largest, np.float32)).view(dtype)

    def convert(name: str, tensor: Tensor) -> Tensor:
        if name in parameters and tensor.is_floating_point():
            return zeros[: tensor.numel()].view(tensor.shape)
        own = torch.float32 if tensor.is_floating_point() else tensor.dtype
        if tensor.is_meta:
            return torch.zeros(tensor.shape, dtype=own, device="cpu")
        return tensor.to("cpu", own, copy=True)

    return convert


def run_operation(
    operation: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], only_shape: bool
) -> Any:
    """Run an aten operation. With `only_shape`, a product or a large computation gives zeros."""
    if only_shape and operation in _PRODUCTS:
        left, right = args[_PRODUCTS[operation] :][:2]
        if left.dtype == right.dtype and left.shape[-1] == right.shape[-2]:
            shape = (*left.shape[:-1], right.shape[-1])
            return (
                _zeros(shape, left.dtype) if math.prod(shape) >= _LARGE else left.new_zeros(shape)
            )
    if only_shape and operation is aten.convolution.default:
        no_rows = run_operation(operation, (args[0][:0], *args[1:]), kwargs, False)
        return no_rows.new_zeros(len(args[0]), *no_rows.shape[1:])
    if only_shape and _is_large(operation, args):
        with suppress(RuntimeError):  # such as for want of a meta kernel
            return _shapes_alone(operation, args, kwargs)
    try:
        return operation(*args, **kwargs)
    except RuntimeError as error:
        # torch 2.0 has few float16 kernels for a CPU.
        if "not implemented for 'Half'" not in str(error):
            raise
    types = {tensor.dtype for tensor in leaves(args, Tensor)}
    wide = map_leaves(lambda t: t.float() if t.dtype == torch.float16 else t, args, Tensor)
    result = operation(*wide, **kwargs)
    if operation._schema.is_mutable:
        return args[0].copy_(result)
    if torch.float32 in types and not operation.__name__.startswith("native_"):
        return result
    return map_leaves(lambda t: t.half() if t.dtype == torch.float32 else t, result, Tensor)


def _is_large(operation: Any, args: tuple[Any, ...]) -> bool:
    """Whether an operation works through many floats, and neither views nor changes a tensor."""
    aliases = any(each.alias_info for each in operation._schema.returns)
    if (aliases or "unsafe_" in operation.__name__) and operation not in _DROPOUT_STEPS:
        return False
    if "scaled_dot_product" in operation.__name__:  # whose scores are in no argument
        return math.prod(args[0].shape[:-1]) * args[1].shape[-2] >= _LARGE
    return any(t.is_floating_point() and t.numel() >= _LARGE for t in leaves(args, Tensor))


def _shapes_alone(operation: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    if torch.Tag.nondeterministic_seeded in operation.tags:
        torch.rand((), device="cpu")  # A recording tells what is random by the generator's state.
    if operation in _DROPOUT_STEPS:
        return args[0]
    args, options = map_leaves(
        lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta"),
        (args, {name: value for name, value in kwargs.items() if name != "device"}),
        Tensor,
    )
    result = operation(*args, **options)
    return map_leaves(lambda t: _zeros(t.shape, t.dtype, t.stride()), result, Tensor)


def _zeros(shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] = ()) -> Tensor:
    """Zeros whose pages the system maps only if they are written to."""
    size = torch.empty(0, dtype=dtype).element_size()
    # calloc would clear recycled memory, and a recording keeps a result from every layer.
    pages = mmap.mmap(-1, max(1, math.prod(shape) * size), access=mmap.ACCESS_COPY)
    memory = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
    return torch.empty(0, dtype=dtype, device="cpu").set_(memory, 0, tuple(shape), strides)
