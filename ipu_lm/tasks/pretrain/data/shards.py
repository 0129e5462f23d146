"""Divides a corpus into shards, which are files or ranges of rows, and reads them in windows."""

from __future__ import annotations

import glob
import os
import re
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any, Callable, Iterator, Mapping, NamedTuple, Sequence

from ipu_lm.core.errors import UserError
from ipu_lm.data.files import Line, corpus_lines, open_bytes
from ipu_lm.interop.hub import load_split
from ipu_lm.tasks.pretrain.data import stored, synthetic
from ipu_lm.tasks.pretrain.data.records import Cursor, Limits, Record, Shard
from ipu_lm.tasks.pretrain.data.text import detect_layout, field_text, first_texts, read_sentences

MASKED_FORMATS = ("tfrecord", "hetu")

_SAMPLE_BYTES = 2**16
_JSON_START = re.compile(r"""(\[\s*)?\{\s*(["']|$)|\[$""")

_ROWS_PER_READ = 256
_ROWS_PER_SHARD = 10_000

WINDOW_BYTES = 2**21

_SHARDS_AT_ONCE = 8
_HELD_OUT_SHARE = 0.05
_MOST_HELD_OUT_BYTES = 2**19

Runs = Mapping[int, Sequence[Record]]  # consecutive records, by the index of their shard


@dataclass(frozen=True)
class FileShard:
    """A file of the corpus, read by the format of its content."""

    path: Path
    format: str
    limits: Limits
    has_units: bool = True  # whether Senta's lines have seg_labels

    @property
    def size(self) -> int:
        return self.path.stat().st_size

    def sample(self) -> bytes:
        with open_bytes(self.path) as file:
            return file.read(_SAMPLE_BYTES)

    @property
    def layout(self) -> str:
        return detect_format(self.path) if self.format == "auto" else self.format

    def read(self, start: Cursor) -> Iterator[Record]:
        path, format = self.path, self.layout
        if format == "tfrecord":
            yield from stored.read_tfrecords(path, start, self.limits)
        elif format == "hetu":
            yield from stored.read_hetu(path, start, self.limits)
        elif format == "senta":
            yield from stored.read_senta(path, start, self.limits, self.has_units)
        else:
            lines = corpus_lines(path, start.offset, start.number)
            yield from read_sentences(lines, format, start, lambda line: f"{path}, line {line}")

    def lines(self) -> Iterator[Line]:
        return corpus_lines(self.path)


def find_files(patterns: Sequence[str]) -> list[Path]:
    """The files of names, folders and globs, which may also be joined by commas."""
    found: set[Path] = set()
    for pattern in patterns:
        for name in [pattern] if os.path.exists(pattern) else filter(None, pattern.split(",")):
            name = os.path.expanduser(name.strip())
            matches = [name] if os.path.exists(name) else glob.glob(name, recursive=True)
            files = [file for match in matches for file in _files_under(match)]
            if not files:
                raise UserError(f"{name}: no such file, and no files in such a folder or pattern")
            found.update(stored.hetu_shard_of(Path(os.path.abspath(file))) for file in files)
    for path in found:
        if not path.is_file():
            raise UserError(f"{path}: no such file")
    return sorted(found)


def detect_format(path: Path) -> str:
    with open_bytes(path) as file:
        start = file.read(8)
    if start.startswith(stored.NPY_MAGIC):
        return "hetu"
    if stored.is_tfrecord(start) or ".tfrecord" in path.name:
        return "tfrecord"
    if {".csv", ".tsv", ".parquet", ".arrow"} & {suffix.lower() for suffix in path.suffixes}:
        raise UserError(
            f"{path}: is a table; pass its folder as --dataset to read its `text` column"
        )
    lines = first_texts(corpus_lines(path))
    filled = [line for line in lines if line]
    for format, matches in (("jsonl", _JSON_START.match), ("senta", stored.SENTA_LINE.fullmatch)):
        # The majority counts too, so that a bad first line is an error, not a sign of prose.
        votes = [matches(line) is not None for line in filled]
        if votes and (votes[0] or 2 * sum(votes) >= len(votes)):
            return format
    return detect_layout(lines)


def _files_under(name: str) -> list[str]:
    """A folder's files at any depth, but for hidden ones."""
    if not os.path.isdir(name):
        return [name]
    inside = glob.glob(os.path.join(glob.escape(name), "**"), recursive=True)
    return [file for file in inside if os.path.isfile(file)]


@dataclass(frozen=True)
class RowShard:
    """A range of a data set's `text` column, read as a file's lines are."""

    name: str
    column: Callable[[slice], Sequence[Any]]
    rows: range
    layout: str
    size: int

    def sample(self) -> bytes:
        return "\n".join(first_texts(self.lines())).encode()

    def read(self, start: Cursor) -> Iterator[Record]:
        return read_sentences(self.lines(start.offset), self.layout, start, self._place)

    def lines(self, offset: int = 0) -> Iterator[Line]:
        for first in self.rows[offset::_ROWS_PER_READ]:
            values = self.column(slice(first, min(first + _ROWS_PER_READ, self.rows.stop)))
            for number, value in enumerate(values, first + 1):
                text = field_text(value, self._place(number))
                yield Line(text, number, number - self.rows.start)

    def _place(self, number: int) -> str:
        return f"{self.name}, row {number}"


def dataset_shards(name: str, config: str | None, layout: str) -> list[RowShard]:
    if name == "synthetic":
        texts = synthetic.generate_documents()
        size = sum(map(len, texts))
        return [RowShard(name, texts.__getitem__, range(len(texts)), "paragraphs", size)]

    remedy = "To use local files, pass --input_files."
    dataset = load_split(name, "train", remedy=remedy, config=config)
    if "text" not in dataset.column_names:
        raise UserError(f"The data set {name} has no `text` column among {dataset.column_names}")
    dataset = dataset.select_columns("text")

    def column(rows: slice) -> Sequence[Any]:
        return dataset[rows]["text"]

    rows, size = range(len(dataset)), dataset.data.nbytes
    if layout == "auto":
        lines = first_texts(RowShard(name, column, rows, layout, size).lines())
        layout = "paragraphs" if any("\n" in line for line in lines) else detect_layout(lines)
    elif layout not in ("sentences", "paragraphs", "wikitext"):
        raise UserError(f"A data set's rows are sentences, paragraphs or wikitext, not {layout}")
    parts = [rows[first : first + _ROWS_PER_SHARD] for first in rows[::_ROWS_PER_SHARD]]
    return [RowShard(name, column, part, layout, size * len(part) // len(rows)) for part in parts]


class Place(NamedTuple):
    """The place in an epoch at which a window starts. It survives JSON, as nested lists."""

    number: int = 0  # of the windows before it in the epoch
    opened: int = 0  # of the shards, in the epoch's order
    cursors: Sequence[Sequence[int]] = ()  # each open shard's index and then its cursor


@dataclass(frozen=True)
class Window:
    """The records that are shuffled together: about `WINDOW_BYTES` from a few shards."""

    place: Place
    runs: Runs


def read_windows(
    shards: Sequence[Shard], starts: Mapping[int, Cursor], random: Random, place: Place
) -> Iterator[Window]:
    """Make one pass from `place`, in a random order of shards. Those in `starts` begin late."""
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
