"""The BERT encoder, as an embedding stage and one stage a layer."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Callable

import torch
from torch import Tensor, nn

from graphs.attention import PackedAttention
from graphs.graph import Stream

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "gelu": nn.GELU,
    "gelu_tanh": partial(nn.GELU, approximate="tanh"),
    "relu": nn.ReLU,
}


@dataclass(frozen=True)
class EncoderConfig:
    """The encoder's dimensions. DistilBERT is the case with no token types."""

    vocab_size: int
    hidden_size: int
    layers: int
    heads: int
    feed_forward_size: int
    positions: int = 512
    token_types: int = 2
    activation: str = "gelu"
    norm_epsilon: float = 1e-12
    dropout: float = 0.1
    attention_dropout: float = 0.1


class Embeddings(nn.Module):
    per_token = True

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        width = config.hidden_size
        self.word = nn.Embedding(config.vocab_size, width)
        self.position = nn.Embedding(config.positions, width)
        self.token_type = nn.Embedding(config.token_types, width) if config.token_types else None
        self.norm = nn.LayerNorm(width, eps=config.norm_epsilon)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, input_ids: Tensor, token_type_ids: Tensor, position_ids: Tensor) -> Tensor:
        hidden = self.word(input_ids) + self.position(position_ids)
        if self.token_type is not None:
            hidden = hidden + self.token_type(token_type_ids)
        return self.dropout(self.norm(hidden))


class EncoderLayer(nn.Module):
    per_token = True

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        width = config.hidden_size
        self.qkv = nn.Linear(width, 3 * width)
        self.attention = PackedAttention(
            config.heads, width // config.heads, config.attention_dropout
        )
        self.attention_output = nn.Linear(width, width)
        self.attention_norm = nn.LayerNorm(width, eps=config.norm_epsilon)
        self.intermediate = nn.Linear(width, config.feed_forward_size)
        self.activation = ACTIVATIONS[config.activation]()
        self.output = nn.Linear(config.feed_forward_size, width)
        self.output_norm = nn.LayerNorm(width, eps=config.norm_epsilon)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, hidden: Tensor, segment_ids: Tensor) -> Tensor:
        attended = self.attention_output(self.attention(self.qkv(hidden), segment_ids))
        hidden = self.attention_norm(hidden + self.dropout(attended))
        transformed = self.output(self.activation(self.intermediate(hidden)))
        return self.output_norm(hidden + self.dropout(transformed))


def encoder_stages(config: EncoderConfig) -> dict[str, nn.Module]:
    layers = {f"layer{index}": EncoderLayer(config) for index in range(config.layers)}
    return {"embeddings": Embeddings(config), **layers}


def encoder_inputs(sequence_length: int) -> dict[str, Stream]:
    names = ("input_ids", "token_type_ids", "position_ids", "segment_ids")
    return dict.fromkeys(names, Stream((sequence_length,), torch.int32))
