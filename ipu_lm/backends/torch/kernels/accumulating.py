"""Layers that add their weight's gradient straight into `.grad`.

Autograd would allocate a weight-sized tensor for each micro-batch and then add it. For an embedding
table that is nearly all zeros.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


def _has_accumulator(weight: Tensor) -> bool:
    return torch.is_grad_enabled() and weight.is_leaf and weight.grad is not None


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        outputs = inputs.new_empty(*inputs.shape[:-1], len(weight))
        rows, out = inputs.reshape(-1, weight.shape[1]), outputs.view(-1, len(weight))
        if bias is None:
            torch.mm(rows, weight.t(), out=out)
        else:
            torch.addmm(bias, rows, weight.t(), out=out)
        return outputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        for_inputs, _, for_bias = ctx.needs_input_grad
        rows = gradient.reshape(-1, len(weight))
        weight.grad.addmm_(rows.t(), inputs.reshape(-1, weight.shape[1]))
        return (
            (rows @ weight).view(inputs.shape) if for_inputs else None,
            None,
            rows.sum(0) if for_bias else None,
        )


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(ids, weight)
        return functional.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None]:
        ids, weight = ctx.saved_tensors
        weight.grad.index_add_(0, ids.reshape(-1).long(), gradient.reshape(-1, weight.shape[1]))
        return None, None


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return (_Linear.apply if _has_accumulator(weight) else functional.linear)(inputs, weight, bias)


class AccumulatingLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class AccumulatingEmbedding(nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        plain = self.padding_idx is None and self.max_norm is None and not self.scale_grad_by_freq
        if plain and _has_accumulator(self.weight):
            return _Embedding.apply(input, self.weight)
        return super().forward(input)
