"""Reads the lines of a file or of an archive's member, spaces and all, within limits."""

from __future__ import annotations

import gzip
import io
import tarfile
import zipfile
import zlib
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Iterator

from ipu_lm import limits
from ipu_lm.data.files import check_file_size, check_size, open_bytes
from ipu_lm.errors import UserError
from ipu_lm.limits import TEXT_CHARACTERS


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Turns a failure to read the archive or folder `name` into a message."""
    try:
        yield
    except (gzip.BadGzipFile, EOFError, zlib.error, tarfile.TarError, zipfile.BadZipFile) as error:
        cause = str(error).partition("\n")[0]
        raise UserError(f"{name}: the archive is damaged or cut short ({cause})") from None
    except (RuntimeError, ValueError) as error:  # zipfile's, for a password or Windows' Deflate64
        raise UserError(f"{name}: cannot read the archive ({error!s:.80}); unpack it") from None
    except OSError as error:
        raise UserError(f"{name}: cannot read it ({error.strerror or error})") from None


def read_lines(path: Path) -> Iterator[str]:
    """For a file whose texts will all be held in memory."""
    check_file_size(path, limits.DATA_BYTES)
    return stream_lines(path, limits.DATA_BYTES)


def stream_lines(path: Path, most_bytes: int) -> Iterator[str]:
    with open_bytes(path) as file:
        yield from decode_lines(file, str(path), most_bytes)


def decode_lines(file: IO[bytes], name: str, most_bytes: int) -> Iterator[str]:
    """Each line ends in a line feed, whatever the file has, except perhaps the last."""
    size = 0
    with io.TextIOWrapper(file, "utf-8", "surrogateescape") as text:
        for number, line in enumerate(iter(lambda: text.readline(TEXT_CHARACTERS + 1), ""), 1):
            if len(line) > TEXT_CHARACTERS:
                raise UserError(f"{name}, line {number}: over {TEXT_CHARACTERS:,} characters long")
            size += len(check_text(line, f"{name}, line {number}"))
            check_size(size, name, most_bytes)
            yield line.lstrip("\ufeff")


def check_text(text: str, place: str) -> bytes:
    """The text as UTF-8. Bytes that were no UTF-8 have become surrogates, which don't encode."""
    if len(text) > TEXT_CHARACTERS:
        raise UserError(f"{place}: the text is over {TEXT_CHARACTERS:,} characters long")
    if "\0" in text:
        raise UserError(f"{place}: not UTF-8 text, since it has a zero byte; save it as UTF-8")
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise UserError(f"{place}: not UTF-8 text; save it as UTF-8") from None
