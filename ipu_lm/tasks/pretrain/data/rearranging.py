"""ERNIE's sentence tasks that are made from Senta's lines while reading."""

from __future__ import annotations

import dataclasses
import itertools
from random import Random
from typing import Callable, Mapping, Sequence

import numpy as np

from ipu_lm.core.errors import UserError
from ipu_lm.tasks.pretrain.data.records import Limits, Unmasked

# By segment count: the label of the first order, after those of all smaller counts.
_FIRST_LABELS = {2: 0, 3: 2, 4: 8}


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
    """For each pair labelled 1, its first segment before another pair's second, labelled 0."""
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
