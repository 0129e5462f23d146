"""How a layer declares its settings. Flags, YAML keys and their checks are built from this."""

from __future__ import annotations

import dataclasses
from typing import Any, Callable


def option(
    default: Any,
    help: str,
    *,
    minimum: float | None = None,
    above: float | None = None,
    maximum: float | None = None,
    below: float | None = None,
    aliases: tuple[str, ...] = (),
    path: bool = False,
    choices: Callable[[], tuple[str, ...]] | None = None,
) -> Any:
    """A dataclass field that users can set.

    The bounds apply to each number in its value. A `path` that exists is made absolute, so that
    saved settings mean the same from any folder. `choices` gives the words that it accepts, where
    they are not known when it is declared.
    """
    bounds = {"at least": minimum, "above": above, "at most": maximum, "below": below}
    given = {words: bound for words, bound in bounds.items() if bound is not None}
    metadata = {"help": help, "bounds": given, "aliases": aliases, "path": path, "choices": choices}
    return dataclasses.field(default=default, metadata=metadata)
