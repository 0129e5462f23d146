"""What the task and the predictor need of a classifier, whichever its architecture."""

from __future__ import annotations

from pathlib import Path
from typing import Mapping, Protocol, Sequence

import numpy as np
from torch import Tensor

from graphs import Graph
from ipu_lm.data.feed import Rows
from ipu_lm.data.packing import pack_rows, slot_stream
from ipu_lm.tasks.sentiment.reviews import Text
from ipu_lm.training.task import Infer

Texts = Sequence[np.ndarray]


class TextModel(Protocol):
    """A classifier of texts: its graph, how it reads them, and its weights."""

    graph: Graph  # on the meta device
    labels: tuple[str, ...]
    pairs: bool | None  # whether it is for pairs of texts, if that is known
    length: int  # of a row
    slots: int  # the most texts in a row

    def encode(self, texts: Sequence[Text]) -> Texts:
        """Each text's tokens, at most `length` of them, in the form that `fill` takes."""

    def fill(self, texts: Texts, rows: Rows) -> dict[str, np.ndarray]:
        """The input streams, but for those of the labels."""

    def weights(self, seed: int, source: str | None) -> Mapping[str, Tensor]:
        """Return the weights of the model `source`, or without one, those to start from."""

    def export(self, folder: Path, weights: Mapping[str, Tensor]) -> None:
        """Write the folder that `Classifier` opens."""


def probabilities(model: TextModel, infer: Infer, texts: Texts) -> np.ndarray:
    """Return the probability of each class for each text, as `[texts, classes]`."""
    logits = np.zeros((len(texts), len(model.labels)))
    for rows, outputs in infer(
        pack_rows([len(text) for text in texts], model.length, model.slots),
        lambda rows: {**model.fill(texts, rows), **fill_labels(None, rows, model.slots)},
    ):
        for members, row_logits in zip(rows, outputs["logits"]):
            logits[list(members)] = row_logits[: len(members)]
    odds = np.exp(logits - logits.max(1, keepdims=True))
    return odds / odds.sum(1, keepdims=True)


def shorten(ids: np.ndarray, length: int, keep: str) -> np.ndarray:
    """Cut ids to `length`. `keep` is `start`, or `ends` for a quarter start and the rest end."""
    if len(ids) <= length:
        return ids
    start = length if keep == "start" else length // 4
    return np.concatenate([ids[:start], ids[len(ids) - (length - start) :]])


def shorten_pair(
    first: np.ndarray, second: np.ndarray, length: int, keep: str
) -> tuple[np.ndarray, np.ndarray]:
    """Cut two texts to `length` together, the longer one first."""
    half = (length + (len(first) > len(second))) // 2
    first = shorten(first, max(half, length - len(second)), keep)
    return first, shorten(second, length - len(first), keep)


def fill_labels(labels: Sequence[int] | None, rows: Rows, slots: int) -> dict[str, np.ndarray]:
    """Make a step's labels, with weights that add up to 1. Without labels, there is no loss."""
    numbers = [[labels[index] for index in row] if labels else [] for row in rows]
    count = sum(map(len, numbers))
    weights = [[1 / count for _ in row] for row in numbers]
    return {
        "labels": slot_stream(numbers, slots),
        "label_weights": slot_stream(weights, slots, np.float32),
    }
