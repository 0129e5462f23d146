"""Packs examples of different lengths into rows of one length."""

from __future__ import annotations

from bisect import bisect_left, insort
from typing import Sequence

import numpy as np


def pack_rows(lengths: Sequence[int] | np.ndarray, row_length: int, slots: int) -> list[list[int]]:
    """Group positions in `lengths` into rows of at most `row_length` tokens and `slots` examples.

    Best fit decreasing: the longest example goes first, each to the fullest row that can take it.
    """
    sizes = [int(length) for length in lengths]
    if slots < 1:
        raise ValueError(f"A row needs at least one slot, not {slots}")
    if sizes and max(sizes) > row_length:
        raise ValueError(f"An example of {max(sizes)} tokens does not fit a row of {row_length}")

    rows: list[list[int]] = []
    open_rows: list[tuple[int, int]] = []  # (free tokens, row), sorted
    for example in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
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
