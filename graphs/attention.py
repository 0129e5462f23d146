"""Self-attention over rows that hold several examples."""

from __future__ import annotations

from torch import Tensor, nn

# Low enough that its exponential is exactly zero, and finite in float16.
_HIDDEN_SCORE = -1e4


class PackedAttention(nn.Module):
    """Self-attention among the tokens that share a segment id. Back ends may substitute a kernel.

    Padding attends to padding, so even a filler row has a finite softmax. A token with a negated id
    is hidden: it attends to its segment, which needs a token that isn't, and none attends to it.
    """

    def __init__(self, heads: int, head_size: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.head_size = head_size
        self.dropout = nn.Dropout(dropout)

    def forward(self, qkv: Tensor, segment_ids: Tensor) -> Tensor:
        """`qkv` is `[rows, length, 3 * hidden]`: all queries, then all keys, then all values."""
        length = qkv.shape[1]
        parts = qkv.reshape(-1, length, 3, self.heads, self.head_size).permute(2, 0, 3, 1, 4)
        query, key, value = parts[0], parts[1], parts[2]
        scores = (query * self.head_size**-0.5) @ key.transpose(-1, -2)
        apart = segment_ids.abs().reshape(-1, 1, length, 1) != segment_ids.reshape(-1, 1, 1, length)
        # Added, since choosing among every head's scores is slow on an IPU.
        mask = scores.new_zeros(()).masked_fill(apart, _HIDDEN_SCORE)
        weights = self.dropout((scores + mask).softmax(-1))
        return (weights @ value).transpose(1, 2).reshape(-1, length, self.heads * self.head_size)
