"""A stacked LSTM over word vectors, for rows that hold one text each and then padding."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class LstmConfig:
    """The LSTM's dimensions. Word ids count through the frozen vectors, then the learned ones."""

    frozen_words: int  # with id 0, which is any unknown word
    learned_words: int
    embed_size: int
    hidden_size: int
    layers: int
    sequence_length: int
    bidirectional: bool = True
    pooling: str = "max"
    dropout: float = 0.0

    @property
    def output_size(self) -> int:
        return self.hidden_size * (2 if self.bidirectional else 1)


class WordVectors(nn.Module):
    """Looks up each word in a frozen table of vectors, or past its end in a learned one."""

    def __init__(self, config: LstmConfig) -> None:
        super().__init__()
        self.frozen = nn.Embedding(config.frozen_words, config.embed_size).requires_grad_(False)
        learned = config.learned_words
        self.learned = nn.Embedding(learned, config.embed_size) if learned else None
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, word_ids: Tensor) -> Tensor:
        if self.learned is None:
            return self.dropout(self.frozen(word_ids))
        first_learned = self.frozen.num_embeddings
        is_frozen = word_ids < first_learned
        frozen = self.frozen(word_ids.masked_fill(word_ids >= first_learned, 0))
        learned = self.learned((word_ids - first_learned).masked_fill(is_frozen, 0))
        return self.dropout(torch.where(is_frozen.unsqueeze(-1), frozen, learned))


class OverTime(nn.Module):
    """A layer that must know where each text ends.

    It takes `[rows, length, width]`, up to the length that it was made for, and each row's length.

    Nothing past a row's length affects the result, so a back end may cut the padding off.
    """

    positions: Tensor

    def __init__(self, sequence_length: int) -> None:
        super().__init__()
        # On the CPU by name, so that it keeps its values in a graph built on the meta device.
        positions = torch.arange(sequence_length, dtype=torch.int32, device="cpu")
        self.register_buffer("positions", positions.reshape(1, -1, 1), persistent=False)

    def words_after(self, hidden: Tensor, lengths: Tensor) -> Tensor:
        """`[rows, length, 1]`: how many words follow each. It is negative at padding."""
        return lengths.reshape(-1, 1, 1) - 1 - self.positions[:, : hidden.shape[1]]


class LstmLayer(OverTime):
    """A layer of `nn.LSTM` on packed sequences, made of the one-way LSTMs that PopTorch has."""

    def __init__(self, input_size: int, config: LstmConfig) -> None:
        super().__init__(config.sequence_length)
        sizes = input_size, config.hidden_size
        self.onward = nn.LSTM(*sizes, batch_first=True)
        self.reverse = nn.LSTM(*sizes, batch_first=True) if config.bidirectional else None

    def forward(self, hidden: Tensor, lengths: Tensor) -> Tensor:
        outputs = self.onward(hidden)[0]
        words_after = self.words_after(hidden, lengths)
        is_padding = words_after < 0
        if self.reverse is not None:
            # Each text is mirrored within its own length, so its padding still comes last.
            mirror = words_after.masked_fill(is_padding, 0).long()
            backward = _take(self.reverse(_take(hidden, mirror))[0], mirror)
            outputs = torch.cat([outputs, backward], -1)
        return outputs.masked_fill(is_padding, 0.0)


class MaxPooling(OverTime):
    """Each feature's largest value in the text."""

    copies = 1

    def forward(self, hidden: Tensor, lengths: Tensor) -> Tensor:
        # No output of an LSTM is below -1.
        is_padding = self.words_after(hidden, lengths) < 0
        return hidden.masked_fill(is_padding, -2.0).amax(1, keepdim=True)


class EndsPooling(nn.Module):
    """The features of the first word and of the last, side by side."""

    copies = 2

    def forward(self, hidden: Tensor, lengths: Tensor) -> Tensor:
        last = (lengths - 1).masked_fill(lengths == 0, 0).reshape(-1, 1, 1).long()
        return torch.cat([hidden[:, :1], _take(hidden, last)], -1)


def lstm_stages(config: LstmConfig) -> dict[str, nn.Module]:
    stages: dict[str, nn.Module] = {"embeddings": WordVectors(config)}
    for index in range(config.layers):
        input_size = config.output_size if index else config.embed_size
        stages[f"layer{index}"] = LstmLayer(input_size, config)
    return stages


def _take(hidden: Tensor, positions: Tensor) -> Tensor:
    return hidden.gather(1, positions.expand(-1, -1, hidden.shape[2]))
