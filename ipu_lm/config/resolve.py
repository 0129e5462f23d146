"""Settings from flags, keywords and a file.

A flag beats the file's section for the schedule, then the rest of the file, then the default.
"""

from __future__ import annotations

from typing import Any, Mapping

from ipu_lm.config.files import Presets, read_config
from ipu_lm.config.graphcore import their_defaults, with_their_options
from ipu_lm.config.schema import (
    Option,
    Settings,
    build_settings,
    options_of,
    section_options,
    suggestion,
)
from ipu_lm.core.errors import UserError
from ipu_lm.program.settings import IMPLIED_SCHEDULES, NO_TRAINING, ExecutionSettings

_SPLITS = set(IMPLIED_SCHEDULES)
_PIPELINE_DEPTHS = {"layers_per_ipu", "pipeline_stages"}


def task_options(presets: Presets, settings_class: type) -> dict[str, Option]:
    options = options_of(settings_class)
    return with_their_options(options) if presets.their_defaults else options


def resolve_settings(
    presets: Presets, settings_class: type[Settings], config: str, overrides: Mapping[str, Any]
) -> Settings:
    """A task's settings, from a preset, FILE or FILE:PRESET, and flags given as text or values."""
    options = task_options(presets, settings_class)
    flags = parse_keywords(options, overrides)
    file = read_config(presets, config, options)
    common = file.values[None]
    if _SPLITS & flags.keys():
        # A split on the command line implies its schedule, whichever one the file had.
        common = {key: value for key, value in common.items() if key not in {*_SPLITS, "schedule"}}
    changed_by_flag = {name for name, value in flags.items() if value != common.get(name)}
    overruled = {
        name
        for name, option in options.items()
        if option.yields_to in flags or option.belongs_to in changed_by_flag
    }
    common = {key: value for key, value in common.items() if key not in overruled}

    chosen = {**common, **flags}
    execution = ExecutionSettings(
        **{name: value for name, value in chosen.items() if options[name].section == "execution"}
    )
    written = {**common, **file.values[execution.schedule_on(execution.backend)]}
    if _PIPELINE_DEPTHS & flags.keys():
        written = {key: value for key, value in written.items() if key not in _PIPELINE_DEPTHS}
    values = {**written, **flags}
    if file.graphcore_preset is not None:
        assume = presets.their_defaults or (lambda preset, chosen: their_defaults(chosen))
        values = {**assume(file.graphcore_preset, values), **values}
    # A run's config.yml spells out every default, and those are not the user's choices.
    changed = [name for name, value in written.items() if value != options[name].default]
    values["given"] = tuple(sorted({*flags, *([] if file.is_ours else changed)}))
    if values.get("eval"):
        values["dropout_prob"] = 0.0
    else:
        values["given"] = tuple(name for name in values["given"] if name != "eval")
    return build_settings(settings_class, values)


def parse_keywords(options: Mapping[str, Option], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Check values, or their text, and put them under each option's first name."""
    values = {}
    for name, value in keywords.items():
        if name not in options:
            raise UserError(f"unknown setting {name}{suggestion(name, options)}")
        values[options[name].name] = options[name].parse(value, f"--{name}")
    return values


def settings_from(settings_class: type[Settings], keywords: Mapping[str, Any]) -> Settings:
    values = parse_keywords(options_of(settings_class), keywords)
    return build_settings(settings_class, {**values, "given": tuple(values)})


def execution_settings(keywords: Mapping[str, Any]) -> ExecutionSettings:
    options = section_options("execution", ExecutionSettings)
    return ExecutionSettings(**parse_keywords(options, keywords))


def inference_options() -> dict[str, Option]:
    """The execution settings that a forward pass reads."""
    options = section_options("execution", ExecutionSettings)
    return {name: option for name, option in options.items() if NO_TRAINING not in option.idle}
