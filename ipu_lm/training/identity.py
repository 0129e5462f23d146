"""Which settings make a run the run that it is."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from typing import Any, Collection, Mapping

from ipu_lm.training.settings import RunSettings

# These sections may differ each time that a run is continued.
_FREE_SECTIONS = ("actions", "execution", "output", "validation")


def identity_of(settings: RunSettings) -> dict[str, Any]:
    """The settings that decide what is learned, as JSON."""
    return _as_json({field.name: value for field, value in _binding_fields(settings)})


def short_hash(settings: RunSettings) -> str:
    """Leaves out defaults, so that a release with one more setting finds the same folder."""
    changed = {f.name: value for f, value in _binding_fields(settings) if value != f.default}
    return hashlib.sha256(json.dumps(changed, sort_keys=True).encode()).hexdigest()[:8]


def differences(
    settings: RunSettings, stored: Mapping[str, Any], allowed: Collection[str] = ()
) -> list[str]:
    """A setting that `stored` lacks is newer than it, and so had its default there."""
    found = []
    for field, value in _binding_fields(settings):
        before = stored.get(field.name, _as_json(field.default))
        if field.name not in allowed and before != _as_json(value):
            found.append(f"{field.name} was {before} and is now {value}")
    return found


def _binding_fields(settings: RunSettings) -> list[tuple[dataclasses.Field[Any], Any]]:
    return [
        (field, getattr(section, field.name))
        for name, section in vars(settings).items()
        if name not in _FREE_SECTIONS
        for field in dataclasses.fields(section)
    ]


def _as_json(value: Any) -> Any:
    return json.loads(json.dumps(value))
