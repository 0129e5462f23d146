"""How the emulator says that it lacks part of the SDK."""

from __future__ import annotations

from typing import Any, Callable

from .location import caller_line


class NotEmulatedError(NotImplementedError, AttributeError):
    """The SDK may have this, but the emulator does not."""


def not_emulated(what: str) -> NotEmulatedError:
    return NotEmulatedError(f"{what} is not emulated. (at {caller_line()})")


def missing_names(module: str) -> Callable[[str], Any]:
    """Return a module `__getattr__` that reports every absent name as not emulated."""

    def __getattr__(name: str) -> Any:
        raise not_emulated(f"{module}.{name}")

    return __getattr__
