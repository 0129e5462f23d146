"""Reads named columns from a CSV, TSV, JSON or JSON lines file."""

from __future__ import annotations

import csv
from pathlib import Path
from typing import Any, Iterable, Iterator, NamedTuple, Sequence

from ipu_lm.core import limits
from ipu_lm.core.errors import UserError
from ipu_lm.data.files import read_json_values, read_lines

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_SEPARATORS = ",;\t|"
_LINES_BEFORE_HEADER = 20


class Column(NamedTuple):
    """A column to read from a table."""

    names: Sequence[str]  # that it may have; the first is preferred to the others
    remedy: str = ""  # for a table that has none of them, or several


def is_table(path: Path) -> bool:
    return _suffix(path) in _JSON_SUFFIXES or is_separated(path)


def is_separated(path: Path) -> bool:
    return _suffix(path) in (".csv", ".tsv")


def read_table(path: Path, columns: Sequence[Column]) -> Iterable[tuple[str, list[Any]]]:
    """Yield each record's place, for messages, and its value in each of `columns`."""
    read = _read_json if _suffix(path) in _JSON_SUFFIXES else _read_separated
    return read(path, columns)


def find_columns(header: Iterable[str], columns: Sequence[Column], place: str) -> list[int]:
    """Return the index of each of `columns` in the header."""
    present, indices = _plain(header), []
    for names, remedy in columns:
        wanted = names[:1] if _plain(names)[0] in present else names
        matches = [index for index, name in enumerate(present) if name in _plain(wanted)]
        if len(matches) != 1:
            problem = (
                f"{place}: expected one column called {' or '.join(wanted)}, but there are: "
                f"{', '.join(present)[:200]}"
            )
            raise UserError(f"{problem}; {remedy}" if remedy and len(wanted) > 1 else problem)
        indices += matches
    return indices


def _plain(names: Iterable[str]) -> list[str]:
    return [name.strip().casefold() for name in names]


def _suffix(path: Path) -> str:
    name = Path(path.name.lower())
    return Path(name.stem).suffix if name.suffix == ".gz" else name.suffix


def _read_json(path: Path, columns: Sequence[Column]) -> Iterator[tuple[str, list[Any]]]:
    for line, value in read_json_values(path):
        is_list = isinstance(value, list)
        for number, record in enumerate(value if is_list else [value], 1):
            place = f"{path}, record {number}" if is_list else f"{path}, line {line}"
            if not isinstance(record, dict):
                raise UserError(f"{place}: expected an object with a {columns[0].names[0]}")
            values = list(record.values())
            yield place, [values[index] for index in find_columns(record, columns, place)]


def _read_separated(path: Path, columns: Sequence[Column]) -> Iterator[tuple[str, list[Any]]]:
    lines = [f"{line.text}\n" for line in read_lines(path, limits.DATA_BYTES)]
    csv.field_size_limit(max(csv.field_size_limit(), limits.TEXT_CHARACTERS))
    start, separator, header = _find_header(path, lines, columns)
    indices = find_columns(header, columns, f"{path}, line {start + 1}")
    if separator == "\t":
        rows = _tab_rows(path, lines, start + 1, len(header))
    else:
        rows = list(_rows(path, lines, start + 1, separator, csv.QUOTE_MINIMAL))
    for place, cells in rows:
        if len(cells) <= max(indices) or any(cell.strip() for cell in cells[len(header) :]):
            raise UserError(
                f"{place}: {len(cells)} cells, but the header has {len(header)}; a text that "
                f"holds {separator!r} or a line break needs double quotes around it"
            )
        yield place, [cells[index] for index in indices]


def _find_header(
    path: Path, lines: Sequence[str], columns: Sequence[Column]
) -> tuple[int, str, list[str]]:
    """The first line that names the most columns, and the separator with which it does."""
    candidates = [
        (index, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True)))
        for index, line in enumerate(lines[: _LINES_BEFORE_HEADER + 1])
        for separator in _SEPARATORS
        if line.strip()
    ]
    if not candidates:
        usual = ",".join(column.names[0] for column in columns)
        raise UserError(f"{path}: there is no header, such as {usual}")

    def named(candidate: tuple[int, str, list[str]]) -> int:
        cells = set(_plain(candidate[2]))
        return sum(not cells.isdisjoint(_plain(column.names)) for column in columns)

    return max(candidates, key=named)


def _tab_rows(
    path: Path, lines: Sequence[str], start: int, width: int
) -> list[tuple[str, list[str]]]:
    """Read a TSV file's rows. Spreadsheets quote cells, but most programs leave quotes as text."""
    plain = list(_rows(path, lines, start, "\t", csv.QUOTE_NONE))
    try:
        quoted = list(_rows(path, lines, start, "\t", csv.QUOTE_MINIMAL))
    except UserError:
        return plain
    # A quotation that opens in one row and closes in a later one would swallow those between.
    joins_lines = any("\n" in cell and "\t" in cell for _, cells in quoted for cell in cells)
    return plain if joins_lines and all(len(cells) == width for _, cells in plain) else quoted


def _rows(
    path: Path, lines: Sequence[str], start: int, separator: str, quoting: Any
) -> Iterator[tuple[str, list[str]]]:
    reader = csv.reader(
        lines[start:], delimiter=separator, quoting=quoting, strict=True, skipinitialspace=True
    )
    place = f"{path}, line {start + 1}"
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield place, cells
            place = f"{path}, line {start + reader.line_num + 1}"
    except csv.Error as error:
        raise UserError(f"{place}: cannot read this row ({error}); check its quotes") from None
