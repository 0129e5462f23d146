"""Settings given to a function as keywords, under the command line's names."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Mapping

from ipu_lm.config.schema import Option, Settings, build_settings, options_of, suggestion
from ipu_lm.core.errors import UserError
from ipu_lm.program.settings import ExecutionSettings

# The execution settings that only a backward pass or an update reads.
TRAINING_ONLY = (
    "pipeline_order",
    "recompute",
    "loss_scaling",
    "dynamic_loss_scaling",
    "incr_every_n_steps",
    "decr_every_n_nan_or_inf",
    "incr_ratio",
    "decr_ratio",
)


@dataclass(frozen=True)
class _Execution:
    execution: ExecutionSettings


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
    return settings_from(_Execution, keywords).execution


def inference_options() -> dict[str, Option]:
    options = options_of(_Execution)
    return {name: option for name, option in options.items() if name not in TRAINING_ONLY}
