"""Reads the lines of UTF-8 text, with any line ends, within limits."""

from __future__ import annotations

import io
from pathlib import Path
from typing import IO, Iterator, NamedTuple

from ipu_lm.core import limits
from ipu_lm.core.errors import UserError
from ipu_lm.data.files import check_file_size, open_bytes


class Line(NamedTuple):
    text: str  # without its line end
    number: int  # from 1
    end: int  # the offset of the next line


def read_lines(path: Path, most_bytes: int) -> Iterator[Line]:
    """For a file that will be held in memory, and so is measured first."""
    check_file_size(path, most_bytes)
    with open_bytes(path) as file:
        yield from decode_lines(file, path, most_bytes=most_bytes)


def corpus_lines(path: Path, offset: int = 0, number: int = 0) -> Iterator[Line]:
    """Stripped lines of a file of any size, from the start or after a line's `end` and `number`."""
    with open_bytes(path) as file:
        file.seek(offset)
        longest = limits.CORPUS_LINE_CHARACTERS
        for line in decode_lines(file, path, longest=longest, offset=offset, number=number):
            yield Line(line.text.strip(), line.number, line.end)


def decode_lines(
    file: IO[bytes],
    name: object,
    *,
    most_bytes: int | None = None,
    longest: int = limits.TEXT_CHARACTERS,
    offset: int = 0,
    number: int = 0,
) -> Iterator[Line]:
    """The lines of an open file, which stands `offset` bytes and `number` lines from its start."""
    # Bad bytes pass here and fail below, where their line is known.
    with io.TextIOWrapper(file, "utf-8", "surrogateescape", newline="") as lines:
        while text := lines.readline(longest + 1):
            number += 1
            offset += len(check_text(text, f"{name}, line {number}", longest))
            if most_bytes:
                limits.check_size(offset, name, most_bytes)
            # Files joined with `cat` keep each part's byte order mark.
            yield Line(text.lstrip("\ufeff").rstrip("\r\n"), number, offset)


def check_text(text: str, place: str, longest: int = limits.TEXT_CHARACTERS) -> bytes:
    """The text as UTF-8. Bytes that were no UTF-8 have become surrogates, which don't encode."""
    if len(text) > longest:
        raise UserError(f"{place}: over {longest:,} characters long")
    if "\0" in text:
        raise UserError(f"{place}: not UTF-8 text, since it has a zero byte; save it as UTF-8")
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise UserError(f"{place}: not UTF-8 text; save it as UTF-8") from None
