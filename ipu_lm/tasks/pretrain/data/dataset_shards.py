"""Reads the `text` column of a `datasets` set, or the demo's text, as a file's lines are read."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable, Iterator, Sequence

from ipu_lm.core.errors import UserError
from ipu_lm.data.hub import load_split
from ipu_lm.data.lines import Line
from ipu_lm.tasks.pretrain.data import synthetic
from ipu_lm.tasks.pretrain.data.records import Cursor, Record
from ipu_lm.tasks.pretrain.data.text import detect_layout, field_text, first_texts, read_sentences

_ROWS_PER_READ = 256
_ROWS_PER_SHARD = 10_000


@dataclass(frozen=True)
class RowShard:
    name: str
    column: Callable[[slice], Sequence[Any]]
    rows: range
    layout: str
    size: int

    def sample(self) -> bytes:
        return "\n".join(first_texts(self.lines(0))).encode()

    def read(self, start: Cursor) -> Iterator[Record]:
        return read_sentences(self.lines(start.offset), self.layout, start, self._place)

    def lines(self, offset: int) -> Iterator[Line]:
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
        lines = first_texts(RowShard(name, column, rows, layout, size).lines(0))
        layout = "paragraphs" if any("\n" in line for line in lines) else detect_layout(lines)
    elif layout not in ("sentences", "paragraphs", "wikitext"):
        raise UserError(f"A data set's rows are sentences, paragraphs or wikitext, not {layout}")
    parts = [rows[first : first + _ROWS_PER_SHARD] for first in rows[::_ROWS_PER_SHARD]]
    return [RowShard(name, column, part, layout, size * len(part) // len(rows)) for part in parts]
