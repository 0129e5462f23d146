"""Pre-training: the encoder with a head for each objective, on one example a row."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Mapping

import torch
from torch import Tensor, nn

from graphs.encoder import ACTIVATIONS, EncoderConfig, encoder_inputs, encoder_stages
from graphs.graph import Graph, Stream


@dataclass(frozen=True)
class Heads:
    """What is predicted besides the masked tokens, of which a row has up to `slots`."""

    slots: int
    classifiers: Mapping[str, int] = field(default_factory=dict)  # of whole examples: their classes
    sentiment: bool = False  # SKEP's word polarity and aspect-sentiment pairs
    activation: str | None = None  # in the token predictor, if not the encoder's


def _classified(logits: Tensor, labels: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's weighted cross-entropy and right answers, from `[rows, labels, classes]`."""
    logits, labels = logits.float(), labels.long()
    likelihoods = logits.log_softmax(-1).gather(-1, labels.unsqueeze(-1)).squeeze(-1)
    correct = (logits.argmax(-1) == labels).float()
    return -(likelihoods * weights).sum(-1), (correct * weights).sum(-1)


class TokenPredictor(nn.Module):
    """The masked-LM head and its loss. Back ends may substitute a kernel."""

    def __init__(self, config: EncoderConfig, activation: str) -> None:
        super().__init__()
        width = config.embedding_size or config.hidden_size
        self.transform = nn.Linear(config.hidden_size, width)
        self.activation = ACTIVATIONS[activation]()
        self.norm = nn.LayerNorm(width, eps=config.norm_epsilon)
        self.decoder = nn.Linear(width, config.vocab_size)

    def logits(self, masked: Tensor) -> Tensor:
        return self.decoder(self.norm(self.activation(self.transform(masked))))

    def forward(self, masked: Tensor, ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        return _classified(self.logits(masked), ids, weights)


class PairPredictor(nn.Module):
    """SKEP's -log sigmoid of a linear layer over the vocabulary, at the pairs' tokens alone."""

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.word = nn.Embedding(config.vocab_size, config.hidden_size)
        self.bias = nn.Parameter(torch.zeros(config.vocab_size))

    def forward(self, first: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        products = (self.word(ids) @ first.transpose(1, 2)).float()
        logits = products + nn.functional.embedding(ids, self.bias.unsqueeze(-1)).float()
        # A softmax against zero is the sigmoid, and every back end has a stable log-softmax.
        likelihoods = torch.cat([logits, logits * 0.0], -1).log_softmax(-1)[:, :, 0]
        return -(likelihoods * weights).sum(-1)


class PretrainingHead(nn.Module):
    """The last stage, which gives `loss` and, for each objective, `NAME_loss` and `NAME_correct`.

    All are sums over a row's labels, each of which counts by its weight.
    """

    def __init__(self, config: EncoderConfig, heads: Heads) -> None:
        super().__init__()
        self.width, self.classifiers = config.hidden_size, tuple(heads.classifiers)
        self.masked_lm = TokenPredictor(config, heads.activation or config.activation)
        if heads.classifiers:
            self.pooler = nn.Linear(self.width, self.width)
        for name, classes in heads.classifiers.items():
            self.add_module(name, nn.Linear(self.width, classes))
        if heads.sentiment:
            self.polarity = nn.Linear(self.width, 2)
            self.aspect_pair = PairPredictor(config)

    def forward(
        self,
        hidden: Tensor,
        masked_positions: Tensor,
        masked_ids: Tensor,
        masked_weights: Tensor,
        sentence_labels: Tensor | None = None,
        sentence_weights: Tensor | None = None,
        polarities: Tensor | None = None,
        polarity_weights: Tensor | None = None,
        pair_ids: Tensor | None = None,
        pair_weights: Tensor | None = None,
    ) -> dict[str, Tensor]:
        masked = hidden.gather(1, masked_positions.long().unsqueeze(-1).expand(-1, -1, self.width))
        first = hidden[:, :1]
        scores = {"masked_lm": self.masked_lm(masked, masked_ids, masked_weights)}
        if sentence_labels is not None and sentence_weights is not None:
            pooled = self.pooler(first).tanh()
            for index, name in enumerate(self.classifiers):
                own = slice(index, index + 1)
                logits = self.get_submodule(name)(pooled)
                scores[name] = _classified(
                    logits, sentence_labels[:, own], sentence_weights[:, own]
                )
        if polarities is not None and polarity_weights is not None:
            scores["polarity"] = _classified(self.polarity(masked), polarities, polarity_weights)
        losses = {f"{name}_loss": loss for name, (loss, _) in scores.items()}
        if pair_ids is not None:
            losses["aspect_pair_loss"] = self.aspect_pair(first, pair_ids, pair_weights)
        correct = {f"{name}_correct": count for name, (_, count) in scores.items()}
        total, *others = losses.values()
        return {"loss": sum(others, total), **losses, **correct}


def pretraining_graph(config: EncoderConfig, sequence_length: int, heads: Heads) -> Graph:
    stages, head = encoder_stages(config), PretrainingHead(config, heads)
    if config.tied_output:
        head.masked_lm.decoder.weight = stages["embeddings"].get_parameter("word.weight")

    inputs = encoder_inputs(sequence_length)
    if config.task_types:
        inputs["task_ids"] = inputs["input_ids"]
    labels, weights = Stream((heads.slots,), torch.int32), Stream((heads.slots,), torch.float32)
    inputs.update(masked_positions=labels, masked_ids=labels, masked_weights=weights)
    classified = ["masked_lm", *heads.classifiers]
    if heads.classifiers:
        inputs["sentence_labels"] = Stream((len(heads.classifiers),), torch.int32)
        inputs["sentence_weights"] = Stream((len(heads.classifiers),), torch.float32)
    if heads.sentiment:
        inputs.update(polarities=labels, polarity_weights=weights)
        inputs.update(pair_ids=labels, pair_weights=weights)
        classified.append("polarity")

    names = ["loss", *(f"{name}_{kind}" for name in classified for kind in ("loss", "correct"))]
    if heads.sentiment:
        names.append("aspect_pair_loss")
    outputs = dict.fromkeys(names, Stream((), torch.float32))
    return Graph({**stages, "head": head}, inputs, outputs, segments="segment_ids")
