"""Attention, its softmax and its dropout as one kernel."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ipu_lm.backends.torch.kernels.attention import PerExampleAttention
from ipu_lm.backends.torch.kernels.native.library import call, draw_seed


class NativeAttention(PerExampleAttention):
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
