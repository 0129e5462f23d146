"""Reads the records of a table: CSV, TSV, JSON, JSON lines, Parquet, fastText or a data set.

Every task and command reads its examples here, so a file means the same to all of them.
"""

from __future__ import annotations

import ast
import json
import math
import re
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, Collection, Iterable, Iterator, Mapping, NamedTuple, Sequence

from ipu_lm.core import limits
from ipu_lm.core.console import logger
from ipu_lm.core.errors import UserError, describe
from ipu_lm.data.files import check_file_size, check_text, decode_json, decode_lines, open_bytes
from ipu_lm.data.separated import Header, find_header, plain, read_rows

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_JSON_START = re.compile(rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"')
_PARQUET_START = b"PAR1\x15"
_PARQUET_BATCH_ROWS = 128
_LEAST_ROW_BYTES = 16
_FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)\s*")
_NUMBER = re.compile(r"[0-9]{1,3}")  # of a column. One called 2020 has a name.


class Record(NamedTuple):
    """A row of a table. Its values may be lists and objects, as in JSON."""

    source: str
    position: str  # such as "line 3"
    fields: dict[str, Any]  # by the columns' names, in lower case and with _ for blanks
    header: str = ""  # the position of those names, if they stand apart

    @property
    def place(self) -> str:
        """The file and the position, with which a message starts."""
        return f"{self.source}, {self.position}"


class Column(NamedTuple):
    """A column to take from each record."""

    names: Sequence[str]  # that it may have, the first preferred; or its number from 1
    remedy: str = ""  # for a table that has none of them, or several
    optional: bool = False


class ClassNumber(int):
    """A label of a data set that also stores its classes' names."""

    names: tuple[str, ...]


def read_records(
    path: str | Path,
    names: Iterable[str],
    lines_as: str | None = None,
    unread: Collection[str] = (),
) -> Iterator[Record]:
    """Yield a file's records.

    `names` are all the columns that the caller may look for, by which a header is told from a
    title or a record. With `lines_as`, each line of a file that is no table is such a field.
    A row may end before the `unread` ones, as prediction's may before their labels.
    """
    path, wanted = Path(path).expanduser(), {plain(name) for name in names}
    suffix = Path(re.sub(r"\.gz$", "", path.name.lower())).suffix
    check_file_size(path, limits.DATA_BYTES)
    with open_bytes(path) as file:  # Only once, since it may be a pipe.
        start = file.peek(1)
        if suffix == ".parquet" or start.startswith(_PARQUET_START):
            yield from _parquet_records(file, str(path), wanted)
        elif suffix in _JSON_SUFFIXES or _JSON_START.match(start):
            yield from _json_records(file, str(path), wanted, lines_as)
        else:
            yield from _text_records(file, str(path), suffix, wanted, lines_as, unread)


def dataset_records(dataset: Any, name: str) -> Iterator[Record]:
    """Yield the rows of a `datasets.Dataset`."""
    classes = {key: getattr(kind, "names", None) for key, kind in dataset.features.items()}
    batches = dataset.with_format("arrow").iter(_PARQUET_BATCH_ROWS)
    return _arrow_records(batches, name, set(), classes)


def select(records: Iterable[Record], columns: Sequence[Column]) -> Iterator[tuple[str, list[Any]]]:
    """Yield each record's place, and its value in each of `columns`: None if it has none."""
    present: tuple[str, ...] | None = None
    for record in records:
        if tuple(record.fields) != present:
            present = tuple(record.fields)
            keys = [find_column(record, column) for column in columns]
        yield record.place, [None if key is None else record.fields[key] for key in keys]


def find_column(record: Record, column: Column) -> str | None:
    """The key of a column in the record's fields, or None for an optional one that isn't there."""
    present, names = list(record.fields), [plain(name) for name in column.names]
    matches = names[:1] if names[0] in present else [name for name in names if name in present]
    if not matches and _NUMBER.fullmatch(names[0]) and 0 < int(names[0]) <= len(present):
        return present[int(names[0]) - 1]
    if len(matches) == 1 or (column.optional and not matches):
        return matches[0] if matches else None
    remedy = column.remedy and f"; {column.remedy}"
    there = " ".join(", ".join(present)[:200].split())
    raise UserError(
        f"{record.source}, {record.header or record.position}: expected one column called "
        f"{' or '.join(column.names)}, but there are: {there}{remedy}"
    )


