"""A command's flags, built from its options."""

from __future__ import annotations

import argparse
from typing import Any, Mapping, NoReturn, Sequence

from ipu_lm.config.schema import Option, suggestion
from ipu_lm.core.errors import UserError


class _Parser(argparse.ArgumentParser):
    """A parser whose errors are one line, like all our others."""

    def error(self, message: str) -> NoReturn:
        raise UserError(message)


def parse_flags(
    command: str,
    description: str,
    options: Mapping[str, Option],
    arguments: Sequence[str],
    preset_names: Sequence[str] = (),
) -> dict[str, Any]:
    """The flags that were given, as text, by option name; `config` is among them."""
    presets = ", ".join(preset_names)
    overrides = "the preset, which overrides " if presets else ""
    parser = _Parser(
        prog=f"ipu-lm {command}",
        usage=f"%(prog)s {'[--config PRESET|FILE] ' if presets else ''}[--SETTING VALUE ...]",
        description=description,
        epilog=f"A flag overrides {overrides}the default shown in brackets.",
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    if presets:
        parser.add_argument(
            "--config",
            metavar="NAME",
            help=f"a YAML file, FILE:PRESET for one of Graphcore's, or a preset: {presets}",
        )
    sections = dict.fromkeys(option.section for option in options.values())
    groups = {section: parser.add_argument_group(section) for section in sections}
    for name, option in options.items():
        if name == option.name:
            flags = [f"--{spelling}" for spelling in (name, *option.aliases)]
            groups[option.section].add_argument(*flags, **_argument(option))

    given, unknown = parser.parse_known_args(arguments)
    if unknown and unknown[0].startswith("-"):
        flag = unknown[0].partition("=")[0]
        hint = suggestion(
            flag.lstrip("-"), [*options, "config"] if presets else options, prefix="--"
        )
        raise UserError(f"unknown flag {flag}{hint}")
    if unknown:
        raise UserError(f"unexpected argument {unknown[0]!r}; settings are given as --name value")
    return {
        name: value[0] if isinstance(value, list) and len(value) == 1 else value
        for name, value in vars(given).items()
    }


def _argument(option: Option) -> dict[str, Any]:
    text = f"{option.help} ({option.expected}) [{option.shown_default}]".replace("%", "%%")
    argument: dict[str, Any] = {"dest": option.name, "metavar": "X", "help": text}
    if option.takes_list:
        argument["nargs"] = "+"
    elif bool in option.kinds:
        argument.update(nargs="?", const="True")
    elif option.name in ("load", "save"):
        # Graphcore's benchmarks cancel a preset's by giving the flag with no value.
        argument.update(nargs="?", const="None")
    return argument
