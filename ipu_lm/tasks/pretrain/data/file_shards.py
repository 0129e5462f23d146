"""Finds the files of a corpus, and reads each by the format of its content."""

from __future__ import annotations

import glob
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Iterator, Sequence

from ipu_lm.core.errors import UserError
from ipu_lm.data.files import open_bytes
from ipu_lm.data.lines import corpus_lines
from ipu_lm.tasks.pretrain.data import hetu
from ipu_lm.tasks.pretrain.data.records import Cursor, Limits, Record
from ipu_lm.tasks.pretrain.data.senta import SENTA_LINE, read_senta
from ipu_lm.tasks.pretrain.data.text import detect_layout, first_texts, read_sentences
from ipu_lm.tasks.pretrain.data.tfrecord_format import is_tfrecord
from ipu_lm.tasks.pretrain.data.tfrecords import read_tfrecords

MASKED_FORMATS = ("tfrecord", "hetu")

_SAMPLE_BYTES = 2**16
_JSON_START = re.compile(r"""(\[\s*)?\{\s*(["']|$)|\[$""")


@dataclass(frozen=True)
class FileShard:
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

    def read(self, start: Cursor) -> Iterator[Record]:
        path = self.path
        format = detect_format(path) if self.format == "auto" else self.format
        if format == "tfrecord":
            yield from read_tfrecords(path, start, self.limits)
        elif format == "hetu":
            yield from hetu.read_shard(path, start, self.limits)
        elif format == "senta":
            yield from read_senta(path, start, self.limits, self.has_units)
        else:
            lines = corpus_lines(path, start.offset, start.number)
            yield from read_sentences(lines, format, start, lambda line: f"{path}, line {line}")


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
            found.update(hetu.shard_of(Path(os.path.abspath(file))) for file in files)
    for path in found:
        if not path.is_file():
            raise UserError(f"{path}: no such file")
    return sorted(found)


def detect_format(path: Path) -> str:
    with open_bytes(path) as file:
        start = file.read(8)
    if start.startswith(hetu.NPY_MAGIC):
        return "hetu"
    if is_tfrecord(start) or ".tfrecord" in path.name:
        return "tfrecord"
    if {".csv", ".tsv", ".parquet", ".arrow"} & {suffix.lower() for suffix in path.suffixes}:
        raise UserError(
            f"{path}: is a table; pass its folder as --dataset to read its `text` column"
        )
    lines = first_texts(corpus_lines(path))
    filled = [line for line in lines if line]
    for format, matches in (("jsonl", _JSON_START.match), ("senta", SENTA_LINE.fullmatch)):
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
