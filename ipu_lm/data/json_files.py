"""Reads JSON and JSON lines files, with errors that say where."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any, Iterator

from ipu_lm.core import limits
from ipu_lm.core.errors import UserError
from ipu_lm.data.files import check_file_size, open_bytes

_NOT_BLANK = re.compile(r"[^\s\ufeff]")  # Files joined with `cat` keep each part's byte order mark.
_BLOCK_BYTES = 2**20
_MOST_BYTES_A_CHARACTER = 12  # an emoji, as two escapes


def read_json_values(path: Path) -> Iterator[tuple[int, Any]]:
    """Yield each top-level value of a UTF-8 file, gzipped or not, with the line it starts on."""
    text = _read_text(path)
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


def _read_text(path: Path) -> str:
    check_file_size(path, limits.DATA_BYTES)
    try:
        return _read_bytes(path).decode("utf-8")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: not UTF-8 text; save it as UTF-8 JSON") from None


def _read_bytes(path: Path) -> bytearray:
    """Stops early in a text that must be too long, since parsing would copy it twice more."""
    content, quote, most = bytearray(), -1, limits.TEXT_CHARACTERS
    with open_bytes(path) as file:
        while block := file.read(_BLOCK_BYTES):
            content += block
            limits.check_size(len(content), path, limits.DATA_BYTES)  # A pipe wasn't measured.
            quote = max(quote, content.rfind(b'"', -len(block)))
            if 0 <= quote < len(content) - 1 - _MOST_BYTES_A_CHARACTER * most:
                line = content.count(b"\n", 0, quote) + 1
                raise UserError(f"{path}, line {line}: a value is over {most:,} characters long")
    return content
