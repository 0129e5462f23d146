"""Attention over all rows in one call, which suits a GPU: no loop, and nothing for the host."""

from __future__ import annotations

from torch import Tensor
from torch.nn import functional

from graphs.attention import PackedAttention


class BatchedAttention(PackedAttention):
    def forward(self, qkv: Tensor, segment_ids: Tensor) -> Tensor:
        parts = qkv.unflatten(-1, (3, self.heads, self.head_size)).permute(2, 0, 3, 1, 4)
        query, key, value = parts.unbind()
        together = segment_ids.abs()[:, None, :, None] == segment_ids[:, None, None, :]
        dropout = self.dropout.p if self.training else 0.0
        context = functional.scaled_dot_product_attention(query, key, value, together, dropout)
        return context.transpose(1, 2).flatten(2)
