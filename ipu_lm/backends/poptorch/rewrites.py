"""Which operations PopTorch runs as they are, and other forms for those that it gets wrong."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from ipu_lm.backends.decompositions import DECOMPOSITIONS

aten = torch.ops.aten

# PopTorch has these right, and a better program for them than their decomposition.
_NATIVE = ("_log_softmax", "all", "any", "argmin", "expm1", "log1p", "scatter", "scatter_add")
# PopTorch has these torch functions, but not the parts that torch makes of them on a CPU.
WHOLE_FUNCTIONS = ("bilinear", "bincount", "cdist", "ctc_loss", "rrelu")


def _divide(input: Tensor, other: Any, rounding_mode: str | None = None) -> Any:
    """Divide with torch's rounding.

    PopTorch ignores the rounding mode, and rounds a quotient of integers towards zero.
    """
    if rounding_mode is None:
        return NotImplemented
    if rounding_mode == "trunc":
        return _divide(input - input.fmod(other), other, "floor")
    quotient = (input / other).floor().to(torch.result_type(input, other))
    if quotient.is_floating_point():
        return quotient
    # float32 cannot hold every int32, so divide what is left over too.
    return quotient + ((input - quotient * other) / other).floor().to(quotient.dtype)


def _round(input: Tensor, decimals: int = 0) -> Any:
    return (input * 10**decimals).round() / 10**decimals if decimals else NotImplemented


def _norm(input: Tensor, order: Any = 2, *args: Any, **kwargs: Any) -> Any:
    """Use our norm, which has torch's gradient at 0, unless its order is below 1."""
    if order is not None and order < 1:
        return NotImplemented
    return DECOMPOSITIONS["norm"](input, order, *args, **kwargs)  # type: ignore[misc]


def _both_or_neither(weight: Tensor | None, bias: Tensor | None) -> tuple[Any, Any] | None:
    """The weight and the bias that PopTorch's norms need, if just one of them is given."""
    if weight is None:
        return None if bias is None else (torch.ones_like(bias), bias)
    return (weight, torch.zeros_like(weight)) if bias is None else None


def _layer_norm(input: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Any:
    affine = _both_or_neither(weight, bias)
    return aten.native_layer_norm(input, shape, *affine, eps) if affine else NotImplemented


def _group_norm(input: Tensor, weight: Any, bias: Any, *sizes: Any) -> Any:
    affine = _both_or_neither(weight, bias)
    return aten.native_group_norm(input, *affine, *sizes) if affine else NotImplemented


def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Any:
    """Concatenate without the empty tensors, which an IPU cannot hold."""
    filled = [tensor for tensor in tensors if tensor.numel()]
    return NotImplemented if len(filled) == len(tensors) else torch.cat(filled, dim)


def _max_pool_3d(
    input: Tensor,
    kernel: Any,
    stride: Any = (),
    padding: Any = (0,),
    dilation: Any = (1,),
    ceil_mode: bool = False,
) -> tuple[Tensor]:
    """Pool each plane and then the depth, which keeps torch's order among ties."""
    sizes = [(list(each) * 3)[:3] for each in (kernel, stride or kernel, padding, dilation)]
    planes = aten.max_pool2d(input.flatten(0, -3), *(size[1:] for size in sizes), ceil_mode)
    columns = planes.reshape(-1, input.shape[-3], planes[0].numel())
    depth = ([size[0], plain] for size, plain in zip(sizes, (1, 1, 0, 1)))
    pooled = aten.max_pool2d(columns, *depth, ceil_mode)
    return (pooled.reshape(*input.shape[:-3], -1, *planes.shape[1:]),)


# By the operation's name, as in DECOMPOSITIONS.
REWRITES = {
    **{name: function for name, function in DECOMPOSITIONS.items() if name not in _NATIVE},
    "div": _divide,
    "floor_divide": lambda input, other: _divide(input, other, "floor"),
    "native_layer_norm": _layer_norm,
    "native_group_norm": _group_norm,
    "cat": _cat,
    "linalg_vector_norm": _norm,
    "norm": _norm,
    "round": _round,
    "exponential": lambda input, lambd=1.0: (1 - torch.rand(input.shape)).log() / -lambd,
    "random": lambda input, *bounds: aten.randint(*bounds, input.shape).to(input.dtype),
    "xlogy": lambda input, other: input * torch.where(input == 0, 1.0, other).log(),
    "max_pool3d_with_indices": _max_pool_3d,
}
