"""Precedence: a flag, then the preset's section for the schedule, the preset, the default."""

from __future__ import annotations

from typing import Any, Mapping

from ipu_lm.config.files import read_config
from ipu_lm.config.graphcore import their_defaults, with_their_options
from ipu_lm.config.keywords import parse_keywords
from ipu_lm.config.schema import Settings, build_settings, options_of
from ipu_lm.program.settings import IMPLIED_SCHEDULES, ExecutionSettings

_SPLITS = set(IMPLIED_SCHEDULES)
_PIPELINE_DEPTHS = {"layers_per_ipu", "pipeline_stages"}
# Given as a flag, the first of each pair beats the second in a file.
_OVERRIDDEN_BY = {
    "epochs": "steps",
    "warmup_proportion": "warmup_steps",
    "global_batch_size": "tokens_per_step",
}


def resolve_settings(
    task: str, settings_class: type[Settings], config: str, overrides: Mapping[str, Any]
) -> Settings:
    """`config` is a preset, FILE or FILE:PRESET. `overrides` are by flag, as text or values."""
    options = with_their_options(task, options_of(settings_class))
    flags = parse_keywords(options, overrides)
    file = read_config(task, config, options)
    common = file.values[None]
    if _SPLITS & flags.keys():
        # A split on the command line implies its schedule, whichever one the file had.
        common = {key: value for key, value in common.items() if key not in {*_SPLITS, "schedule"}}
    overruled = {stronger for weaker, stronger in _OVERRIDDEN_BY.items() if weaker in flags}
    if "dataset" in flags and flags["dataset"] != common.get("dataset"):
        overruled.add("dataset_config")  # It belongs to the file's data set.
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
        values = {**their_defaults(task, file.graphcore_preset, values), **values}
    # A run's config.yml spells out every default, and those are not the user's choices.
    changed = [name for name, value in written.items() if value != options[name].default]
    values["given"] = tuple(sorted({*flags, *([] if file.is_ours else changed)}))
    if values.get("eval"):
        values["dropout_prob"] = 0.0
    else:
        values["given"] = tuple(name for name in values["given"] if name != "eval")
    return build_settings(settings_class, values)
