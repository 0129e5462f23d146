"""Attention over packed rows in torch: one example at a time for a CPU, all at once for a GPU."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from graphs.attention import PackedAttention
from ipu_lm.backends.torch.kernels.layers import MaskSource, masked


class PerExampleAttention(PackedAttention):
    """Attention one example at a time: no mask, and no work across examples."""

    def forward(self, qkv: Tensor, segment_ids: Tensor) -> Tensor:
        spans = example_spans(segment_ids)
        expected = (*segment_ids.shape, 3 * self.heads * self.head_size)
        if spans is None or qkv.shape != expected:
            return super().forward(qkv, segment_ids)
        tokens = qkv.reshape(-1, 3, self.heads, self.head_size)
        return self.attend(tokens, spans).view(*qkv.shape[:2], -1)

    def attend(self, tokens: Tensor, spans: list[slice]) -> Tensor:
        """From `[tokens, 3, heads, head_size]` to `[tokens, heads, head_size]`."""
        if self.training:
            return _Attention.apply(tokens, spans, self.dropout.p)
        return torch.cat([_infer(tokens[span]) for span in spans])


def example_spans(segment_ids: Tensor) -> list[slice] | None:
    """Each example's place in the flattened rows, or None if one has gaps or hidden tokens."""
    ids = segment_ids.numpy()
    if ids.min() < 0:
        return None
    begins = np.ones(ids.shape, bool)
    begins[:, 1:] = ids[:, 1:] != ids[:, :-1]
    starts = np.flatnonzero(begins).tolist()
    if len({(start // ids.shape[1], ids.flat[start]) for start in starts}) < len(starts):
        return None
    return [slice(start, end) for start, end in zip(starts, [*starts[1:], ids.size])]


def _by_head(tokens: Tensor) -> tuple[Tensor, ...]:
    """Views of the query, key and value as `[heads, tokens, head_size]`."""
    return tokens.permute(1, 2, 0, 3).unbind()


def _infer(tokens: Tensor) -> Tensor:
    query, key, value = (part.unsqueeze(0) for part in _by_head(tokens))
    return functional.scaled_dot_product_attention(query, key, value)[0].transpose(0, 1)


class _Attention(torch.autograd.Function):
    """Attention, differentiated by hand so that all examples share one output and one gradient."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, spans: list[slice], dropout: float) -> Tensor:
        masks = MaskSource(dropout) if dropout else None
        ctx.spans, ctx.kept_scale = spans, masks.scale if masks else 1.0
        context = tokens.new_empty(len(tokens), *tokens.shape[2:])
        saved: list[Tensor | None] = []
        for span in spans:
            query, key, value = _by_head(tokens[span])
            weights = torch.bmm(query * query.shape[-1] ** -0.5, key.mT).softmax(-1)
            keep = masks.draw(weights.shape) if masks else None
            kept = weights if keep is None else masked(weights, keep)
            torch.mul(torch.bmm(kept, value).transpose(0, 1), ctx.kept_scale, out=context[span])
            saved += [weights, keep]
        ctx.save_for_backward(tokens, *saved)
        return context

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        tokens, *saved = ctx.saved_tensors
        result = tokens.new_empty(tokens.shape)
        score_scale = tokens.shape[-1] ** -0.5
        for span, weights, keep in zip(ctx.spans, saved[::2], saved[1::2]):
            query, key, value = _by_head(tokens[span])
            for_query, for_key, for_value = _by_head(result[span])
            for_context = gradient[span].transpose(0, 1) * ctx.kept_scale
            kept = weights if keep is None else masked(weights, keep)
            for_value.copy_(torch.bmm(kept.mT, for_context))
            # The softmax's gradient is w * g - w * sum(w * g), where g includes the mask.
            for_scores = torch.bmm(for_context, value.mT).mul_(kept)
            for_scores.addcmul_(weights, for_scores.sum(-1, keepdim=True), value=-1)
            torch.mul(torch.bmm(for_scores, key), score_scale, out=for_query)
            torch.mul(torch.bmm(for_scores.mT, query), score_scale, out=for_key)
        return result, None, None


class BatchedAttention(PackedAttention):
    """Attention over all rows in one call: no loop, and nothing for the host to do."""

    def forward(self, qkv: Tensor, segment_ids: Tensor) -> Tensor:
        parts = qkv.unflatten(-1, (3, self.heads, self.head_size)).permute(2, 0, 3, 1, 4)
        query, key, value = parts.unbind()
        together = segment_ids.abs()[:, None, :, None] == segment_ids[:, None, None, :]
        dropout = self.dropout.p if self.training else 0.0
        context = functional.scaled_dot_product_attention(query, key, value, together, dropout)
        return context.transpose(1, 2).flatten(2)
