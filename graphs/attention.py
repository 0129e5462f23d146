"""Self-attention over rows that hold several examples."""

from __future__ import annotations

from torch import Tensor, fx, nn

from graphs.operations import packed_attention

fx.wrap("packed_attention")  # It branches on shapes, which a symbolic trace cannot.


class PackedAttention(nn.Module):
    """`packed_attention` for queries, keys and values that one linear layer has made."""

    def __init__(self, heads: int, head_size: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.head_size = head_size
        self.dropout = nn.Dropout(dropout)

    def forward(self, qkv: Tensor, segment_ids: Tensor) -> Tensor:
        """Attend within each example of a row.

        `qkv` is `[rows, length, 3 * hidden]`: all queries, then all keys, then all values.
        """
        length, width = qkv.shape[1], self.heads * self.head_size
        parts = qkv.split(width, -1)
        query, key, value = (
            parts[index].reshape(-1, length, self.heads, self.head_size).transpose(1, 2)
            for index in range(3)
        )
        context = packed_attention(query, key, value, segment_ids, dropout=self.dropout)
        return context.transpose(1, 2).reshape(-1, length, width)
