"""Lists the options in a task's settings, and parses the values that users give them."""

from __future__ import annotations

import dataclasses
import difflib
import math
import operator
import os
import types
from dataclasses import dataclass
from typing import (
    Any,
    Iterable,
    Literal,
    Mapping,
    TypeVar,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

from ipu_lm.core.errors import UserError
from ipu_lm.core.options import NoEffect

Settings = TypeVar("Settings")

_BOUNDS = {
    "at least": operator.ge,
    "above": operator.gt,
    "at most": operator.le,
    "below": operator.lt,
}
_BOOLEANS = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
}
# What other trainers call our settings, where the nearest spelling would mislead.
_USUAL_NAMES = {
    "batch_size": "global_batch_size",
    "lr": "learning_rate",
    "max_steps": "steps",
    "num_train_epochs": "epochs",
    "model_name_or_path": "hf_model",
    "train_batch_size": "global_batch_size",
    "num_train_steps": "steps",
    "albert_config_file": "model_config",
    "ernie_config_path": "model_config",
    "vocab_file": "tokenizer",
    "vocab_path": "tokenizer",
    "spm_model_file": "tokenizer",
    "max_seq_len": "sequence_length",
    "max_seq_length": "sequence_length",
    "max_predictions_per_seq": "mask_tokens",
    "context": "passage",
}
_DESCRIPTIONS = {int: "a whole number", float: "a number", str: "text", type(None): "None"}
_KINDS = (*_DESCRIPTIONS, bool, Literal, tuple)
_UNIONS = (Union, getattr(types, "UnionType", Union))


@dataclass(frozen=True)
class Option:
    """One setting. Its name is both its flag and its YAML key, whatever its section."""

    name: str
    section: str
    kinds: tuple[Any, ...]  # the members of its type, if that is a union
    default: Any
    help: str
    bounds: Mapping[str, float]
    aliases: tuple[str, ...]
    path: bool
    idle: tuple[NoEffect, ...]
    yields_to: str | None
    belongs_to: str | None

    @property
    def takes_list(self) -> bool:
        return any(get_origin(kind) is tuple for kind in self.kinds)

    @property
    def shown_default(self) -> str:
        return " ".join(
            map(str, self.default if isinstance(self.default, tuple) else [self.default])
        )

    @property
    def expected(self) -> str:
        *others, last = (words for kind in self.kinds for words in _describe(kind))
        return f"{', '.join(others)} or {last}" if others else last

    def parse(self, given: Any, source: str) -> Any:
        """Convert a flag's text or a YAML value. `source` says where it was given."""
        # None first, since any text is also a valid string.
        for kind in sorted(self.kinds, key=lambda kind: kind is not type(None)):
            try:
                value = _convert(given, kind)
            except ValueError:
                continue
            values = value if isinstance(value, tuple) else (value,)
            for item in values:
                self._check_bounds(item, source)
            if self.path and value is not None:
                located = tuple(_located(item) for item in values)
                return located if isinstance(value, tuple) else located[0]
            return value
        raise UserError(f"{source} must be {self.expected}, not {str(given)[:80]!r}")

    def _check_bounds(self, value: Any, source: str) -> None:
        if isinstance(value, (int, float)):
            for words, bound in self.bounds.items():
                if not _BOUNDS[words](value, bound):
                    raise UserError(f"{source} must be {words} {bound}, not {value}")


def options_of(settings_class: type) -> dict[str, Option]:
    """The options of a dataclass whose fields are sections, by name and by alias.

    An option that a subclass declares hides its base's of the same name, which keeps its default.
    So a new option of ours never takes a name from a user's task.
    """
    sections = get_type_hints(settings_class)
    depths = {
        section: depth
        for depth, owner in enumerate(reversed(settings_class.__mro__))
        for section in _own_sections(owner)
    }
    options: dict[str, Option] = {}
    for section in sorted(sections, key=depths.__getitem__):
        for name, option in section_options(section, sections[section]).items():
            if hidden := options.get(name):
                if depths[hidden.section] == depths[section]:
                    raise TypeError(f"{settings_class.__name__} has two options called {name}")
                if hidden.name == name:
                    options = {key: other for key, other in options.items() if other is not hidden}
            options[name] = option
    return options


