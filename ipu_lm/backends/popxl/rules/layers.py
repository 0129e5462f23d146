"""Reductions, matrix products, convolution, pooling, normalisation and the loss."""

from __future__ import annotations

import math
from typing import Any, Sequence

import numpy as np
import torch

from ipu_lm.backends.decompositions import Unsupported
from ipu_lm.backends.popxl.builder import DeviceTensor
from ipu_lm.backends.popxl.rules.elementwise import add, multiply
from ipu_lm.backends.popxl.rules.table import Lowering, Operand, rule


def _reduction(name: str, popxl_name: str) -> None:
    @rule(name)
    def lower(
        low: Lowering, input: Operand, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
    ) -> DeviceTensor:
        # PopXL sums in its operand's type, and torch in float32.
        widens = name != "amax" and low.is_float(low.dtype)
        tensor = _as_numbers(low, low.tensor(input, low.popxl.float32 if widens else low.dtype))
        if tensor.rank:
            named = range(tensor.rank) if dim is None or not np.size(dim) else np.ravel(dim)
            axes = sorted(int(axis) % tensor.rank for axis in named)
            tensor = getattr(low.ops, popxl_name)(tensor, axes, keepdim)
        # A maximum that needs a gradient has been decomposed, so this one need save nothing.
        return low.tensor(low.detached(tensor) if name == "amax" else tensor, low.dtype)


_reduction("sum", "sum")
_reduction("mean", "mean")
_reduction("amax", "max")


def _as_numbers(low: Lowering, tensor: DeviceTensor) -> DeviceTensor:
    return low.tensor(tensor, low.popxl.int32) if tensor.dtype == low.popxl.bool else tensor


@rule("argmax")
def argmax(
    low: Lowering, input: DeviceTensor, dim: int | None = None, keepdim: bool = False
) -> DeviceTensor:
    if dim is None:
        input, dim = low.reshape(input, (input.nelms,)), 0
    indices = low.ops.argmax(low.detached(_as_numbers(low, input)), dim % input.rank, True)
    return low.reshape(low.tensor(indices, low.dtype), low.shape)


@rule("topk")
def topk(
    low: Lowering, input: DeviceTensor, k: int, dim: int = -1, largest: bool = True, *_: Any
) -> tuple[DeviceTensor, DeviceTensor]:
    return low.ops.topk(input, k, dim % input.rank, largest, True, low.memory_proportion)


@rule("_softmax")
def softmax(low: Lowering, input: DeviceTensor, dim: int, half_to_float: bool) -> DeviceTensor:
    """Take the softmax along one axis.

    PopXL's flattens every axis from the one named, so it agrees with torch only on the last.
    """
    last = low.swap_axes(input, dim, -1)
    return low.swap_axes(low.ops.softmax(last, input.rank - 1), dim, -1)


@rule("nll_loss_forward")
def nll_loss(
    low: Lowering, input: Operand, target: Operand, weight: None, reduction: int, ignored: int
) -> tuple[DeviceTensor]:
    """Compute the negative log-likelihood of the labels.

    PopXL's multiplies every class by 0 or 1, which would turn a masked class's -inf into NaN.
    """
    finite = low.ops.clip(low.tensor(input, low.popxl.float32), min=torch.finfo(torch.float32).min)
    return (low.ops.nll_loss(finite, low.tensor(target), ignored, "none", log_prob=True),)


@rule("mm", "bmm")
def matmul(low: Lowering, input: Operand, other: Operand) -> DeviceTensor:
    if not low.is_float(low.dtype):
        raise Unsupported("of integers")
    left, right = (low.tensor(each, low.dtype) for each in (input, other))
    partials = low.builder.partials_for(low.dtype)
    return low.ops.matmul(left, right, low.memory_proportion, partials_type=partials)


@rule("addmm")
def addmm(
    low: Lowering, bias: Operand, input: Operand, other: Operand, *, beta: Any = 1, alpha: Any = 1
) -> DeviceTensor:
    product = matmul(low, input, other)
    return add(low, product if alpha == 1 else multiply(low, product, alpha), bias, beta)


@rule("convolution")
def convolution(
    low: Lowering,
    input: Operand,
    weight: Operand,
    bias: Operand,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> DeviceTensor:
    axes = len(low.shape) - 2
    stride, padding, dilation = (_each_axis(each, axes) for each in (stride, padding, dilation))
    result = low.ops.conv(
        low.tensor(input, low.dtype),
        low.tensor(weight, low.dtype),
        stride,
        padding * 2,
        dilation,
        groups,
        available_memory_proportions=[low.memory_proportion],
    )
    if bias is None:
        return result
    return add(low, result, low.reshape(bias, (*bias.shape, *[1] * axes)))


def _each_axis(sizes: Sequence[int], axes: int) -> list[int]:
    return list(sizes) * (axes // len(sizes))


def _pool(name: str, popxl_name: str, as_tuple: bool) -> None:
    @rule(name)
    def lower(
        low: Lowering, input: Operand, kernel: Any, stride: Any = (), padding: Any = (0,), *_: Any
    ) -> Any:
        """Lower a pooling, whose other options the decomposition has removed."""
        kernel, stride, padding = (
            _each_axis(each, 2) for each in (kernel, stride or kernel, padding)
        )
        result = getattr(low.ops, popxl_name)(input, kernel, stride, padding * 2)
        return (result,) if as_tuple else result


_pool("avg_pool2d", "average_pool", as_tuple=False)
_pool("max_pool2d_with_indices", "max_pool", as_tuple=True)


@rule("native_layer_norm")
def layer_norm(
    low: Lowering, input: Operand, shape: Sequence[int], weight: Operand, bias: Operand, eps: float
) -> tuple[DeviceTensor]:
    width = math.prod(shape)
    return group_norm(low, input, weight, bias, math.prod(input.shape) // width, width, 1, 1, eps)


@rule("native_group_norm")
def group_norm(
    low: Lowering,
    input: Operand,
    weight: Operand,
    bias: Operand,
    rows: int,
    channels: int,
    field: int,
    groups: int,
    eps: float,
) -> tuple[DeviceTensor]:
    """Normalise groups of channels.

    PopXL's takes `[rows, channels, ...]` without checking, and needs a weight and a bias.
    """
    tensor = low.tensor(
        low.reshape(input, (rows, channels, field) if field > 1 else (rows, channels))
    )
    scale, shift = (
        low.tensor(low.reshape(default if given is None else given, (channels,)), tensor.dtype)
        for given, default in ((weight, torch.ones(channels)), (bias, torch.zeros(channels)))
    )
    return (low.reshape(low.ops.group_norm(tensor, scale, shift, groups, eps), input.shape),)
