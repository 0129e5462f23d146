"""Dropout, GELU, and the residual connection with its norm: what works on each row alone."""

from __future__ import annotations

import math
from typing import Any, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from graphs.copying import match_weights
from ipu_lm.backends.torch.kernels.gradients import (
    accumulator_of,
    differentiate,
    kernel_backward,
    may_accumulate,
)
from ipu_lm.backends.torch.kernels.library import call, can_take, draw_seed

_LEVELS = 2**16
_WIDEST_NORM = 2**14  # A thread keeps three rows on its stack.
_TASK_ROWS = 32  # that share a partial sum of a parameter's gradient


def is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether calling a module does just what the class `kind` does."""
    # A kernel takes operands of one type only, for which that hook of ours does nothing.
    before = [hook for hook in module._forward_pre_hooks.values() if hook is not match_weights]
    hooks = before, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    return type(module) is kind and not any(hooks) and "forward" not in vars(module)


def dropout_rate(module: Any) -> float | None:
    """The share that a dropout module drops now, or None if a kernel cannot stand in for it."""
    if module is None:
        return 0.0
    if not is_plain(module, nn.Dropout) or module.inplace:
        return None
    return module.p if module.training else 0.0


class MaskSource:
    """Masks that torch's generator decides, so that seeding it replays them."""

    def __init__(self, probability: float) -> None:
        self._threshold = min(round(probability * _LEVELS), _LEVELS - 1)
        self._bits = np.random.SFC64(draw_seed(probability))
        self.scale = _LEVELS / (_LEVELS - self._threshold) if probability < 1 else 0.0

    def draw(self, shape: Sequence[int]) -> Tensor:
        """Bytes that are 1 for each element to keep. One 64-bit word decides four."""
        count = math.prod(shape)
        draws = self._bits.random_raw(-(-count // 4)).view(np.uint16)[:count]
        return torch.from_numpy((draws >= self._threshold).view(np.uint8)).view(tuple(shape))


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    """The kernel of `functional.dropout`. Raw random bits are far cheaper than torch's samples."""
    if not training or not 0 < p <= 1 or not can_take(input):
        return NotImplemented
    source = MaskSource(float(p))
    result = _Dropout.apply(input, source.draw(input.shape), source.scale)
    return input.copy_(result) if inplace else result


class _Dropout(torch.autograd.Function):
    """Dropout that keeps its mask as a byte for each element. It is its own backward pass."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, keep: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(keep)
        ctx.scale = scale
        return torch.empty_like(values).copy_(keep).mul_(values).mul_(scale)

    @staticmethod
    @kernel_backward
    def backward(ctx: Any, saved: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Dropout.apply(gradient, *saved, ctx.scale), None, None


def gelu(input: Tensor, approximate: str = "none", **options: Any) -> Any:
    """The kernel of `functional.gelu`."""
    is_usual = approximate in ("none", "tanh") and not options
    if not is_usual or not can_take(input) or not input.is_contiguous():
        return NotImplemented
    return _Gelu.apply(input, approximate)


class _Gelu(torch.autograd.Function):
    """Calls `gelu` in rows.c."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, approximate: str) -> Tensor:
        ctx.save_for_backward(values)
        ctx.approximate = approximate
        return _Gelu.run(values, None, approximate)

    @staticmethod
    @kernel_backward
    def backward(ctx: Any, saved: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (values,), form = saved, ctx.approximate
        if torch.is_grad_enabled():
            return torch.ops.aten.gelu_backward(gradient, values, approximate=form), None
        return _Gelu.run(values, gradient.contiguous(), form), None

    @staticmethod
    def run(values: Tensor, gradient: Tensor | None, approximate: str) -> Tensor:
        result = values.new_empty(values.shape)
        flat = (None if each is None else each.view(-1) for each in (values, gradient, result))
        call("gelu", *flat, approximate == "tanh", torch.get_num_threads())
        return result


def add_norm(values: Tensor, residual: Tensor, norm: Any, dropout: nn.Module | None = None) -> Any:
    """The kernel of `graphs.add_norm`."""
    rate = dropout_rate(dropout)
    if rate is None or not is_plain(norm, nn.LayerNorm) or norm.bias is None:
        return NotImplemented
    tensors = values, residual, norm.weight, norm.bias
    if not can_take(*tensors) or values.shape != residual.shape:
        return NotImplemented
    if norm.weight.shape != values.shape[-1:] or values.shape[-1] > _WIDEST_NORM:
        return NotImplemented
    return _AddNorm.apply(*tensors, norm.eps, rate, draw_seed(rate))


def rms_norm(values: Tensor, gain: Tensor, epsilon: float) -> Any:
    """RMSNorm over the last axis. The gain may be float32 where the values are not."""
    fits = gain.shape == values.shape[-1:] and len(gain) <= _WIDEST_NORM
    if not fits or not can_take(values) or not can_take(gain):
        return NotImplemented
    return _AddNorm.apply(values, None, gain, torch.zeros_like(gain), epsilon, 0.0, 0)


class _AddNorm(torch.autograd.Function):
    """Calls `add_norm` in rows.c. Its `options` are the norm's epsilon, the dropout and a seed."""

    @staticmethod
    def forward(
        ctx: Any, values: Tensor, residual: Tensor, gain: Tensor, shift: Tensor, *options: float
    ) -> Tensor:
        ctx.save_for_backward(values, residual, gain, shift)
        ctx.options, ctx.totals = options, (accumulator_of(gain), accumulator_of(shift))
        result = values.new_empty(values.shape)
        _AddNorm.run((values, residual, gain, shift), options, _rows(result), None, None, None)
        return result

    @staticmethod
    @kernel_backward
    def backward(ctx: Any, saved: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, (epsilon, *mask), width = saved, ctx.options, gradient.shape[-1]
        if torch.is_grad_enabled():
            factors = torch.empty(gradient.shape, dtype=torch.float32)
            call("dropout_factors", _rows(factors), *mask)

            def definition(values: Tensor, residual: Any, gain: Tensor, shift: Tensor) -> Tensor:
                if residual is None:
                    squares = values.float().square().mean(-1, keepdim=True)
                    return (values * (squares + epsilon).rsqrt() * gain).to(values.dtype)
                summed = residual + values * factors.to(values.dtype)
                return functional.layer_norm(summed, (width,), gain, shift, epsilon)

            return *differentiate(definition, inputs, gradient), None, None, None
        rows = _rows(gradient)
        results = [None if each is None else each.new_empty(each.shape) for each in inputs[:2]]
        sums = rows.new_zeros(-(-len(rows) // _TASK_ROWS), 2, width, dtype=torch.float32)
        _AddNorm.run(inputs, ctx.options, rows, *map(_rows, results), sums)
        for_parameters = list(sums.sum(0))
        for index, total in enumerate(ctx.totals):
            if may_accumulate(total):
                total += for_parameters[index]
                for_parameters[index] = None
        return *results, *for_parameters, None, None, None

    @staticmethod
    def run(inputs: Sequence[Tensor], options: Sequence[float], *others: Tensor | None) -> None:
        values, residual, *parameters = inputs
        tensors = _rows(values), _rows(residual), torch.stack(parameters).float()
        call("add_norm", *tensors, *options, _TASK_ROWS, *others, torch.get_num_threads())


def _rows(tensor: Any) -> Any:
    return None if tensor is None else tensor.contiguous().view(-1, tensor.shape[-1])
