"""Makes the sequences to mask: cut from documents, or rearranged from Senta's lines for ERNIE."""

from __future__ import annotations

import bisect
import dataclasses
import itertools
from dataclasses import dataclass
from random import Random
from typing import Callable, Iterator, Mapping, NamedTuple, Sequence

import numpy as np

from ipu_lm.core.errors import UserError
from ipu_lm.data.tokens import PairLayout
from ipu_lm.tasks.pretrain.data.records import INSIDE, SPECIAL, START, Limits, Unmasked
from ipu_lm.tasks.pretrain.data.text import Document
from ipu_lm.tasks.pretrain.settings import MaskingSettings

# By segment count: the label of the first order, after those of all smaller counts.
_FIRST_LABELS = {2: 0, 3: 2, 4: 8}


class _Span(NamedTuple):
    """A run of a document's tokens."""

    document: Document
    start: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start


@dataclass(frozen=True)
class Cutter:
    """A cutter of documents into single runs of text, or into labelled pairs of them."""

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
        """Take about `size` tokens of whole sentences from another document, as a negative.

        Matching the size keeps the model from telling negatives by their length.
        """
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


def reorder_segments(sequence: Unmasked, limits: Limits, random: Random) -> Unmasked:
    """Permute the segments, and add the permutation's lexicographic rank to the label."""
    segments, place = _segments(sequence, limits), sequence.place
    first_label = _FIRST_LABELS.get(len(segments))
    if first_label is None or sequence.label not in (first_label, None):
        raise UserError(
            f"{place}: multi_sent_sorted needs 2, 3 or 4 segments that end in [SEP], labelled "
            f"0, 2 or 8; this line has {len(segments)}, labelled {sequence.label}"
        )
    orders = list(itertools.permutations(segments))
    rank = random.randrange(len(orders))
    tokens = np.concatenate([[0], *orders[rank]])
    types = np.repeat([0, *range(len(segments))], [1, *map(len, orders[rank])])
    return dataclasses.replace(
        sequence,
        ids=sequence.ids[tokens],
        types=limits.types(types, place),
        units=sequence.units[tokens],
        label=limits.label(first_label + rank, place),
    )


# The names that a task's `data_func` may give.
DATA_FUNCTIONS: Mapping[str, Callable[[Unmasked, Limits, Random], Unmasked]] = {
    "multi_sent_sorted": reorder_segments
}


def negative_samples(
    sequences: Sequence[Unmasked], limits: Limits, random: Random
) -> list[Unmasked]:
    """Join each positive pair's first segment to another's second, and label that 0."""
    positives = [sequence for sequence in sequences if sequence.label == 1]
    random.shuffle(positives)
    if len(positives) < 2:
        return []
    partners = positives[1:] + positives[:1]
    return [_mismatch(first, second, limits) for first, second in zip(positives, partners)]


def _mismatch(first: Unmasked, second: Unmasked, limits: Limits) -> Unmasked:
    head = np.arange(_second_start(first, limits))
    tail = np.arange(_second_start(second, limits), len(second))
    tail = np.append(tail[:-1][: limits.length - len(head) - 1], tail[-1])
    return dataclasses.replace(
        first,
        ids=np.concatenate([first.ids[head], second.ids[tail]]),
        types=np.concatenate([first.types[head], second.types[tail]]),
        positions=np.arange(len(head) + len(tail), dtype=np.int32),
        units=np.concatenate([first.units[head], second.units[tail]]),
        label=0,
    )


def _second_start(pair: Unmasked, limits: Limits) -> int:
    segments = _segments(pair, limits)
    if len(segments) < 2:
        raise UserError(f"{pair.place}: --generate_neg_sample needs two segments that end in [SEP]")
    return segments[1][0]


def _segments(sequence: Unmasked, limits: Limits) -> list[np.ndarray]:
    """The positions of each segment after [CLS], with its [SEP]. Empty if the last has none."""
    ends = np.flatnonzero(sequence.ids == limits.vocabulary.special_id("sep"))
    if not len(ends) or ends[-1] != len(sequence) - 1:
        return []
    return np.split(np.arange(1, len(sequence)), ends[:-1])
