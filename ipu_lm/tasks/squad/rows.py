"""Writes packed windows into the arrays that a step streams to the device."""

from __future__ import annotations

from typing import Iterator, Sequence

import numpy as np

from ipu_lm.tasks.squad.windows import Windows

_TOKEN_STREAMS = ("input_ids", "token_type_ids", "position_ids", "segment_ids")


def placements(
    windows: Windows, rows: Sequence[Sequence[int]]
) -> Iterator[tuple[int, int, int, int]]:
    """Yield (row, slot, window, its first position in the row) for every window of `rows`."""
    for row, members in enumerate(rows):
        offset = 0
        for slot, window in enumerate(members):
            yield row, slot, window, offset
            offset += int(windows.lengths[window])


def fill_rows(
    windows: Windows, rows: Sequence[Sequence[int]], *, slots: int, label_weight: float
) -> dict[str, np.ndarray]:
    """The streams for `rows`, each a list of window indices. An empty list is a filler row.

    Token streams are [rows, sequence_length] and zero at padding. Position ids restart in every
    window, and `segment_ids` is its slot + 1. Label streams are [rows, slots], with positions
    counted from the start of the row.
    """
    streams = {
        name: np.zeros((len(rows), windows.sequence_length), np.int32) for name in _TOKEN_STREAMS
    }
    streams["start_positions"] = np.zeros((len(rows), slots), np.int32)
    streams["end_positions"] = np.zeros((len(rows), slots), np.int32)
    streams["label_weights"] = np.zeros((len(rows), slots), np.float32)

    positions = np.arange(windows.sequence_length, dtype=np.int32)
    for row, slot, window, offset in placements(windows, rows):
        end = offset + windows.lengths[window]
        passage = offset + windows.passage_positions[window]
        streams["input_ids"][row, offset:end] = windows.input_ids(window)
        streams["token_type_ids"][row, offset:passage] = windows.layout.first_type
        streams["token_type_ids"][row, passage:end] = windows.layout.second_type
        streams["position_ids"][row, offset:end] = positions[: end - offset]
        streams["segment_ids"][row, offset:end] = slot + 1
        streams["start_positions"][row, slot] = offset + windows.start_positions[window]
        streams["end_positions"][row, slot] = offset + windows.end_positions[window]
        streams["label_weights"][row, slot] = label_weight
    return streams