def check_distinct(record: Record, keys: Mapping[str, str | None]) -> None:
    """Refuse one column for two purposes. `keys` has the column that each flag came to mean."""
    flags: dict[str, str] = {}
    for flag, key in keys.items():
        if key is not None and flags.setdefault(key, flag) != flag:
            raise UserError(
                f"{record.source}: {flags[key]} and {flag} both mean the column called {key}; "
                f"name two of: {', '.join(record.fields)[:200]}"
            )


def as_text(value: Any, place: str) -> str:
    """A value as text that a tokenizer can take."""
    if isinstance(value, (dict, list, tuple, bytes)):
        raise UserError(f"{place}: the text must be a string, not {str(value)[:40]}")
    text = "" if is_missing(value) else str(value)
    check_text(text, place)
    return text


def is_missing(value: Any) -> bool:
    """Whether a value is null, or NaN, as which pandas holds an empty cell."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def as_nested(value: Any, place: str) -> Any:
    """The list or object that a CSV cell holds as JSON or as Python prints it. Others pass."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    # Python 3.8's parser runs out of memory on deep nesting.
    with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(_WithoutArrays().visit(ast.parse(value.strip(), mode="eval")))
    raise UserError(
        f"{place}: cannot read {value[:40]!r} as a list or an object; save the table as JSON lines"
    )


class _WithoutArrays(ast.NodeTransformer):
    """Turns `array([1], dtype=int32)`, which `Dataset.to_csv` writes, into `[1]`."""

    def visit_Call(self, node: ast.Call) -> Any:
        is_array = getattr(node.func, "id", None) == "array" and node.args
        return self.visit(node.args[0]) if is_array else node


def _keys(names: Iterable[str], wanted: set[str], place: str) -> list[str]:
    """A different key for each column."""
    keys: dict[str, None] = {}
    for number, name in enumerate(map(plain, names), 1):
        if name in keys and name in wanted:
            raise UserError(f"{place}: two columns are called {name}; rename one")
        keys[name if name and name not in keys else f"(column {number})"] = None
    return list(keys)


def _text_records(
    file: IO[bytes],
    source: str,
    suffix: str,
    wanted: set[str],
    lines_as: str | None,
    unread: Collection[str],
) -> Iterator[Record]:
    lines = [f"{line.text}\n" for line in decode_lines(file, source, most_bytes=limits.DATA_BYTES)]
    known = {name for name in wanted if not _NUMBER.fullmatch(name)}
    header = find_header(lines, known, "\t" if suffix == ".tsv" else ",", known != wanted)
    if header is None:
        if not lines_as:
            raise UserError(f"{source}: it is empty, so there is no header and no record")
        return
    if suffix not in (".csv", ".tsv") and len(known.intersection(header.names)) < 2:
        filled = [(f"line {n}", line.strip()) for n, line in enumerate(lines, 1) if line.strip()]
        # The second line counts too, in case the first is a title.
        if any(_FASTTEXT_LABEL.search(line) for _, line in filled[:2]):
            for position, line in filled:
                text, labels = _FASTTEXT_LABEL.sub("", line), _FASTTEXT_LABEL.findall(line)
                yield Record(source, position, {"text": text.strip(), "label": labels})
            return
        if lines_as:
            yield from (Record(source, position, {lines_as: line}) for position, line in filled)
            return
    yield from _separated_records(source, lines, header, wanted, unread)


def _separated_records(
    source: str, lines: Sequence[str], header: Header, wanted: set[str], unread: Collection[str]
) -> Iterator[Record]:
    position = f"line {max(1, header.line)}"
    keys = _keys(header.names, wanted, f"{source}, {position}")
    read = wanted.difference(unread)
    needed = max((number for number, key in enumerate(keys, 1) if key in read), default=0)
    if not needed and not any(map(_NUMBER.fullmatch, wanted)):
        # With no header, rows make no sense. The caller says which columns it missed.
        yield Record(source, position, dict.fromkeys(keys), position)
        raise UserError(f"{source}: no line names a column, such as {', '.join(sorted(wanted))}")
    above = lines[: max(0, header.line - 1)]
    if skipped := sum(bool(line.replace(header.separator, "").strip()) for line in above):
        logger.warning(f"{source}: lines skipped above the header on line {header.line}: {skipped}")
    if header.line and any(map(_NUMBER.fullmatch, wanted)) and len(wanted.intersection(keys)) < 2:
        logger.warning(f"{source}: {position} is read as the header, and not as a record")
    repeats = []
    for line, cells in read_rows(source, lines, header, needed):
        if header.line and _repeats_header(cells, header):
            repeats.append(line)
            continue
        fields = dict(zip(keys, chain(cells, [""] * len(keys))))
        yield Record(source, f"line {line}", fields, position)
    if repeats:
        logger.warning(
            f"{source}: lines skipped that repeat the header: {len(repeats)}, first at line "
            f"{repeats[0]}"
        )


