"""Divides examples into steps, packs a step's examples into rows, and makes the rows' streams."""

from __future__ import annotations

from bisect import bisect_left, insort
from typing import Any, Iterable, Mapping, Sequence

import numpy as np


def deal_epoch(
    lengths: Sequence[int] | np.ndarray, batch_size: int, seed: int, epoch: int
) -> list[np.ndarray]:
    """Divide an epoch's examples into steps of `batch_size`, of which the last may be short.

    The examples are ranked by length and cut into `batch_size` strata, and each step draws one
    from each. So all steps hold about as many tokens, and a program with a fixed number of rows
    wastes few of them.
    """
    if batch_size < 1:
        raise ValueError(f"A step needs at least one example, not {batch_size}")
    count = len(lengths)
    # NumPy promises never to change RandomState's numbers, and makes no such promise for Generator.
    random = np.random.RandomState([seed % 2**32, (seed >> 32) % 2**32, epoch])
    shuffled = random.permutation(count)
    ranked = shuffled[np.argsort(np.asarray(lengths)[shuffled], kind="stable")]

    full_steps, remainder = divmod(count, batch_size)
    short_step = []
    if remainder:
        # Evenly spaced ranks from a random start give every example the same chance.
        ranks = (random.randint(count) + np.arange(remainder, dtype=np.int64) * count) // remainder
        short_step.append(ranked[ranks])
        ranked = np.delete(ranked, ranks)

    strata = ranked.reshape(batch_size, full_steps)
    for stratum in strata:
        random.shuffle(stratum)
    return list(np.ascontiguousarray(strata.T)) + short_step


def longest_step(lengths: Sequence[int] | np.ndarray, batch_size: int) -> np.ndarray:
    """Return lengths, longest first, that no step of `deal_epoch` exceeds at any rank."""
    stratum = max(1, len(lengths) // batch_size)
    return np.sort(np.asarray(lengths, np.int64))[::-stratum][:batch_size]


def pack_rows(lengths: Sequence[int] | np.ndarray, row_length: int, slots: int) -> list[list[int]]:
    """Group positions in `lengths` into rows of at most `row_length` tokens and `slots` examples.

    Best fit decreasing: the longest example goes first, each to the fullest row that can take it.
    """
    sizes = np.asarray(lengths).tolist()
    if slots < 1:
        raise ValueError(f"A row needs at least one slot, not {slots}")
    if sizes and max(sizes) > row_length:
        raise ValueError(f"An example of {max(sizes)} tokens does not fit a row of {row_length}")

    rows: list[list[int]] = []
    open_rows: list[tuple[int, int]] = []  # (free tokens, row), sorted
    for example in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        tightest = bisect_left(open_rows, (sizes[example], 0))
        if tightest < len(open_rows):
            free, row = open_rows.pop(tightest)
        else:
            free, row = row_length, len(rows)
            rows.append([])
        rows[row].append(example)
        if len(rows[row]) < slots:
            insort(open_rows, (free - sizes[example], row))
    return rows


def row_ceiling(longest: np.ndarray, shortest: int, row_length: int, slots: int) -> int:
    """Return the most rows that `pack_rows` can make of a step.

    Its examples are at least `shortest` and, taken longest first, each at most their entry in
    `longest`.

    An example opens a row only when every earlier row is too full for it or has no free slot, and
    the examples before it can fill only so many rows that way.
    """
    examples_before = np.arange(len(longest))
    tokens_before = np.cumsum(longest) - longest
    least_tokens = np.minimum(row_length - longest + 1, slots * shortest).clip(1)
    return 1 + int(np.minimum(examples_before, tokens_before // least_tokens).max())


def token_streams(
    rows: Sequence[Iterable[tuple[np.ndarray, np.ndarray | int]]], length: int
) -> dict[str, np.ndarray]:
    """Lay each row's examples end to end. An example is its token ids and their types.

    The streams are `[rows, length]`, and zero at padding. Position ids restart in every example,
    and its segment id is its slot + 1.
    """
    names = ("input_ids", "token_type_ids", "position_ids", "segment_ids")
    streams = {name: np.zeros((len(rows), length), np.int32) for name in names}
    for row, examples in enumerate(rows):
        end = 0
        for segment, (ids, types) in enumerate(examples, 1):
            start, end = end, end + len(ids)
            for name, values in zip(names, (ids, types, np.arange(len(ids)), segment)):
                streams[name][row, start:end] = values
    return streams


def select_streams(
    streams: Mapping[str, np.ndarray], names: Iterable[str]
) -> dict[str, np.ndarray]:
    """Keep the streams that a graph names. With one example a row, segment ids are its mask."""
    known = {**streams, "attention_mask": streams["segment_ids"]}
    return {name: known[name] for name in names if name in known}


def slot_stream(rows: Sequence[Any], slots: int, dtype: type = np.int32) -> np.ndarray:
    """Make a `[rows, slots]` stream of each row's values, with zero in the free slots."""
    stream: np.ndarray = np.zeros((len(rows), slots), dtype)
    for row, values in enumerate(rows):
        stream[row, : len(values)] = values
    return stream


def first_positions(lengths: Sequence[int] | np.ndarray) -> np.ndarray:
    """Return where each example of a row starts, given their lengths."""
    return np.cumsum(lengths) - lengths
