"""The encoder of BERT and its kin, as an embedding stage and one stage a layer."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Callable

import torch
from torch import Tensor, nn

from graphs.attention import PackedAttention
from graphs.graph import Stream
from graphs.operations import add_norm

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "gelu": nn.GELU,
    "gelu_tanh": partial(nn.GELU, approximate="tanh"),
    "relu": nn.ReLU,
}


@dataclass(frozen=True)
class EncoderConfig:
    """The dimensions of the built-in encoder. DistilBERT is the case with no token types."""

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
    initializer_range: float = 0.02
    tied_output: bool = True  # a head that predicts tokens does so with the word embeddings
    embedding_size: int = 0  # ALBERT: embeddings of this width are projected to `hidden_size`
    layer_groups: int = 0  # ALBERT: the layers share this many sets of weights
    inner_layers: int = 1  # ALBERT: each layer is this many blocks
    position_offset: int = 0  # RoBERTa: the first of the `positions` that is used
    task_types: int = 0  # ERNIE: task embeddings

    def group_of(self, layer: int) -> int:
        """Which set of weights a layer has."""
        return layer * (self.layer_groups or self.layers) // self.layers


class Embeddings(nn.Module):
    """The first stage: the normalised sum of each token's word, position and type vectors."""

    per_token = True

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        width = config.embedding_size or config.hidden_size
        self.position_offset = config.position_offset
        self.word = nn.Embedding(config.vocab_size, width)
        self.position = nn.Embedding(config.positions, width)
        self.token_type = nn.Embedding(config.token_types, width) if config.token_types else None
        self.task = nn.Embedding(config.task_types, width) if config.task_types else None
        self.norm = nn.LayerNorm(width, eps=config.norm_epsilon)
        self.dropout = nn.Dropout(config.dropout)
        self.projection = nn.Linear(width, config.hidden_size) if config.embedding_size else None

    def forward(
        self,
        input_ids: Tensor,
        token_type_ids: Tensor,
        position_ids: Tensor,
        task_ids: Tensor | None = None,
    ) -> Tensor:
        """Embed the tokens.

        A lone token type serves both texts of a pair. Without `task_ids`, the task is 0.
        """
        if self.position_offset:
            position_ids = position_ids + self.position_offset
        hidden = self.word(input_ids) + self.position(position_ids)
        for table, ids in ((self.token_type, token_type_ids), (self.task, task_ids)):
            if table is not None:
                only_first = ids is None or table.num_embeddings == 1
                hidden = hidden + (table.weight[0] if only_first else table(ids))
        hidden = self.dropout(self.norm(hidden))
        return hidden if self.projection is None else self.projection(hidden)


class EncoderLayer(nn.Module):
    """One BERT layer: attention and a feed-forward network, each added back and then normalised."""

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
        hidden = add_norm(attended, hidden, self.attention_norm, self.dropout)
        transformed = self.output(self.activation(self.intermediate(hidden)))
        return add_norm(transformed, hidden, self.output_norm, self.dropout)


class LayerGroup(nn.Module):
    """Several encoder layers that form one stage, as in ALBERT's groups."""

    per_token = True

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.inner = nn.ModuleList(EncoderLayer(config) for _ in range(config.inner_layers))

    def forward(self, hidden: Tensor, segment_ids: Tensor) -> Tensor:
        for layer in self.inner:
            hidden = layer(hidden, segment_ids)
        return hidden


def encoder_stages(config: EncoderConfig) -> dict[str, nn.Module]:
    """Build the embeddings and the layers, by name. Layers that share weights are one module."""
    make_layer = LayerGroup if config.inner_layers > 1 else EncoderLayer
    groups = [make_layer(config) for _ in range(config.layer_groups or config.layers)]
    layers = {f"layer{index}": groups[config.group_of(index)] for index in range(config.layers)}
    return {"embeddings": Embeddings(config), **layers}


def encoder_inputs(sequence_length: int) -> dict[str, Stream]:
    names = ("input_ids", "token_type_ids", "position_ids", "segment_ids")
    return dict.fromkeys(names, Stream((sequence_length,), torch.int32))
