"""Linear layers and lookups that add their parameters' gradients in place."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ipu_lm.backends.torch.deferral import weight_gradient_runner
from ipu_lm.backends.torch.kernels.gradients import (
    accumulator_of,
    differentiate,
    kernel_backward,
    may_accumulate,
)
from ipu_lm.backends.torch.kernels.library import can_take
from ipu_lm.backends.torch.kernels.product import add_product, product


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    """The kernel of `functional.linear`."""
    return _apply(input, weight, bias, is_transposed=True)


def matmul(input: Any, other: Any, **options: Any) -> Any:
    """The kernel of `torch.matmul`, for a layer that is written as `input @ weight`."""
    if options or not isinstance(other, nn.Parameter):
        return NotImplemented
    return _apply(input, other, None, is_transposed=False)


def addmm(input: Any, mat1: Any, mat2: Any, *more: Any, **options: Any) -> Any:
    """The kernel of `torch.addmm`, for a layer whose weight is `[inputs, outputs]`."""
    if more or options or not isinstance(mat2, nn.Parameter) or mat1.ndim != 2:
        return NotImplemented
    return _apply(mat1, mat2, input, is_transposed=False)


def _apply(inputs: Tensor, weight: Tensor, bias: Tensor | None, is_transposed: bool) -> Any:
    if not can_take(weight, inputs, bias) or weight.ndim != 2:
        return NotImplemented
    depth, width = reversed(weight.shape) if is_transposed else weight.shape
    if inputs.shape[-1:] != (depth,) or (bias is not None and bias.shape != (width,)):
        return NotImplemented
    return _Linear.apply(inputs, weight, bias, is_transposed)


class _Linear(torch.autograd.Function):
    """`inputs @ weight + bias`, or the same with the weight transposed."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, is_transposed: bool
    ) -> Tensor:
        for_inputs, for_weight, *_ = ctx.needs_input_grad
        ctx.save_for_backward(inputs if for_weight else None, weight if for_inputs else None)
        # Under checkpointing, a saved parameter comes back without its accumulator.
        ctx.totals = accumulator_of(weight), accumulator_of(bias)
        ctx.is_transposed, ctx.run = is_transposed, weight_gradient_runner()
        return product(inputs, weight.t() if is_transposed else weight, bias)

    @staticmethod
    @kernel_backward
    def backward(ctx: Any, saved: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), (weight_total, bias_total) = saved, ctx.totals
        multiply: Any = torch.matmul if torch.is_grad_enabled() else product
        rows = gradient.reshape(-1, gradient.shape[-1])
        for_inputs = for_weight = for_bias = None
        if weight is not None:
            for_inputs = multiply(gradient, weight if ctx.is_transposed else weight.t())
        if inputs is not None:
            first, second = inputs.reshape(len(rows), -1), rows
            if ctx.is_transposed:
                first, second = second, first
            if may_accumulate(weight_total):
                ctx.run(lambda: add_product(weight_total, first, second))
            else:
                for_weight = multiply(first.t(), second)
        if may_accumulate(bias_total) and rows.dtype != bias_total.dtype:
            add_product(bias_total.unsqueeze(0), rows.new_ones(len(rows), 1), rows)
        elif ctx.needs_input_grad[2]:
            for_bias = rows.sum(0)
        return for_inputs, for_weight, for_bias, None


def low_rank_linear(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, scale: float
) -> Any:
    """A frozen linear layer plus `scale` times a low-rank one, as one product each way."""
    frozen = not weight.requires_grad and (bias is None or not bias.requires_grad)
    if not frozen or not can_take(weight, inputs, bias, down, up):
        return NotImplemented
    shapes = inputs.shape[-1:], down.shape[1:], up.shape
    if shapes != (weight.shape[1:], weight.shape[1:], (len(weight), len(down))):
        return NotImplemented
    return _LowRankLinear.apply(inputs, weight, down, up, bias, scale)


class _LowRankLinear(torch.autograd.Function):
    """`inputs @ (weight + scale * up @ down).T + bias`, without forming that sum."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, down: Tensor, up: Tensor, bias: Any, scale: float
    ) -> Tensor:
        narrow = product(inputs.reshape(-1, down.shape[1]), down.t()).mul_(scale)
        ctx.save_for_backward(inputs, weight, down, up, narrow)
        ctx.totals, ctx.scale = (accumulator_of(down), accumulator_of(up)), scale
        return product(inputs, weight.t(), bias, more=(narrow, up.t()))

    @staticmethod
    @kernel_backward
    def backward(ctx: Any, saved: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight, down, up, narrow), scale = saved, ctx.scale
        if torch.is_grad_enabled():

            def definition(inputs: Tensor, weight: Tensor, down: Tensor, up: Tensor) -> Tensor:
                return inputs @ weight.t() + inputs @ down.t() @ up.t() * scale

            return *differentiate(definition, saved[:4], gradient), None, None
        rows = gradient.reshape(len(narrow), -1)
        for_narrow = product(rows, up).mul_(scale)
        results: list[Tensor | None] = [None] * 6
        if ctx.needs_input_grad[0]:
            results[0] = product(gradient, weight, more=(for_narrow, down))
        pairs = (for_narrow, inputs.reshape(len(narrow), -1)), (rows, narrow)
        for index, total, (first, second) in zip((2, 3), ctx.totals, pairs):
            if may_accumulate(total):
                add_product(total, first, second)
            elif ctx.needs_input_grad[index]:
                results[index] = product(first.t(), second)
        return tuple(results)


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    """The kernel of `functional.embedding`, for which autograd would allocate a table of zeros."""
    is_plain = max_norm is None and not scale_grad_by_freq and not sparse
    if not is_plain or accumulator_of(weight) is None or not can_take(weight):
        return NotImplemented
    return _Embedding.apply(input, weight, padding_idx)


class _Embedding(torch.autograd.Function):
    """A lookup whose backward pass touches only the rows that it read."""

    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding: int | None) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.total = accumulator_of(weight)
        ctx.padding = None if padding is None else padding % len(weight)
        return functional.embedding(ids, weight, padding)

    @staticmethod
    @kernel_backward
    def backward(ctx: Any, saved: Any, gradient: Tensor) -> tuple[None, Tensor | None, None]:
        ids, rows = (
            saved[0].reshape(-1).long(),
            gradient.reshape(-1, ctx.total.shape[1]),
        )
        if ctx.padding is not None:
            ids, rows = ids[ids != ctx.padding], rows[ids != ctx.padding]
        if not may_accumulate(ctx.total):
            return None, rows.new_zeros(ctx.total.shape).index_add(0, ids, rows), None
        ctx.total.index_add_(0, ids, rows.float())
        return None, None, None
