"""Splits a CSV or TSV file into rows: finds its header, its separator and its way of quoting."""

from __future__ import annotations

import csv
import re
import statistics
from contextlib import suppress
from typing import Any, Iterable, Iterator, NamedTuple, Sequence

from ipu_lm.core import limits
from ipu_lm.core.errors import UserError

_SEPARATORS = ",;\t|"
_LINES_BEFORE_HEADER = 20
_BACKSLASH = re.compile(r'\\(["\\]?)')


class Row(NamedTuple):
    """A row that isn't blank."""

    line: int  # on which it starts, from 1
    cells: list[str]


class Header(NamedTuple):
    """The columns' names, and where they stand."""

    line: int  # from 1; 0 if the file has no header, and its columns go by their numbers
    separator: str
    names: list[str]


def plain(name: str) -> str:
    """A column's name in the form in which names are compared: "Text A" is text_a."""
    return "_".join(name.casefold().split())


def find_header(
    lines: Sequence[str], known: set[str], usual_separator: str, by_number: bool
) -> Header | None:
    """The first line that holds the most `known` names, or None if all the lines are blank.

    Columns that are asked for `by_number` need no header.
    """
    first = next((index for index, line in enumerate(lines) if line.strip()), None)
    if first is None:
        return None
    top = [
        (number, line)
        for number, line in enumerate(lines[first : first + _LINES_BEFORE_HEADER + 1], first + 1)
        if line.strip()
    ]
    separators = dict.fromkeys(usual_separator + _SEPARATORS)
    candidates = [
        Header(number, separator, [plain(cell) for cell in _cells(line, separator)])
        for number, line in top
        for separator in separators
    ]
    best = max(candidates, key=lambda header: len(known.intersection(header.names)))
    # Further down in a file of records, one cell that says "text" is just a text.
    least = 2 if by_number and best.line > first + 1 else 1
    if len(known.intersection(best.names)) >= least and not (
        by_number and _holds_values(best, candidates, known)
    ):
        return best

    def widths(separator: str) -> list[int]:
        return [
            len(_cells(line, separator)) for _, line in top if line.strip(separator + "\n")
        ] or [1]

    def is_even(separator: str) -> bool:
        return min(widths(separator)) == max(widths(separator)) > 1

    separator = next(filter(is_even, "\t" + "".join(separators)), usual_separator)
    header = next(header for header in candidates if header.separator == separator)
    counted = [str(number) for number in range(statistics.mode(widths(separator)) + 1)]
    is_from_pandas = header.names in (counted[:-1], ["", *counted[:-2]])
    return Header(0, separator, counted[1:]) if by_number and not is_from_pandas else header


def _holds_values(row: Header, others: Sequence[Header], known: set[str]) -> bool:
    """Whether a line's only known name recurs in its column, as a class called "question" does."""
    (column, name), *more = (each for each in enumerate(row.names) if each[1] in known)
    rows = (other.names for other in others if other.separator == row.separator)
    return not more and any(r != row.names and r[column : column + 1] == [name] for r in rows)


def read_rows(source: str, lines: Sequence[str], header: Header, needed: int) -> list[Row]:
    """The rows below the header, each with `needed` cells or more."""
    body, separator, width = lines[header.line :], header.separator, len(header.names)

    def parse(lines: Iterable[str], **dialect: Any) -> list[Row]:
        return list(_rows(source, lines, header, dialect))

    def checked(rows: list[Row]) -> list[Row]:
        for line, cells in rows:
            if len(cells) < needed or any(cell.strip() for cell in cells[width:]):
                raise UserError(
                    f"{source}, line {line}: {len(cells)} cells, but the "
                    f"{'header' if header.line else 'usual row'} has {width}; a text that holds "
                    f"{separator!r} or a line break needs double quotes around it"
                )
        return rows

    try:
        quoted = parse(body)
    except UserError:
        # R, Spark and MySQL write a quote in a quoted text as \", where spreadsheets write "".
        if any('\\"' in line for line in body):
            with suppress(UserError):
                return checked(parse(map(_keep_lone_backslashes, body), escapechar="\\"))
        if separator != "\t":
            raise
        # Most programs that write TSV leave quotes as text.
        return checked(parse(body, quoting=csv.QUOTE_NONE))
    # There, a quotation that opens in one row and closes in a later one swallows those between.
    if separator == "\t" and any("\n" in c and "\t" in c for row in quoted for c in row.cells):
        unquoted = parse(body, quoting=csv.QUOTE_NONE)
        if all(len(row.cells) == width for row in unquoted):
            return unquoted
    return checked(quoted)


def _keep_lone_backslashes(line: str) -> str:
    """Double the backslashes that escape nothing, as in C:\\data, since `csv` would drop them."""
    return _BACKSLASH.sub(lambda match: match[0] if match[1] else "\\\\", line)


def _reader(lines: Iterable[str], separator: str, **dialect: Any) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), limits.TEXT_CHARACTERS + 1))
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, **dialect)


def _cells(line: str, separator: str) -> list[str]:
    return next(_reader([line], separator))


def _rows(
    source: str, lines: Iterable[str], header: Header, dialect: dict[str, Any]
) -> Iterator[Row]:
    reader = _reader(lines, header.separator, strict=True, **dialect)
    line = header.line + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield Row(line, cells)
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{source}, line {line}: cannot read this row ({error}); check its quotes"
        ) from None
