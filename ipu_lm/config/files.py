"""Presets and users' YAML files."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Any, Iterator, Mapping

import yaml

from ipu_lm.config.schema import Option, suggestion
from ipu_lm.errors import UserError

SCHEDULES = ("phased", "pipelined")

_PACKAGE = Path(__file__).resolve().parents[1]
# A checkout keeps the presets beside the package, and a wheel inside it.
_PRESETS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
# Graphcore's files group keys under these too.
_OTHER_SECTIONS = ("attention", "embedding", "checkpoint")
_DEEPEST_SECTION = 4


def preset_names(task: str) -> list[str]:
    return sorted(path.stem for path in (_PRESETS / task).glob("*.yml"))


def find_config(task: str, name: str) -> Path:
    if name.lower() in preset_names(task):
        return _PRESETS / task / f"{name.lower()}.yml"
    path = Path(name).expanduser()
    if not path.is_file():
        presets = preset_names(task)
        raise UserError(
            f"--config {name} is neither a file nor one of the presets {', '.join(presets)}"
            f"{suggestion(name, presets)}"
        )
    return path


def read_config(path: Path, options: Mapping[str, Option]) -> dict[str | None, dict[str, Any]]:
    """The file's values for each schedule, and under None those for all."""
    try:
        tree = yaml.load(path.read_bytes(), _Loader)
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{path}{line}: invalid YAML: {error.problem}") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UserError(f"{path}: invalid YAML: {str(error).splitlines()[0]}") from error
    if not isinstance(tree, (dict, type(None))):
        raise UserError(f"{path}: expected settings as `key: value` lines")

    values: dict[str | None, dict[str, Any]] = {schedule: {} for schedule in (None, *SCHEDULES)}
    for keys, given in _leaves(tree or {}, (), options, path):
        option = options[keys[-1]]
        if option.name == "on_save":
            raise UserError(f"{path}: on_save runs a command, so it is only taken as a flag")
        schedule = next((key for key in keys[:-1] if key in SCHEDULES), None)
        value = option.parse(given, f"{path}: {'.'.join(keys)}")
        if values[schedule].setdefault(option.name, value) != value:
            raise UserError(f"{path}: {option.name} is set twice, to different values")
    return values


def _leaves(
    tree: Mapping[Any, Any], parents: tuple[str, ...], options: Mapping[str, Option], path: Path
) -> Iterator[tuple[tuple[str, ...], Any]]:
    sections = {option.section for option in options.values()}.union(SCHEDULES, _OTHER_SECTIONS)
    for key, value in tree.items():
        keys = (*parents, str(key))
        if key in sections and isinstance(value, dict) and len(keys) <= _DEEPEST_SECTION:
            yield from _leaves(value, keys, options, path)
        elif key in options:
            yield keys, value
        elif key not in sections:
            hint = suggestion(str(key), [*options, *sections])
            raise UserError(f"{path}: unknown key {'.'.join(keys)}{hint}")
        elif value is not None:
            raise UserError(f"{path}: {'.'.join(keys)} is a section, and takes `key: value` lines")


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, of which PyYAML would silently keep the last."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen: Counter[str] = Counter()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                seen[key.value] += 1
                if seen[key.value] > 1:
                    problem = f"the key {key.value} is repeated"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
        return node
