"""Opens data files, gzipped or not, with errors that say where."""

from __future__ import annotations

import gzip
import io
import zlib
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Iterator, NamedTuple

from ipu_lm.errors import UserError
from ipu_lm.limits import CORPUS_LINE_CHARACTERS

_GZIP_MAGIC = b"\x1f\x8b"


class Line(NamedTuple):
    text: str  # without the spaces around it
    number: int  # from 1
    end: int  # the offset of the next line


@contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    """A seekable file of the decompressed bytes. A failure to read it is a UserError."""
    try:
        with open(path, "rb") as file:
            is_gzip = file.peek(2).startswith(_GZIP_MAGIC)
            yield gzip.GzipFile(fileobj=file) if is_gzip else file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path}: the gzip data is damaged or cut short ({error})") from None
    except OSError as error:
        raise UserError(f"{path}: cannot read the file ({error.strerror or error})") from None


def check_size(size: int, name: object, most_bytes: int) -> None:
    if size > most_bytes:
        raise UserError(f"{name}: it holds more than the limit of {most_bytes:,} bytes")


def check_file_size(path: Path, most_bytes: int) -> None:
    """Call this before reading a file into memory. It keeps nothing of what it decompresses."""
    if path.is_file():  # A pipe can be read only once.
        with open_bytes(path) as file:
            file.seek(most_bytes)
            check_size(most_bytes + len(file.read(1)), path, most_bytes)


def read_lines(path: Path, offset: int = 0, number: int = 0) -> Iterator[Line]:
    """The lines of a UTF-8 file, from the start or from after a line's `end` and `number`."""
    with open_bytes(path) as file:
        file.seek(offset)
        # Bad bytes pass here and fail below, where their line is known.
        lines = io.TextIOWrapper(file, "utf-8", "surrogateescape", newline="")
        while text := lines.readline(CORPUS_LINE_CHARACTERS + 1):
            number += 1
            if len(text) > CORPUS_LINE_CHARACTERS:
                raise UserError(
                    f"{path}, line {number}: longer than {CORPUS_LINE_CHARACTERS:,} characters"
                )
            try:
                offset += len(text.encode("utf-8"))
            except UnicodeEncodeError:
                raise UserError(
                    f"{path}, line {number}: not UTF-8 text; save it as UTF-8"
                ) from None
            if "\0" in text:
                raise UserError(f"{path}, line {number}: has a zero byte, so it is not UTF-8 text")
            # Files joined with `cat` keep each part's byte order mark.
            yield Line(text.lstrip("\ufeff").strip(), number, offset)
