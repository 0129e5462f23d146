"""Errors, each naming the line of the user's program that caused it."""

from __future__ import annotations

from ..location import caller_line
from ..popart import popart_exception


class UndefinedValue(Exception):
    """A property of a tensor has not been decided yet."""


def refusal(
    message: str, kind: type[Exception] = popart_exception, line: str | None = None
) -> Exception:
    """Make an error. `kind` is the type that the SDK raises for the same mistake."""
    return kind(f"{message} (at {line or caller_line()})")
