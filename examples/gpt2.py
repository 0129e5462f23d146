"""A causal decoder in GPT-2's shape, written with ipu-lm's public API alone.

    python examples/gpt2.py                             # an IPU, else a GPU, else the CPU
    python examples/gpt2.py --backend popxl --emulate   # phased
    python examples/gpt2.py --backend poptorch --emulate   # pipelined

As a script, it trains a small one to continue its own source, byte by byte.
"""

from __future__ import annotations

import argparse
import re
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

import ipu_lm
from graphs import Graph, Stream


@dataclass(frozen=True)
class Config:
    """The defaults are the smallest GPT-2's."""

    vocabulary: int = 50257
    positions: int = 1024
    width: int = 768
    layers: int = 12
    heads: int = 12
    dropout: float = 0.1


class Embeddings(nn.Module):
    def __init__(self, config: Config, length: int) -> None:
        super().__init__()
        self.length = length
        self.token = nn.Embedding(config.vocabulary, config.width)
        self.position = nn.Embedding(config.positions, config.width)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, input_ids: Tensor) -> Tensor:
        return self.dropout(self.token(input_ids) + self.position.weight[: self.length])


class Block(nn.Module):
    future: Tensor

    def __init__(self, config: Config, length: int) -> None:
        super().__init__()
        width = config.width
        self.length, self.heads, self.head_size = length, config.heads, width // config.heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.expand, self.contract = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.dropout = nn.Dropout(config.dropout)
        future = torch.ones(length, length, dtype=torch.bool).triu(1)
        self.register_buffer("future", future, persistent=False)

    def forward(self, hidden: Tensor) -> Tensor:
        hidden = hidden + self.dropout(self.mix(self.attend(self.attention_norm(hidden))))
        inner = functional.gelu(self.expand(self.mlp_norm(hidden)), approximate="tanh")
        return hidden + self.dropout(self.contract(inner))

    def attend(self, hidden: Tensor) -> Tensor:
        # -1 stands for the rows, whose number is the back end's to choose.
        parts = self.qkv(hidden).reshape(-1, self.length, 3, self.heads, self.head_size)
        query, key, value = parts.permute(2, 0, 3, 1, 4).unbind(0)
        scores = (query * self.head_size**-0.5) @ key.transpose(-1, -2)
        weights = self.dropout(scores.masked_fill(self.future, -1e4).softmax(-1))
        return (weights @ value).transpose(1, 2).flatten(2)


class Head(nn.Module):
    def __init__(self, config: Config, embedding: nn.Embedding) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(config.width)
        self.decoder = nn.Linear(config.width, config.vocabulary, bias=False)
        self.decoder.weight = embedding.weight

    def forward(self, hidden: Tensor, labels: Tensor) -> dict[str, Tensor]:
        logits = self.decoder(self.norm(hidden)).float()
        loss = functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
        return {"loss": loss.reshape_as(labels), "logits": logits}


def gpt2_graph(config: Config, length: int) -> Graph:
    """`labels` holds the token that follows each of `input_ids`."""
    embeddings = Embeddings(config, length)
    blocks = {f"block{index}": Block(config, length) for index in range(config.layers)}
    tokens = Stream((length,), torch.int64)
    graph = Graph(
        stages={"embeddings": embeddings, **blocks, "head": Head(config, embeddings.token)},
        inputs={"input_ids": tokens, "labels": tokens},
        outputs={
            "loss": Stream((length,), torch.float32),
            "logits": Stream((length, config.vocabulary), torch.float32),
        },
    )
    for parameter in graph.parameters():
        if parameter.ndim > 1:
            nn.init.normal_(parameter, std=0.02)
    return graph


_THEIR_NAMES = {
    "embeddings.token": "wte",
    "embeddings.position": "wpe",
    "attention_norm": "ln_1",
    "qkv": "attn.c_attn",
    "mix": "attn.c_proj",
    "mlp_norm": "ln_2",
    "expand": "mlp.c_fc",
    "contract": "mlp.c_proj",
    "head.norm": "ln_f",
    "block": "h.",
}


def from_transformers(model: nn.Module, length: int) -> Graph:
    """A graph with the weights of Transformers' `GPT2LMHeadModel`."""
    theirs, weights = model.config, model.transformer.state_dict()
    sizes = theirs.vocab_size, theirs.n_positions, theirs.n_embd, theirs.n_layer, theirs.n_head
    graph = gpt2_graph(Config(*sizes, dropout=theirs.resid_pdrop), length)
    with torch.no_grad():
        for name, parameter in graph.named_parameters():
            tensor = weights[re.sub("|".join(_THEIR_NAMES), lambda m: _THEIR_NAMES[m[0]], name)]
            # Their blocks store each matrix transposed.
            parameter.copy_(tensor.t() if name.startswith("block") else tensor)
    return graph


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Train a small GPT-2 on this file.")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--emulate", action="store_true")
    parser.add_argument("--steps", type=int, default=100)
    settings = vars(parser.parse_args(arguments))

    torch.manual_seed(0)
    length = 32
    graph = gpt2_graph(Config(256, length, width=64, layers=2, heads=4), length)
    windows = torch.tensor(list(Path(__file__).read_bytes())).unfold(0, length + 1, 1)
    data = {"input_ids": windows[:, :-1], "labels": windows[:, 1:]}
    losses = ipu_lm.train(graph, data, learning_rate=3e-3, global_batch_size=16, **settings).losses
    print(f"Loss: {losses[0]:.2f} at first, {losses[-1]:.2f} after {len(losses)} steps")


if __name__ == "__main__":
    main()
