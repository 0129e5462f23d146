"""An encoder layer in which one kernel does all that lies between two matrix products.

Each kernel overwrites the product that it is given, which nothing else reads, with what its
backward pass needs. That pass overwrites it again, so it can run only once.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from graphs.encoder import EncoderLayer
from ipu_lm.backends.torch.kernels.accumulating import linear
from ipu_lm.backends.torch.kernels.attention import example_spans
from ipu_lm.backends.torch.kernels.native.attention import NativeAttention
from ipu_lm.backends.torch.kernels.native.library import call, draw_seed

_CHUNK = 32  # rows that share a partial sum of a parameter's gradient


class NativeEncoderLayer(EncoderLayer):
    """It reads most of its children's parameters and never calls them, so their hooks are idle."""

    attention: NativeAttention

    def forward(self, hidden: Tensor, segment_ids: Tensor) -> Tensor:
        if hidden.dtype != torch.float32:
            return super().forward(hidden, segment_ids)
        context = self._attend(hidden, segment_ids)
        hidden = self._add_and_norm(hidden, context, self.attention_output, self.attention_norm)
        return self._add_and_norm(hidden, self._expand(hidden), self.output, self.output_norm)

    def _attend(self, hidden: Tensor, segment_ids: Tensor) -> Tensor:
        spans, attention = example_spans(segment_ids), self.attention
        if spans is None or segment_ids.shape != hidden.shape[:2]:
            return attention(self.qkv(hidden), segment_ids)
        product = linear(hidden, self.qkv.weight).view(-1, 3, attention.heads, attention.head_size)
        return attention.attend(product, spans, self.qkv.bias).view(hidden.shape)

    def _expand(self, hidden: Tensor) -> Tensor:
        if not isinstance(self.activation, nn.GELU):
            return self.activation(self.intermediate(hidden))
        product = linear(hidden, self.intermediate.weight)
        tanh_form = self.activation.approximate == "tanh"
        return _Gelu.apply(product, self.intermediate.bias, tanh_form, torch.is_grad_enabled())

    def _add_and_norm(
        self, residual: Tensor, inputs: Tensor, dense: nn.Linear, norm: nn.LayerNorm
    ) -> Tensor:
        product, dropout = linear(inputs, dense.weight), self.dropout.p if self.training else 0
        tensors = product, dense.bias, residual.contiguous(), norm.weight, norm.bias
        return _AddNorm.apply(*tensors, norm.eps, dropout)


class _Gelu(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, product: Tensor, bias: Tensor, tanh_form: bool, keep_slopes: bool
    ) -> Tensor:
        result = torch.empty_like(product) if keep_slopes else product
        call("gelu_forward", product, bias, result, *_shape(product), tanh_form, keep_slopes)
        ctx.save_for_backward(product)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        (slopes,) = ctx.saved_tensors
        for_bias = _partial_sums(slopes, 1)
        call("gelu_backward", gradient.contiguous(), slopes, for_bias, *_shape(slopes), _CHUNK)
        return slopes, for_bias.sum((0, 1)), None, None


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        product: Tensor,
        bias: Tensor,
        residual: Tensor,
        gain: Tensor,
        shift: Tensor,
        epsilon: float,
        dropout: float,
    ) -> Tensor:
        result, deviations = torch.empty_like(product), product.new_empty(product.shape[:-1])
        ctx.save_for_backward(product, deviations, gain)
        ctx.mask = dropout, draw_seed(dropout)
        tensors = product, bias, residual, gain, shift, result, deviations
        call("add_norm_forward", *tensors, *_shape(product), epsilon, *ctx.mask)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        normalised, deviations, gain = ctx.saved_tensors
        for_residual, for_parameters = torch.empty_like(normalised), _partial_sums(normalised, 3)
        tensors = gradient.contiguous(), normalised, deviations, gain, for_residual, for_parameters
        call("add_norm_backward", *tensors, *_shape(normalised), _CHUNK, *ctx.mask)
        for_bias, for_gain, for_shift = for_parameters.sum(0)
        return normalised, for_bias, for_residual, for_gain, for_shift, None, None


def _shape(tensor: Tensor) -> tuple[int, int]:
    """Its rows and width."""
    return tensor.shape[:-1].numel(), tensor.shape[-1]


def _partial_sums(tensor: Tensor, parameters: int) -> Tensor:
    rows, width = _shape(tensor)
    return tensor.new_zeros(-(-rows // _CHUNK), parameters, width)
