"""Cuts documents into sequences: single runs of text, or labelled pairs of them."""

from __future__ import annotations

import bisect
from dataclasses import dataclass
from random import Random
from typing import Iterator, NamedTuple, Sequence

import numpy as np

from ipu_lm.data.tokens import PairLayout
from ipu_lm.tasks.pretrain.data.documents import Document
from ipu_lm.tasks.pretrain.data.records import INSIDE, SPECIAL, START, Limits, Unmasked
from ipu_lm.tasks.pretrain.settings import MaskingSettings


class _Span(NamedTuple):
    document: Document
    start: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start


@dataclass(frozen=True)
class Cutter:
    settings: MaskingSettings
    layout: PairLayout
    limits: Limits
    random: Random

    def cut(self, documents: Sequence[Document]) -> Iterator[Unmasked]:
        for index, document in enumerate(documents):
            if self.settings.sentence_task == "none":
                yield from self._singles(document, 0)
            else:
                yield from self._pairs(documents, index)

    def _singles(self, document: Document, start: int) -> Iterator[Unmasked]:
        """Every token from `start` once, cut between words."""
        room = self.limits.length - len(self.layout.before) - len(self.layout.after)
        while start < len(document.ids):
            end = min(start + self._target(room), len(document.ids))
            if end < len(document.ids) and document.units[end] == INSIDE:
                word_starts = np.flatnonzero(document.units[start + 1 : end] == START)
                end = start + 1 + int(word_starts[-1]) if len(word_starts) else end
            yield self._lay_out([_Span(document, start, end)], None)
            start = end

    def _pairs(self, documents: Sequence[Document], index: int) -> Iterator[Unmasked]:
        room = self.limits.length - self.layout.special_count
        document = documents[index]
        bounds = _short_sentences(document.bounds, room)
        first, count = 0, len(bounds) - 1
        while count - first >= 2:
            last = bisect.bisect_left(bounds, bounds[first] + self._target(room))
            last = min(max(last, first + 2), count)
            middle = self.random.randrange(first + 1, last)
            one = _Span(document, bounds[first], bounds[middle])
            two = _Span(document, bounds[middle], bounds[last])
            label = int(self.random.random() < 0.5)
            if label and self.settings.sentence_task == "next_sentence" and len(documents) > 1:
                # The sentences that this leaves unused start the next pair.
                two, last = self._elsewhere(documents, index, two.size), middle
            elif label:
                one, two = two, one
            yield self._lay_out(self._trim(one, two, room), label)
            first = last
        # A lone sentence has no true continuation. Pairing it would skew the labels.
        yield from self._singles(document, bounds[first])

    def _target(self, room: int) -> int:
        is_short = self.random.random() < self.settings.short_seq_prob
        return self.random.randint(2, room) if is_short else room

    def _elsewhere(self, documents: Sequence[Document], index: int, size: int) -> _Span:
        """Whole sentences of another document, about `size` tokens, lest length betray them."""
        other = documents[(index + self.random.randrange(1, len(documents))) % len(documents)]
        bounds = other.bounds
        first = self.random.randrange(max(1, bisect.bisect_right(bounds, bounds[-1] - size)))
        wanted = bounds[first] + size
        reach = bisect.bisect_left(bounds, wanted)
        ends = bounds[max(first + 1, min(reach, len(bounds)) - 1) : reach + 1]
        return _Span(other, bounds[first], min(ends, key=lambda end: abs(end - wanted)))

    def _trim(self, one: _Span, two: _Span, room: int) -> list[_Span]:
        """Take tokens from the longer half, each from either end, until both fit."""
        kept_of_one = min(one.size, max(room // 2, room - two.size))
        spans = []
        for span, kept in ((one, kept_of_one), (two, min(two.size, room - kept_of_one))):
            start = span.start + sum(self.random.random() < 0.5 for _ in range(span.size - kept))
            spans.append(_Span(span.document, start, start + kept))
        return spans

    def _lay_out(self, spans: Sequence[_Span], label: int | None) -> Unmasked:
        layout = self.layout
        ids: list[np.ndarray] = []
        units, starts = [], []
        for special, (document, start, end) in zip((layout.before, layout.between), spans):
            starts.append(sum(map(len, ids)) + len(special))
            ids += [special, document.ids[start:end]]
            units += [[SPECIAL] * len(special) + [START], document.units[start + 1 : end]]
        all_ids = np.concatenate([*ids, layout.after])
        all_units = np.concatenate([*units, [SPECIAL] * len(layout.after)]).astype(np.int8)
        types = np.full(len(all_ids), layout.first_type)
        if len(spans) == 2:
            types[starts[1] :] = layout.second_type
        positions = np.arange(len(all_ids), dtype=np.int32)
        return Unmasked(
            all_ids, self.limits.types(types, "The tokenizer"), positions, all_units, label
        )


def _short_sentences(bounds: Sequence[int], room: int) -> list[int]:
    """Divide sentences that no example could hold, so that trimming does not lose most of them."""
    divided: list[int] = []
    for start, end in zip(bounds, bounds[1:]):
        divided += range(start, end, room // 2) if end - start > room else [start]
    return [*divided, bounds[-1]]
