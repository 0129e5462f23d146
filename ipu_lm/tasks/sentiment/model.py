"""What the task and the predictor need of a classifier, whichever its architecture."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Mapping, Protocol, Sequence

import numpy as np
from torch import Tensor

from graphs import Graph
from ipu_lm.data.feed import Rows
from ipu_lm.data.packing import pack_rows
from ipu_lm.data.tokens import TextEncoder
from ipu_lm.task_kit import Infer
from ipu_lm.tasks.sentiment.words import without_markup


class TextModel(Protocol):
    graph: Graph  # on the meta device
    labels: tuple[str, ...]
    length: int  # of a row
    slots: int  # the most texts in a row

    def encode(self, texts: Sequence[str]) -> Texts:
        """Each text's ids, at most `length` of them."""

    def fill(self, texts: Texts, rows: Rows) -> dict[str, np.ndarray]:
        """The input streams, but for those of the labels."""

    def weights(self, seed: int, source: str | None) -> Mapping[str, Tensor]:
        """Those of the model `source`, or without one, those to start from."""

    def export(self, folder: Path, weights: Mapping[str, Tensor], write: bool) -> None:
        """As `Task.export`."""


def probabilities(model: TextModel, infer: Infer, texts: Texts) -> np.ndarray:
    """`[texts, classes]`."""
    logits = np.zeros((len(texts), len(model.labels)))
    for rows, outputs in infer(
        arrange(texts, model.length, model.slots),
        lambda rows: {**model.fill(texts, rows), **fill_labels(None, rows, model.slots)},
    ):
        for members, row_logits in zip(rows, outputs["logits"]):
            logits[list(members)] = row_logits[: len(members)]
    odds = np.exp(logits - logits.max(1, keepdims=True))
    return odds / odds.sum(1, keepdims=True)


Texts = Sequence[np.ndarray]


def shorten(ids: np.ndarray, length: int, keep: str) -> np.ndarray:
    """`keep` is `start`, or `ends` for a quarter from the start and the rest from the end."""
    if len(ids) <= length:
        return ids
    start = length if keep == "start" else length // 4
    return np.concatenate([ids[:start], ids[len(ids) - (length - start) :]])


def encode_pieces(texts: Sequence[str], tokenizer: Any, length: int, keep: str) -> Texts:
    """Each text's ids from a Transformers tokenizer, between its special tokens."""
    encoder = TextEncoder(tokenizer)
    layout, tokens = encoder.pair_layout(), encoder.encode([without_markup(t) for t in texts])
    room = length - len(layout.before) - len(layout.after)
    return [
        np.concatenate([layout.before, shorten(tokens.ids[start:end], room, keep), layout.after])
        for start, end in zip(tokens.bounds, tokens.bounds[1:])
    ]


def arrange(texts: Texts, length: int, slots: int) -> Rows:
    """Rows for all the texts, the longest first."""
    return pack_rows([len(text) for text in texts], length, slots)


def fill_words(texts: Texts, rows: Rows, length: int) -> dict[str, np.ndarray]:
    """For the LSTM, whose rows hold one text."""
    word_ids, lengths = np.zeros((len(rows), length), np.int32), np.zeros(len(rows), np.int32)
    for row, (index,) in enumerate(rows):
        lengths[row] = len(texts[index])
        word_ids[row, : lengths[row]] = texts[index]
    return {"word_ids": word_ids, "lengths": lengths}


def fill_pieces(texts: Texts, rows: Rows, length: int, slots: int) -> dict[str, np.ndarray]:
    """For the encoder, whose rows are packed."""
    names = ("input_ids", "token_type_ids", "position_ids", "segment_ids")
    streams = {name: np.zeros((len(rows), length), np.int32) for name in names}
    streams["first_positions"] = np.zeros((len(rows), slots), np.int32)
    for row, members in enumerate(rows):
        end = 0
        for slot, index in enumerate(members):
            start, end = end, end + len(texts[index])
            streams["input_ids"][row, start:end] = texts[index]
            streams["position_ids"][row, start:end] = np.arange(end - start)
            streams["segment_ids"][row, start:end] = slot + 1
            streams["first_positions"][row, slot] = start
    return streams


def fill_labels(labels: Sequence[int] | None, rows: Rows, slots: int) -> dict[str, np.ndarray]:
    """The weights of a step's labels add up to 1. Without labels, there is no loss."""
    numbers = np.zeros((len(rows), slots), np.int32)
    weights = np.zeros((len(rows), slots), np.float32)
    if labels is not None:
        weight = 1 / sum(map(len, rows))
        for row, members in enumerate(rows):
            numbers[row, : len(members)] = [labels[index] for index in members]
            weights[row, : len(members)] = weight
    return {"labels": numbers, "label_weights": weights}
