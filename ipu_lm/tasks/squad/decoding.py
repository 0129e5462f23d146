"""Turns start and end logits into one answer for each question."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Sequence

import numpy as np

from ipu_lm.data.packing import first_positions
from ipu_lm.tasks.squad.questions import Question
from ipu_lm.tasks.squad.settings import MAX_ANSWER_LENGTH
from ipu_lm.tasks.squad.windows import Windows

CANDIDATES = 20


@dataclass(frozen=True)
class AnswerSpan:
    """An answer found in a passage. `text` is `passage[start:end]`, or empty for "no answer".

    `score` is the probability of its first token times that of its last, within their window.
    """

    text: str
    score: float
    start: int
    end: int


_NO_QUESTION = AnswerSpan("", 0.0, 0, 0)


class AnswerDecoder:
    """A collector of each window's best span, so that logits can be dropped after `add`."""

    def __init__(
        self,
        questions: Sequence[Question],
        windows: Windows,
        *,
        allow_no_answer: bool,
        max_answer_length: int = MAX_ANSWER_LENGTH,
    ) -> None:
        self._questions = questions
        self._windows = windows
        self._allow_no_answer = allow_no_answer
        self._max_answer_length = max_answer_length
        self._seen = np.zeros(len(windows), bool)
        self._span_scores = np.full(len(windows), -np.inf)
        self._null_scores = np.zeros(len(windows))
        self._log_totals = np.zeros(len(windows))  # of both softmaxes
        self._characters = np.zeros((len(windows), 2), np.int64)

    def add(
        self, rows: Sequence[Sequence[int]], start_logits: np.ndarray, end_logits: np.ndarray
    ) -> None:
        """Take the [rows, sequence_length] logits of the rows that `fill_rows` was given."""
        for row, starts, ends in zip(rows, start_logits, end_logits):
            for window, first in zip(row, first_positions(self._windows.lengths[list(row)])):
                self._add_window(window, starts[first:], ends[first:])

    def _add_window(self, window: int, starts: np.ndarray, ends: np.ndarray) -> None:
        windows = self._windows
        begin = windows.passage_positions[window]
        passage = slice(begin, begin + windows.passage_lengths[window])
        self._seen[window] = True
        self._null_scores[window] = starts[0] + ends[0]
        self._log_totals[window] = sum(
            _log_total(each[passage], each[0]) for each in (starts, ends)
        )
        if windows.passage_lengths[window]:
            self._span_scores[window], first, last = _best_span(
                starts[passage], ends[passage], self._max_answer_length
            )
            characters = windows.passages.characters[windows.passage_starts[window] :]
            self._characters[window] = characters[first, 0], characters[last, 1]

    def predictions(self) -> dict[str, str]:
        """Question id to answer, in the questions' order. "No answer" is the empty string."""
        return {question.id: found.text for question, found in zip(self._questions, self.answers())}

    def answers(self) -> list[AnswerSpan]:
        if not self._seen.all():
            raise RuntimeError(f"{np.sum(~self._seen)} of {len(self._seen)} windows have no logits")
        bounds = np.searchsorted(self._windows.question_indices, range(len(self._questions) + 1))
        return [
            self._answer(question.context, begin, end)
            if question.question.strip()
            else _NO_QUESTION
            for question, begin, end in zip(self._questions, bounds, bounds[1:])
        ]

    def _answer(self, context: str, begin: int, end: int) -> AnswerSpan:
        best = begin + int(np.argmax(self._span_scores[begin:end]))
        # Windows that miss the answer rightly say "none", so the least sure one speaks for all.
        null = begin + int(np.argmin(self._null_scores[begin:end]))
        if self._allow_no_answer and self._null_scores[null] > self._span_scores[best]:
            return AnswerSpan("", math.exp(self._null_scores[null] - self._log_totals[null]), 0, 0)
        first_character, end_character = map(int, self._characters[best])
        # SentencePiece counts the blank before a word as part of it.
        text = context[first_character:end_character].strip()
        start = context.index(text, first_character)
        score = math.exp(self._span_scores[best] - self._log_totals[best])
        return AnswerSpan(text, score, start, start + len(text))


def _log_total(passage_logits: np.ndarray, null_logit: float) -> float:
    logits = np.append(passage_logits, null_logit)
    return float(logits.max() + np.log(np.exp(logits - logits.max()).sum()))


def _best_span(
    start_logits: np.ndarray, end_logits: np.ndarray, longest: int
) -> tuple[float, int, int]:
    """The score, first token and last token of the best span, given the passage's logits."""
    starts = np.argsort(-start_logits, kind="stable")[:CANDIDATES]
    ends = np.argsort(-end_logits, kind="stable")[:CANDIDATES]
    extents = ends[None, :] - starts[:, None]
    start_ranks, end_ranks = np.nonzero((extents >= 0) & (extents < longest))
    if len(start_ranks):
        starts, ends = starts[start_ranks], ends[end_ranks]
    else:  # No likely start goes with a likely end, but any single token is a span.
        starts = ends = np.arange(len(start_logits))
    scores = start_logits[starts] + end_logits[ends]
    best = np.argmax(scores)
    return float(scores[best]), int(starts[best]), int(ends[best])
