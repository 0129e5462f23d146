"""What the task and the predictor need of a classifier, whichever its architecture."""

from __future__ import annotations

from pathlib import Path
from typing import Mapping, Protocol, Sequence

import numpy as np
from torch import Tensor

from graphs import Graph
from ipu_lm.task_kit import Infer
from ipu_lm.tasks.sentiment.rows import Rows, Texts, arrange, fill_labels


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