def _repeats_header(cells: Sequence[str], header: Header) -> bool:
    """Whether a row is the header again, as in joined files. A lone word or numbers may be data."""
    is_same = len(cells) == len(header.names) > 1 and all(
        plain(cell) == name for cell, name in zip(cells, header.names)
    )
    return is_same and not "".join(header.names).isdecimal()


def _json_records(
    file: IO[bytes], source: str, wanted: set[str], lines_as: str | None
) -> Iterator[Record]:
    values = decode_json(file, source)
    first = list(islice(values, 2))
    for line, value in chain(first, values):
        rows = _json_rows(value, wanted, is_alone=len(first) == 1)
        prefix = f"line {line}, " if len(first) > 1 else ""
        for number, row in enumerate([value] if rows is None else rows, 1):
            position = f"line {line}" if rows is None else f"{prefix}record {number}"
            if lines_as and isinstance(row, str):
                row = {lines_as: row}
            if not isinstance(row, dict):
                raise UserError(f"{source}, {position}: expected an object, not {row!r:.40}")
            keys = _keys(row, wanted, f"{source}, {position}")
            yield Record(source, position, dict(zip(keys, row.values())))


def _json_rows(value: Any, wanted: set[str], is_alone: bool) -> list[Any] | None:
    """The records in a JSON value, or None if it is one itself."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else None
    fields = {plain(key): inner for key, inner in value.items()}
    if wanted.isdisjoint(fields):
        rows, names = fields.get("data"), fields.get("columns")
        if isinstance(rows, list) and isinstance(names, list):  # pandas's orient="split"
            return [dict(zip(map(str, names), r)) if isinstance(r, list) else r for r in rows]
        lists = [inner for inner in fields.values() if isinstance(inner, list)]
        if is_alone and len(lists) == 1 and all(isinstance(row, dict) for row in lists[0]):
            return lists[0]
        return rows if isinstance(rows, list) else None
    # What pandas writes by default: each column as an object, with the rows' numbers as keys.
    columns = list(value.values())
    if is_alone and all(isinstance(c, dict) and c.keys() == columns[0].keys() for c in columns):
        index = list(columns[0])
        if index and all(map(str.isdecimal, index)):
            return [{name: column[key] for name, column in value.items()} for key in index]
    return None


def _parquet_records(file: IO[bytes], source: str, wanted: set[str]) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(file)
        groups = [table.metadata.row_group(index) for index in range(table.num_row_groups)]
        size = sum(max(g.total_byte_size, g.num_rows * _LEAST_ROW_BYTES) for g in groups)
        limits.check_size(size, source, limits.DATA_BYTES)
        # A repeated value is stored once, so the real size shows only in decoding.
        size = 0
        for batch in table.iter_batches(_PARQUET_BATCH_ROWS, use_threads=False):
            size += batch.nbytes
            limits.check_size(size, source, limits.DATA_BYTES)
        batches = table.iter_batches(_PARQUET_BATCH_ROWS, use_threads=False)
        yield from _arrow_records(batches, source, wanted, _stored_classes(table.schema_arrow))
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        cause = " ".join(describe(error).split())
        raise UserError(f"{source}: cannot read it as Parquet ({cause:.200})") from None


def _stored_classes(schema: Any) -> dict[str, Any]:
    """The names of each column's classes, as `datasets` notes them in a Parquet file."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {key: kind["names"] for key, kind in features.items() if "names" in kind}
    except (TypeError, KeyError, ValueError, AttributeError):
        return {}


def _arrow_records(
    batches: Iterable[Any], source: str, wanted: set[str], classes: Mapping[str, Any]
) -> Iterator[Record]:
    number = 0
    for batch in batches:
        keys = _keys(batch.schema.names, wanted, source)
        columns = [
            _with_class_names(column.to_pylist(), classes.get(name))
            for name, column in zip(batch.schema.names, batch.columns)
        ]
        for values in zip(*columns):
            number += 1
            yield Record(source, f"row {number}", dict(zip(keys, values)))


def _with_class_names(values: list[Any], names: Any) -> list[Any]:
    if not isinstance(names, list):
        return values
    numbers = {number: ClassNumber(number) for number in values if isinstance(number, int)}
    for number in numbers.values():
        number.names = tuple(map(str, names))
    return [numbers[value] if isinstance(value, int) else value for value in values]
