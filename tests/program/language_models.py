"""A small language model, with several ways to score its logits."""

import functools

import torch
from torch import nn
from torch.nn import functional

from graphs import Graph, Stream
from tests.support import LENGTH, VOCABULARY

WIDTH, PADDING = 6, 20


class Embeddings(nn.Module):
    def __init__(self):
        super().__init__()
        self.position = nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.word = nn.Embedding(VOCABULARY, WIDTH, padding_idx=PADDING)

    def forward(self, input_ids):
        return self.position.sin() + self.word(input_ids)


class Head(nn.Module):
    def __init__(self, score):
        super().__init__()
        self.norm, self.decoder = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.register_buffer("offsets", torch.randn(1, VOCABULARY))
        self.score = score

    def forward(self, hidden, input_ids, token_weights):
        labels = torch.where(token_weights > 0, input_ids.long(), -100)
        losses = self.score(self.decoder(self.norm(hidden)) + self.offsets, labels)
        return {"loss": (losses.reshape(len(hidden), -1) * token_weights[:, 1:]).sum(-1)}


cross_entropy = functools.partial(functional.cross_entropy, reduction="none")


def shifted(logits, labels):
    logits = logits.float()[:, :-1, :].contiguous()
    return cross_entropy(logits.view(-1, VOCABULARY), labels[:, 1:].reshape(-1))


def capped(logits, labels):
    return cross_entropy(((logits[:, 1:] / 3).tanh() * 3).transpose(1, 2), labels[:, 1:])


def with_accuracy(logits, labels):
    logits, labels = logits[:, :-1], labels[:, 1:].clamp(min=0)
    likelihoods = logits.log_softmax(-1).gather(-1, labels.unsqueeze(-1)).squeeze(-1)
    return -likelihoods * (1 + logits.argmax(-1))


def mixing_classes(logits, labels):
    return shifted(logits - 2 * logits.mean(-1, keepdim=True).square() * logits, labels)


def language_model(score=shifted, tied=True):
    torch.manual_seed(0)
    layers = {f"layer{i}": nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for i in range(2)}
    embeddings, head = Embeddings(), Head(score)
    nn.init.normal_(embeddings.word.weight)
    if tied:
        head.decoder.weight = embeddings.word.weight
    inputs = {
        "input_ids": Stream((LENGTH,), torch.int32),
        "token_weights": Stream((LENGTH,), torch.float32),
    }
    stages = {"embeddings": embeddings, **layers, "head": head}
    return Graph(stages, inputs, {"loss": Stream((), torch.float32)})
