"""Attention, its softmax and its dropout as one kernel."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ipu_lm.backends.torch.kernels.attention import PerExampleAttention
from ipu_lm.backends.torch.kernels.native.library import call, draw_seed


class NativeAttention(PerExampleAttention):
    def attend(self, tokens: Tensor, spans: list[slice]) -> Tensor:
        if tokens.dtype != torch.float32:
            return super().attend(tokens, spans)
        starts = torch.tensor([0, *(span.stop for span in spans)])
        dropout = float(self.dropout.p if self.training else 0)
        return _Attention.apply(tokens.contiguous(), starts, dropout)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, starts: Tensor, dropout: float) -> Tensor:
        count, _, heads, size = tokens.shape
        context, weights = tokens.new_empty(count, heads, size), None
        if ctx.needs_input_grad[0]:
            weights = tokens.new_empty(heads * int(starts.diff().square().sum()))
        ctx.save_for_backward(tokens, weights)
        ctx.examples = starts, len(starts) - 1, heads, size, dropout
        seed, scratch = draw_seed(dropout), _scratch(starts, size)
        call("attention_forward", tokens, context, weights, *ctx.examples, seed, *scratch)
        return context

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        tokens, weights = ctx.saved_tensors
        result, scratch = torch.empty_like(tokens), _scratch(ctx.examples[0], tokens.shape[-1])
        tensors = tokens, gradient.contiguous(), weights, result
        call("attention_backward", *tensors, *ctx.examples, *scratch)
        return result, None, None


def _scratch(starts: Tensor, head_size: int) -> tuple[Tensor, int, int]:
    """The memory, each thread's share of it, and the threads."""
    each = call("attention_scratch", int(starts.diff().max()), head_size)
    threads = torch.get_num_threads()
    return torch.zeros(threads, each, dtype=torch.float32), each, threads
