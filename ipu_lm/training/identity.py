"""Which settings make a run the run that it is."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import os
from contextlib import suppress
from pathlib import PurePath
from typing import Any, Collection, Mapping

from ipu_lm.training.settings import RunSettings

# These sections may differ each time that a run is continued.
_FREE_SECTIONS = ("actions", "execution", "output", "validation")
_WORKING_FOLDER = "working folder"


def identity_of(settings: RunSettings) -> dict[str, Any]:
    """The settings that decide what is learned, as JSON."""
    values = {field.name: value for field, value in _binding_fields(settings)}
    return _as_json({**values, _WORKING_FOLDER: os.getcwd()})


def short_hash(settings: RunSettings) -> str:
    """Leaves out defaults, so that a release with one more setting finds the same folder."""
    changed = {
        field.name: _portable(field, value, os.getcwd())
        for field, value in _binding_fields(settings)
        if value != field.default
    }
    return hashlib.sha256(json.dumps(changed, sort_keys=True).encode()).hexdigest()[:8]


def differences(
    settings: RunSettings, stored: Mapping[str, Any], allowed: Collection[str] = ()
) -> list[str]:
    """A setting that `stored` lacks is newer than it, and so had its default there."""
    here, found = os.getcwd(), []
    there = stored.get(_WORKING_FOLDER, here)
    for field, value in _binding_fields(settings):
        before, now = stored.get(field.name, _as_json(field.default)), _as_json(value)
        moved_along = _portable(field, before, there) == _portable(field, now, here)
        if field.name not in allowed and before != now and not moved_along:
            found.append(f"{field.name} was {before} and is now {value}")
    return found


def _portable(field: dataclasses.Field[Any], value: Any, working_folder: str) -> Any:
    """Paths from the working folder, so that a project can move, or go to another machine."""
    if not field.metadata.get("path") or value is None:
        return value
    if isinstance(value, (list, tuple)):
        return [_portable(field, item, working_folder) for item in value]
    with suppress(ValueError):  # it lies elsewhere, or is not absolute
        return PurePath(value).relative_to(working_folder).as_posix()
    return PurePath(value).as_posix()


def _binding_fields(settings: RunSettings) -> list[tuple[dataclasses.Field[Any], Any]]:
    return [
        (field, getattr(section, field.name))
        for name, section in vars(settings).items()
        if name not in _FREE_SECTIONS
        for field in dataclasses.fields(section)
    ]


def _as_json(value: Any) -> Any:
    return json.loads(json.dumps(value))
