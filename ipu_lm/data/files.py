"""Opens data files, gzipped or not, with errors that name the file and say what to do."""

from __future__ import annotations

import gzip
import re
import tarfile
import zipfile
import zlib
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Iterator

from ipu_lm.core.errors import UserError
from ipu_lm.core.limits import check_size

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


@contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    """A seekable file of the decompressed bytes. A failure to read it is a UserError."""
    with _decompressed(path) as file:
        start = file.peek(_START_BYTES)
        if path.suffix.lower() in (".xlsx", ".ods", ".docx") and start.startswith(b"PK"):
            raise UserError(f"{path}: is an office document; save it as UTF-8 text or CSV")
        for form, signature in _PACKED_FORMS.items():
            if re.match(signature, start):
                raise UserError(f"{path}: is {form}; unpack it (plain or gzipped files are read)")
        yield file


def check_file_size(path: Path, most_bytes: int) -> None:
    """Call this before reading a file into memory. It keeps nothing of what it decompresses."""
    if path.is_file():  # A pipe can be read only once.
        with _decompressed(path) as file:
            file.seek(most_bytes)
            check_size(most_bytes + len(file.read(1)), path, most_bytes)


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
    """As `reading`, and for an archive with a password, or in a form such as Windows' Deflate64."""
    try:
        with reading(name):
            yield
    except (RuntimeError, ValueError) as error:
        raise UserError(f"{name}: cannot read the archive ({error!s:.80}); unpack it") from None


@contextmanager
def _decompressed(path: Path) -> Iterator[Any]:
    with reading(path), open(path, "rb") as file:
        yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file
