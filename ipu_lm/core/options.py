"""How a layer declares its settings. Flags, YAML keys and their checks are built from this.

An option's annotation is read at run time, also on Python 3.8, so it is spelled with `Optional`
and `Tuple`. A module that declares options imports no torch, so that `--help` is quick.
"""

from __future__ import annotations

import dataclasses
from typing import Any, Callable, NamedTuple, Sequence


class NoEffect(NamedTuple):
    """A case in which a setting does nothing, so that a user who gives it is warned.

    `applies` is called with an object whose attributes are the settings' sections, the `target`,
    and the `option`'s own name. `reason` is a format string over the same.
    """

    reason: str
    applies: Callable[[Any], object]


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
    idle: Sequence[NoEffect] = (),
    yields_to: str | None = None,
    belongs_to: str | None = None,
) -> Any:
    """A dataclass field that users can set.

    The bounds apply to each number in its value. A `path` that exists is made absolute, so that
    saved settings mean the same from any folder. `choices` gives the words that it accepts, where
    they are not known when it is declared. `idle` lists when it has no effect. A file's value is
    dropped if the setting that it `yields_to` is given as a flag, or if a flag changes the one that
    it `belongs_to`.
    """
    bounds = {"at least": minimum, "above": above, "at most": maximum, "below": below}
    given = {words: bound for words, bound in bounds.items() if bound is not None}
    metadata: dict[str, Any] = {
        "help": help,
        "bounds": given,
        "aliases": aliases,
        "path": path,
        "choices": choices,
    }
    metadata.update(idle=tuple(idle), yields_to=yields_to, belongs_to=belongs_to)
    return dataclasses.field(default=default, metadata=metadata)
