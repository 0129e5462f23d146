"""Reads shards a window at a time, and sets aside the held-out slice."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from random import Random
from typing import Iterator, Mapping, NamedTuple, Sequence

from ipu_lm.tasks.pretrain.data.records import Cursor, Record, Shard

WINDOW_BYTES = 2**21

_SHARDS_AT_ONCE = 8
_HELD_OUT_SHARE = 0.05
_MOST_HELD_OUT_BYTES = 2**19

Runs = Mapping[int, Sequence[Record]]  # consecutive records, by the index of their shard


class Place(NamedTuple):
    """Where a window starts. It survives JSON, as nested lists."""

    number: int = 0  # of the windows before it in the epoch
    opened: int = 0  # of the shards, in the epoch's order
    cursors: Sequence[Sequence[int]] = ()  # each open shard's index and then its cursor


@dataclass(frozen=True)
class Window:
    place: Place
    runs: Runs


def read_windows(
    shards: Sequence[Shard], starts: Mapping[int, Cursor], random: Random, place: Place
) -> Iterator[Window]:
    """One pass from `place`, in a random order of shards. Those in `starts` begin late."""
    order = random.sample(range(len(shards)), len(shards))
    number, opened = place.number, place.opened
    readers: deque[tuple[int, Cursor, Iterator[Record]]] = deque()

    def open_shard(index: int, cursor: Cursor) -> None:
        readers.append((index, cursor, shards[index].read(cursor)))

    for index, *numbers in place.cursors:
        open_shard(index, Cursor(*numbers))
    while readers or opened < len(order):
        place = Place(number, opened, [[index, *cursor] for index, cursor, _ in readers])
        runs: dict[int, list[Record]] = {}
        room = WINDOW_BYTES
        while room > 0 and (readers or opened < len(order)):
            for index in order[opened : opened + _SHARDS_AT_ONCE - len(readers)]:
                open_shard(index, starts.get(index, Cursor()))
                opened += 1
            share = min(room, WINDOW_BYTES // len(readers))
            index, _, reader = readers.popleft()
            records, size = _take(reader, share)
            runs.setdefault(index, []).extend(records)
            room -= size
            if size >= share:
                readers.append((index, records[-1].after, reader))
        yield Window(place, runs)
        number += 1


def hold_out(shards: Sequence[Shard]) -> Runs:
    """The first records of a few shards. They depend on the data alone."""
    quota = min(_MOST_HELD_OUT_BYTES, _HELD_OUT_SHARE * sum(shard.size for shard in shards))
    share = quota / max(1, min(len(shards), _SHARDS_AT_ONCE))
    runs = {}
    for index in Random(0).sample(range(len(shards)), len(shards)):
        records, size = _take(shards[index].read(Cursor()), share)
        if records:
            runs[index] = records
        quota -= size
        if quota <= 0:
            break
    return runs


def _take(reader: Iterator[Record], wanted: float) -> tuple[list[Record], int]:
    """Records up to the size wanted, and their size, which is less only at the shard's end."""
    records, size = [], 0
    for record in reader:
        records.append(record)
        size += record.size
        if size >= wanted:
            break
    return records, size
