"""Sums, extremes, softmaxes and losses."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np
import torch

from ipu_lm.backends.popxl.builder import DeviceTensor
from ipu_lm.backends.popxl.rules.elementwise import greater, maximum, not_equal, power, where
from ipu_lm.backends.popxl.rules.indexing import take_along
from ipu_lm.backends.popxl.rules.table import Lowering, Operand, Unsupported, rule


def _axes(tensor: DeviceTensor, dim: Any) -> list[int]:
    named = [] if dim is None else np.ravel(dim).tolist()
    return sorted(axis % tensor.rank for axis in named) or list(range(tensor.rank))


def _as_type(low: Lowering, tensor: DeviceTensor, dtype: torch.dtype | None) -> DeviceTensor:
    return tensor if dtype is None else low.tensor(tensor, low.dtype(dtype))


def _reduction(name: str, popxl_name: str) -> None:
    @rule(name)
    def lower(
        low: Lowering, input: Operand, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
    ) -> DeviceTensor:
        tensor = _as_type(low, input, dtype)
        if tensor.dtype == low.popxl.bool:
            tensor = low.tensor(tensor, low.popxl.int32)
        return getattr(low.ops, popxl_name)(tensor, _axes(tensor, dim), keepdim)


_reduction("sum", "sum")
_reduction("mean", "mean")
_reduction("amax", "max")
_reduction("amin", "min")


@rule("any")
def any_true(low: Lowering, input: Operand, dim: Any = None, keepdim: bool = False) -> DeviceTensor:
    ones = low.tensor(low.tensor(input, low.popxl.bool), low.popxl.int32)
    return greater(low, low.ops.sum(ones, _axes(ones, dim), keepdim), 0)


@rule("all")
def all_true(low: Lowering, input: Operand, dim: Any = None, keepdim: bool = False) -> DeviceTensor:
    return ~any_true(low, ~low.tensor(input, low.popxl.bool), dim, keepdim)


@rule("argmax")
def argmax(low: Lowering, input: DeviceTensor, dim: int, keepdim: bool = False) -> DeviceTensor:
    indices = low.ops.argmax(low.detached(input), dim % input.rank, keepdim)
    return low.tensor(indices, low.popxl.int32)


@rule("max")
def largest(low: Lowering, input: DeviceTensor, dim: int, keepdim: bool = False) -> Any:
    """As in torch, the gradient goes to one of the largest elements, also when several tie."""
    if not isinstance(dim, int):
        return maximum(low, input, dim)
    indices = argmax(low, input, dim, keepdim=True)
    values = take_along(low, input, indices, dim % input.rank)
    return tuple(low.reshape(each, low.result[0].shape) for each in (values, indices))


@rule("var")
def variance(
    low: Lowering, input: DeviceTensor, dim: Any, unbiased: bool = True, keepdim: bool = False
) -> DeviceTensor:
    if isinstance(dim, bool):
        raise Unsupported("without dim")
    axes = _axes(input, dim)
    wide = low.tensor(input, low.popxl.float32)
    centred = wide - low.ops.mean(wide, axes, True)
    count = np.prod([input.shape[axis] for axis in axes]) - unbiased
    squares = low.ops.sum(centred * centred, axes, keepdim)
    return low.tensor(squares / low.builder.float32(count), input.dtype)


@rule("softmax")
def softmax(
    low: Lowering, input: DeviceTensor, dim: int | None, _stacklevel: int = 3, dtype: Any = None
) -> DeviceTensor:
    """PopXL's flattens every axis from the one named, so it agrees with torch only on the last."""
    if dim is None:
        raise Unsupported("without dim")
    last = low.swap_axes(_as_type(low, input, dtype), dim, -1)
    return low.swap_axes(low.ops.softmax(last, input.rank - 1), dim, -1)


@rule("log_softmax")
def log_softmax(
    low: Lowering, input: DeviceTensor, dim: int | None, _stacklevel: int = 3, dtype: Any = None
) -> DeviceTensor:
    """Always in float32, and with no floor under the probabilities, unlike PopXL's losses."""
    if dim is None:
        raise Unsupported("without dim")
    ops, axes = low.ops, _axes(input, dim)
    wide = low.tensor(input, low.popxl.float32)
    shifted = wide - ops.max(low.detached(wide), axes, True)
    return shifted - ops.log(ops.sum(ops.exp(shifted), axes, True))


@rule("nll_loss")
def nll_loss(
    low: Lowering,
    input: DeviceTensor,
    target: Operand,
    weight: Operand = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> DeviceTensor:
    labels = low.tensor(target)
    if any(each is not None for each in (weight, size_average, reduce)) or low.is_float(labels):
        raise Unsupported("with class weights, soft labels, size_average or reduce")
    classes_last = low.transpose(input, [0, *range(2, input.rank), 1]) if labels.rank else input
    counted = not_equal(low, labels, ignore_index)
    indices = low.reshape(where(low, counted, labels, 0), (*labels.shape, 1))
    picked = low.reshape(take_along(low, classes_last, indices, labels.rank), labels.shape)
    losses = where(low, counted, -low.tensor(picked, low.popxl.float32), 0.0)
    if reduction == "none":
        return losses
    total = low.ops.sum(losses)
    return total if reduction == "sum" else total / low.ops.sum(low.floating(counted))


@rule("cross_entropy")
def cross_entropy(
    low: Lowering, input: DeviceTensor, *args: Any, label_smoothing: float = 0.0, **kwargs: Any
) -> DeviceTensor:
    if label_smoothing:
        raise Unsupported("with label_smoothing")
    return nll_loss(low, log_softmax(low, input, min(1, input.rank - 1)), *args, **kwargs)


def _elementwise_loss(name: str, compare: Callable[..., DeviceTensor]) -> None:
    @rule(name)
    def lower(
        low: Lowering, input: Operand, target: Operand, *, reduction: str = "mean", **others: Any
    ) -> DeviceTensor:
        if given := [key for key, value in others.items() if value is not None]:
            raise Unsupported(f"with {given[0]}")
        losses = compare(low, *(low.tensor(each, low.popxl.float32) for each in (input, target)))
        return losses if reduction == "none" else getattr(low.ops, reduction)(losses)


def _binary_cross_entropy(low: Lowering, logit: DeviceTensor, label: DeviceTensor) -> DeviceTensor:
    """exp never sees a positive number. Unlike `abs`, `where` keeps the gradient right at 0."""
    positive = where(low, greater(low, logit, 0), logit, 0.0)
    odds = low.ops.exp(logit - positive - positive)
    return positive - logit * label + low.ops.log(odds + low.builder.float32(1))


_elementwise_loss("mse_loss", lambda low, input, target: power(low, input - target))
_elementwise_loss("l1_loss", lambda low, input, target: low.ops.abs(input - target))
_elementwise_loss("binary_cross_entropy_with_logits", _binary_cross_entropy)
