"""Presets and users' YAML files."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping

from ipu_lm.config import graphcore
from ipu_lm.config.schema import Option, suggestion
from ipu_lm.config.yaml_files import printable, read_yaml
from ipu_lm.core.errors import UserError

SCHEDULES = ("phased", "pipelined")

_PACKAGE = Path(__file__).resolve().parents[1]
# A checkout keeps the presets beside the package, and a wheel inside it.
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


@dataclass(frozen=True)
class Config:
    """The settings in one file."""

    values: Mapping[str | None, Mapping[str, Any]]  # for each schedule, and under None for all
    is_ours: bool
    graphcore_preset: str | None  # which was taken, from a file that has several as theirs do


@dataclass(frozen=True)
class Presets:
    """A task's presets: a folder of YAML files, and the one that applies without `--config`."""

    folder: Path
    default: str
    # For a task that stands in for one of Graphcore's scripts: what that script assumes, given the
    # name of one of their presets and the values chosen.
    their_defaults: Callable[[str, Mapping[str, Any]], Mapping[str, Any]] | None = None

    @property
    def names(self) -> list[str]:
        return sorted(path.stem for path in self.folder.glob("*.yml"))


def read_config(ours: Presets, name: str, options: Mapping[str, Option]) -> Config:
    """Read `--config`, which is one of our presets, a file, or FILE:PRESET."""
    path, preset = _find(ours, name)
    tree, source = read_yaml(path), str(path)
    if presets := _presets_in(tree, options):
        # The file's other keys are there only to hold anchors.
        preset = _choose(presets, preset or (ours.default if ours.their_defaults else "base"), path)
        tree, source = presets[preset] or {}, f"{path}:{printable(preset)}"
        if not isinstance(tree, dict):
            raise UserError(f"{source}: expected settings as `key: value` lines")
    elif preset:
        raise UserError(f"{path} has no presets under `phased:`; use --config {path}")

    values: dict[str | None, dict[str, Any]] = {schedule: {} for schedule in (None, *SCHEDULES)}
    for keys, given in _leaves(tree, (), options, source):
        option = options[keys[-1]]
        if option.name == "on_save":
            raise UserError(f"{source}: on_save runs a command, so it is only taken as a flag")
        schedule = next((key for key in keys[:-1] if key in SCHEDULES), None)
        value = option.parse(given, f"{source}: {'.'.join(keys)}")
        if values[schedule].setdefault(option.name, value) != value:
            raise UserError(f"{source}: {option.name} is set twice, to different values")
    return Config(values, path.parent == ours.folder, preset)


def _find(ours: Presets, name: str) -> tuple[Path, str | None]:
    presets = ours.names
    if name.lower() in presets:
        return ours.folder / f"{name.lower()}.yml", None
    whole = os.path.expanduser(name)
    file, _, preset = whole.rpartition(":")
    if os.path.isfile(whole):
        return Path(whole), None
    if os.path.isfile(file):
        return Path(file), preset or None
    raise UserError(
        f"--config {name} is neither a file nor one of the presets {', '.join(presets)}"
        f"{suggestion(name, presets)}"
    )


def _presets_in(tree: Mapping[Any, Any], options: Mapping[str, Option]) -> dict[str, Any]:
    """The named presets that one of Graphcore's files has under `phased`."""
    known = section_names(options).union(options)
    for key, section in tree.items():
        if _plain(key) == "phased" and isinstance(section, dict):
            named = [body for name, body in section.items() if _plain(name) not in known]
            if any(isinstance(body, dict) for body in named):
                return {str(name): body for name, body in section.items()}
    return {}


def _choose(presets: Mapping[str, Any], wanted: str, path: Path) -> str:
    alike = [name for name in presets if _plain(name) == _plain(wanted)]
    if wanted in presets or len(alike) == 1:
        return wanted if wanted in presets else alike[0]
    raise UserError(
        f"{path} has no preset {wanted} under `phased:`; use --config {path}:PRESET with one of "
        f"{', '.join(map(printable, presets))}"
    )


def _leaves(
    tree: Mapping[Any, Any], parents: tuple[str, ...], options: Mapping[str, Option], source: str
) -> Iterator[tuple[tuple[str, ...], Any]]:
    sections = section_names(options)
    for typed, value in tree.items():
        key = _plain(typed)
        keys = (*parents, key)
        if key in sections and isinstance(value, (dict, type(None))):
            yield from _leaves(value or {}, keys, options, source)
        elif key in options:
            yield keys, value
        elif key in sections:
            place = ".".join(keys)
            raise UserError(f"{source}: {place} is a section, and takes `key: value` lines")
        else:
            place = ".".join((*parents, printable(typed)))
            hint = suggestion(printable(typed), [*options, *sections])
            raise UserError(f"{source}: unknown key {place}{hint}")


def section_names(options: Mapping[str, Option]) -> set[str]:
    return {option.section for option in options.values()}.union(SCHEDULES, graphcore.SECTIONS)


def _plain(key: object) -> str:
    return str(key).lower()