def _own_sections(owner: type) -> list[str]:
    """The fields that a dataclass declares itself. It shares the others' objects with a base."""
    inherited = [field for base in owner.__bases__ for field in _fields(base)]
    return [field.name for field in _fields(owner) if field not in inherited]


def _fields(owner: type) -> tuple[dataclasses.Field[Any], ...]:
    return dataclasses.fields(owner) if dataclasses.is_dataclass(owner) else ()


def section_options(section: str, section_class: type) -> dict[str, Option]:
    options, hints = {}, get_type_hints(section_class)
    for field in dataclasses.fields(section_class):
        if field.metadata:  # Otherwise it was not declared with `option`, and is not the user's.
            metadata = dict(field.metadata)
            choices = metadata.pop("choices", None)
            hint = Literal[choices()] if choices else hints[field.name]
            kinds = get_args(hint) if get_origin(hint) in _UNIONS else (hint,)
            if any((get_origin(kind) or kind) not in _KINDS for kind in kinds):
                raise TypeError(
                    f"the option {field.name} is {hint}; use bool, int, float, str, None, a "
                    "Literal, a Tuple[kind, ...] or a union of these"
                )
            option = Option(field.name, section, kinds, field.default, **metadata)
            options.update(dict.fromkeys((option.name, *option.aliases), option))
    return options


def build_settings(settings_class: type[Settings], values: Mapping[str, Any]) -> Settings:
    """Put parsed values into their sections. The rest keep their defaults."""
    owners = {option.name: option.section for option in options_of(settings_class).values()}
    sections = {}
    for section, section_class in get_type_hints(settings_class).items():
        own = {
            field.name: values[field.name]
            for field in dataclasses.fields(section_class)
            if field.name in values and (not field.metadata or owners.get(field.name) == section)
        }
        sections[section] = section_class(**own)
    return settings_class(**sections)


def suggestion(name: str, known: Iterable[str], prefix: str = "") -> str:
    """Return the end of an error message, which suggests a close match for an unknown name."""
    spelling = name.rpartition(".")[2].lower().replace("-", "_")
    names = list(known)
    completions = sorted((name for name in names if name.startswith(spelling)), key=len)
    usual = [_USUAL_NAMES[spelling]] if _USUAL_NAMES.get(spelling) in names else []
    nearest = usual or completions or difflib.get_close_matches(spelling, names, n=1)
    return f"; did you mean {prefix}{nearest[0]}?" if nearest else ""


def _convert(given: Any, kind: Any) -> Any:
    if get_origin(kind) is tuple:
        item_kind = get_args(kind)[0]
        items = list(given) if isinstance(given, (list, tuple)) else [given]
        if any(isinstance(item, (list, dict)) for item in items):
            raise ValueError
        if item_kind is not str:
            items = " ".join(map(str, items)).strip("[]").replace(",", " ").split()
            if not items:
                raise ValueError
        return tuple(_convert(item, item_kind) for item in items)
    if isinstance(given, (list, tuple, dict)):
        raise ValueError
    text = str(given)
    word = text.strip().lower()
    if get_origin(kind) is Literal and word in get_args(kind):
        return word
    if kind is type(None) and word in ("none", "null"):
        return None
    if kind is bool and word in _BOOLEANS:
        return _BOOLEANS[word]
    if kind is str and word and given is not None:
        return text
    if kind is int and word.isdigit():
        return int(word)
    # YAML reads 6e-5 as text, and people write 1e6 for a count.
    if kind is float and math.isfinite(float(word)):
        return float(word)
    if kind is int and float(word).is_integer():
        return int(float(word))
    raise ValueError


def _describe(kind: Any) -> tuple[str, ...]:
    if get_origin(kind) is Literal:
        return get_args(kind)
    if get_origin(kind) is tuple:
        return ("a list",)
    return ("True", "False") if kind is bool else (_DESCRIPTIONS[kind],)


def _located(name: str) -> str:
    path = os.path.expanduser(name)
    return os.path.abspath(path) if os.path.exists(path) else path
