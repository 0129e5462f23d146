"""Examples for a language model: their rows of streams, and their loss for each trained token."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Sequence

import numpy as np

from graphs import Graph
from graphs.capture.padding import IGNORED_LABEL
from ipu_lm.data.feed import Rows
from ipu_lm.data.packing import pack_rows, select_streams, token_streams
from ipu_lm.training.task import Infer, Scores, StepResult

_LARGEST_EXPONENT = 700.0


@dataclass(frozen=True)
class Example:
    """The tokens that a decoder reads, and the one that it should predict after each."""

    ids: np.ndarray
    labels: np.ndarray  # -100 where nothing is trained
    source: np.ndarray | None = None  # what an encoder reads

    def __len__(self) -> int:
        return len(self.ids) if self.source is None else max(len(self.ids), len(self.source))

    @classmethod
    def of(cls, tokens: Any, is_trained: Any = True) -> Example:
        """A decoder's example. Its first token is only read, and its last only predicted."""
        tokens = np.asarray(tokens, np.int32)
        return cls(tokens[:-1], np.where(is_trained, tokens, np.int32(IGNORED_LABEL))[1:])

    @property
    def trained_tokens(self) -> int:
        return int(np.count_nonzero(self.labels != IGNORED_LABEL))


def row_shape(graph: Graph) -> tuple[int, int]:
    """The most tokens and the most examples in a row."""
    (length,) = graph.inputs["input_ids"].shape
    return length, length if "position_ids" in graph.inputs else 1


def select(examples: Sequence[Example], rows: Rows) -> list[list[Example]]:
    """The examples of rows that are given by their numbers."""
    return [[examples[number] for number in row] for row in rows]


def step_streams(graph: Graph, rows: Sequence[Sequence[Example]]) -> dict[str, np.ndarray]:
    """The streams of one step, whose loss is then the mean over its trained tokens."""
    length, _ = row_shape(graph)
    streams = token_streams([[(each.ids, 0) for each in row] for row in rows], length)
    if "decoder_input_ids" in graph.inputs:
        sources: Any = [[(each.source, 0) for each in row] for row in rows]
        streams = {**token_streams(sources, length), "decoder_input_ids": streams["input_ids"]}
    streams["labels"] = labels = np.full((len(rows), length), IGNORED_LABEL, np.int32)
    for own, row in zip(labels, rows):
        own[: sum(len(each.labels) for each in row)] = np.concatenate([each.labels for each in row])
    weight = 1 / np.count_nonzero(labels != IGNORED_LABEL)
    streams["label_weights"] = np.full(len(rows), weight, np.float32)
    return select_streams(streams, graph.inputs)


def describe_update(update: StepResult) -> dict[str, float]:
    tokens = np.count_nonzero(update.batch.streams["attention_mask"])
    return {"tokens_per_second": int(tokens) / update.seconds}


@dataclass
class TokenLoss:
    """Validation examples, which are scored by their mean loss for each trained token."""

    graph: Graph
    examples: Sequence[Example]
    closing_words: str = ""
    outputs: tuple[str, ...] = ("loss",)

    def score(self, infer: Infer, step: int) -> Scores:
        def fill(rows: Rows) -> dict[str, np.ndarray]:
            streams = step_streams(self.graph, select(self.examples, rows))
            return {**streams, "label_weights": np.ones(len(rows), np.float32)}

        rows = pack_rows([len(each) for each in self.examples], *row_shape(self.graph))
        total = sum(outputs["loss"].sum(dtype=np.float64) for _, outputs in infer(rows, fill))
        loss = total / sum(each.trained_tokens for each in self.examples)
        metrics = {"loss": loss, "perplexity": math.exp(min(loss, _LARGEST_EXPONENT))}
        return Scores(metrics, closing_words=self.closing_words)
