"""Finds the line of the user's program that called into the emulator."""

from __future__ import annotations

import contextlib
import os
import sys
from types import FrameType

_INTERNAL = (os.path.dirname(__file__) + os.sep, contextlib.__file__, "<frozen importlib")
_ADDONS = f"{os.sep}popxl_addons{os.sep}"


def caller_line(skip: tuple[str, ...] = ()) -> str:
    """Return "file:line" of the innermost frame outside the emulator and popxl-addons.

    Frames whose file starts with one of the paths in `skip` are passed over too.
    """
    hidden = _INTERNAL + skip
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        file = frame.f_code.co_filename
        if not file.startswith(hidden) and _ADDONS not in file:
            return f"{file}:{frame.f_lineno}"
        frame = frame.f_back
    return "<unknown>"
