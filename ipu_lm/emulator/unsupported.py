"""How the emulator says that it lacks part of the SDK."""

from __future__ import annotations

import dis
import sys
from typing import Any, Callable

from .location import caller_line


class NotEmulatedError(NotImplementedError, AttributeError):
    """The SDK may have this, but the emulator does not."""


def not_emulated(what: str) -> NotEmulatedError:
    return NotEmulatedError(f"{what} is not emulated. (at {caller_line()})")


def missing_names(
    module: str, report: Callable[[str], Exception] = not_emulated
) -> Callable[[str], Any]:
    """Return a module `__getattr__` that reports every absent name as not emulated."""

    def __getattr__(name: str) -> Any:
        error = report(f"{module}.{name}")
        caller = sys._getframe(1)
        # `from module import name` would swap an AttributeError for a message of its own.
        if caller.f_code.co_code[caller.f_lasti] == dis.opmap["IMPORT_FROM"]:
            raise ImportError(str(error))
        raise error

    return __getattr__
