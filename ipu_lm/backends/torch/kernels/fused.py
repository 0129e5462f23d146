"""The modules that call the C kernels, for float32 on a CPU."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from graphs.encoder import EncoderLayer
from ipu_lm.backends.torch.kernels.attention import PerExampleAttention, example_spans
from ipu_lm.backends.torch.kernels.layers import is_plain, linear
from ipu_lm.backends.torch.kernels.library import call, draw_seed


class NativeAttention(PerExampleAttention):
    """Attention, its softmax and its dropout as one kernel."""

    def attend(self, tokens: Tensor, spans: list[slice], bias: Tensor | None = None) -> Tensor:
        """The kernel adds any `bias` to the tokens as it reads them, which saves a pass."""
        if tokens.dtype != torch.float32:
            return super().attend(tokens, spans)
        if bias is None:
            bias = tokens.new_zeros(tokens.shape[1:].numel())
        starts = torch.tensor([0, *(span.stop for span in spans)])
        dropout = self.dropout.p if self.training else 0.0
        return _FusedAttention.apply(
            tokens.contiguous(), bias, starts, dropout, torch.is_grad_enabled()
        )


class _FusedAttention(torch.autograd.Function):
    """Calls the kernels of attention.c."""

    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, bias: Tensor, starts: Tensor, dropout: float, keep_weights: bool
    ) -> Tensor:
        tokens, _, heads, size = qkv.shape
        lengths = starts.diff()
        context, saved = qkv.new_empty(tokens, heads, size), None
        if keep_weights:
            saved = qkv.new_empty(heads * int(lengths.square().sum()))
        ctx.save_for_backward(qkv, bias, saved, starts)
        ctx.dropout = dropout
        tensors, sizes = (qkv, bias, context, saved, starts), (len(lengths), heads, size)
        seed, scratch = draw_seed(dropout), _scratch(lengths, size)
        call("attention_forward", *tensors, *sizes, dropout, seed, scratch)
        return context

    @staticmethod
    def backward(ctx: Any, for_context: Tensor) -> tuple[Tensor, Tensor, None, None, None]:
        qkv, bias, saved, starts = ctx.saved_tensors
        _, _, heads, size = qkv.shape
        lengths, for_qkv = starts.diff(), torch.empty_like(qkv)
        tensors = qkv, bias, for_context.contiguous(), saved, for_qkv, starts
        sizes = len(lengths), heads, size
        call("attention_backward", *tensors, *sizes, ctx.dropout, _scratch(lengths, size))
        return for_qkv, for_qkv.sum(0).view(-1), None, None, None


def _scratch(lengths: Tensor, head_size: int) -> Tensor:
    each = call("attention_scratch", int(lengths.max()), head_size)
    return torch.zeros(torch.get_num_threads() * each, dtype=torch.float32)


_CHUNK = 32  # rows that share a partial sum of a parameter's gradient


class NativeEncoderLayer(EncoderLayer):
    """An encoder layer in which one kernel does all that lies between two matrix products.

    Each kernel overwrites the product that it is given, which nothing else reads, with what its
    backward pass needs. That pass overwrites it again, so it can run only once.
    """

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
        if type(self.activation) is not nn.GELU or not is_plain(self.activation):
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
    """Adds a bias and applies GELU, in one pass."""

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
    """Adds a bias, applies dropout, adds the residual and normalises, in one pass."""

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
