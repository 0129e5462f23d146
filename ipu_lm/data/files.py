"""Reads data files as bytes, lines or JSON, gzipped or not, with errors that say where."""

from __future__ import annotations

import gzip
import io
import json
import re
import tarfile
import zipfile
import zlib
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Iterator, NamedTuple

from ipu_lm.core import limits
from ipu_lm.core.errors import UserError
from ipu_lm.core.limits import check_size

# Checkpoints keep this. Raise it when a correction makes a reader give other data for some files.
READERS_VERSION = 2

_GZIP_MAGIC = b"\x1f\x8b"
# How other compressed files start. Read as text, they would only be called "not UTF-8".
_PACKED_FORMS = {
    "a zip archive": rb"PK\x03\x04",
    "a tar archive": rb"(?s).{257}ustar(  )?\x00",
    "a 7z archive": rb"7z\xbc\xaf",
    "compressed with bzip2": rb"BZh[1-9]1AY&SY",
    "compressed with xz": rb"\xfd7zXZ",
    "compressed with zstd": rb"\x28\xb5\x2f\xfd",
}
_START_BYTES = 512

_NOT_BLANK = re.compile(r"[^\s\ufeff]")  # Files joined with `cat` keep each part's byte order mark.
_BLOCK_BYTES = 2**20
_MOST_BYTES_A_CHARACTER = 12  # an emoji, as two escapes


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Turns a failure to read the file or folder `name` into a message."""
    try:
        yield
    except (gzip.BadGzipFile, EOFError, zlib.error, tarfile.TarError, zipfile.BadZipFile) as error:
        cause = str(error).partition("\n")[0]
        raise UserError(f"{name}: the packed data is damaged or cut short ({cause})") from None
    except OSError as error:
        raise UserError(f"{name}: cannot read it ({error.strerror or error})") from None


@contextmanager
def reading_archive(name: object) -> Iterator[None]:
    """Extend `reading` to archives with a password, or in a form such as Deflate64."""
    try:
        with reading(name):
            yield
    except (RuntimeError, ValueError) as error:
        raise UserError(f"{name}: cannot read the archive ({error!s:.80}); unpack it") from None


@contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    """Open a seekable file of the decompressed bytes. A failure to read it is a UserError."""
    with _decompressed(path) as file:
        start = file.peek(_START_BYTES)
        if path.suffix.lower() in (".xlsx", ".ods", ".docx") and start.startswith(b"PK"):
            raise UserError(f"{path}: is an office document; save it as UTF-8 text or CSV")
        for form, signature in _PACKED_FORMS.items():
            if re.match(signature, start):
                raise UserError(f"{path}: is {form}; unpack it (plain or gzipped files are read)")
        yield file


def check_file_size(path: Path, most_bytes: int) -> None:
    """Refuse a file that is too large for memory, without keeping what is decompressed."""
    if path.is_file():  # A pipe can be read only once.
        with _decompressed(path) as file:
            file.seek(most_bytes)
            check_size(most_bytes + len(file.read(1)), path, most_bytes)


@contextmanager
def _decompressed(path: Path) -> Iterator[Any]:
    with reading(path), open(path, "rb") as file:
        yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file


class Line(NamedTuple):
    """A line of a text file, and its place there."""

    text: str  # without its line end
    number: int  # from 1
    end: int  # the offset of the next line


def read_lines(path: Path, most_bytes: int) -> Iterator[Line]:
    """Yield the lines of a file that will be held in memory, and so is measured first."""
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
    """Return a text as UTF-8, and refuse one that is too long or wasn't UTF-8 in its file."""
    if len(text) > longest:
        raise UserError(f"{place}: over {longest:,} characters long")
    if "\0" in text:
        raise UserError(f"{place}: not UTF-8 text, since it has a zero byte; save it as UTF-8")
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise UserError(f"{place}: not UTF-8 text; save it as UTF-8") from None


def read_json_values(path: Path) -> Iterator[tuple[int, Any]]:
    """Yield each top-level value of a UTF-8 file, gzipped or not, with the line it starts on."""
    check_file_size(path, limits.DATA_BYTES)
    with open_bytes(path) as file:
        yield from decode_json(file, path)


def decode_json(file: IO[bytes], path: object) -> Iterator[tuple[int, Any]]:
    """The top-level values of an open file, each with the line it starts on."""
    text = _read_text(file, path)
    decoder = json.JSONDecoder()
    line, start, end = 1, 0, 0
    while match := _NOT_BLANK.search(text, end):
        line += text.count("\n", start, match.start())
        start = match.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            record = f", in the record that starts on line {line}" if error.lineno != line else ""
            raise UserError(
                f"{path}, line {error.lineno}, column {error.colno}: "
                f"not valid JSON ({error.msg}){record}"
            ) from None
        except (RecursionError, ValueError) as error:
            raise UserError(f"{path}, line {line}: cannot read this JSON ({error})") from None
        yield line, value


def _read_text(file: IO[bytes], path: object) -> str:
    try:
        return _read_bytes(file, path).decode("utf-8")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: not UTF-8 text; save it as UTF-8 JSON") from None


def _read_bytes(file: IO[bytes], path: object) -> bytearray:
    """Read a JSON file, but stop early in an overlong text, which parsing would copy twice."""
    content, quote, most = bytearray(), -1, limits.TEXT_CHARACTERS
    while block := file.read(_BLOCK_BYTES):
        content += block
        limits.check_size(len(content), path, limits.DATA_BYTES)  # A pipe wasn't measured.
        quote = max(quote, content.rfind(b'"', -len(block)))
        if 0 <= quote < len(content) - 1 - _MOST_BYTES_A_CHARACTER * most:
            line = content.count(b"\n", 0, quote) + 1
            raise UserError(f"{path}, line {line}: a value is over {most:,} characters long")
    return content
