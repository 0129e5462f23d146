"""The settings of `ipu_lm.train`: those of a task, without the model's and the data's."""

from __future__ import annotations

import dataclasses
import math
import numbers
from dataclasses import dataclass
from typing import Any, Callable, Iterator, Mapping, Optional

from ipu_lm.config.resolve import parse_keywords
from ipu_lm.config.schema import build_settings, options_of
from ipu_lm.core.errors import UserError
from ipu_lm.core.options import option
from ipu_lm.training.settings import OutputSettings, RateSettings, RunSettings

_FOR_TASKS = ("do_train", "do_eval", "plan", "compile_only", "save", "save_precision", "maximum")
_NEED_A_FOLDER = ("save_steps", "keep_checkpoints", "wandb", "on_save", "profile")
_RATE_SETTINGS = tuple(field.name for field in dataclasses.fields(RateSettings))


@dataclass(frozen=True)
class GraphOutput(OutputSettings):
    """What `train` saves and reports. By default it shows only a progress bar."""

    log_steps: Optional[int] = option(None, "updates between printed lines", minimum=1)  # type: ignore[assignment]


@dataclass(frozen=True)
class GraphData:
    """The order of the examples, which a resumed run must keep."""

    shuffle: bool = True


@dataclass(frozen=True)
class GraphValidation:
    """When `train` validates."""

    eval_steps: Optional[int] = option(
        None, "updates between validations; by default an epoch", minimum=1
    )


@dataclass(frozen=True)
class GraphSettings(RunSettings):
    """All the settings of `train`."""

    output: GraphOutput
    data: GraphData
    validation: GraphValidation

    @property
    def shapes_rate(self) -> bool:
        return any(name in _RATE_SETTINGS for name in self.actions.given)

    def idle_settings(self) -> Iterator[tuple[bool, tuple[str, ...], str]]:
        given = {**vars(self.actions), **vars(self.output)}
        wanted = tuple(name for name in _NEED_A_FOLDER if given[name])
        yield not self.output.output_dir, wanted, "without output_dir"


def graph_settings(
    keywords: Mapping[str, Any], rate: float | None, shuffle: bool = True, loader: Any = None
) -> GraphSettings:
    """Check `train`'s keywords. `rate` is its `learning_rate`, if that is a number."""
    options = {k: v for k, v in options_of(GraphSettings).items() if v.name not in _FOR_TASKS}
    values = parse_keywords(options, keywords)
    if values.get("load"):
        raise UserError("load is for tasks; give a graph its weights with load_state_dict")
    shaping = [name for name in values if name in _RATE_SETTINGS]
    if shaping and rate is None:
        raise UserError(
            f"{shaping[0]} shapes a learning_rate that is a number, and this is not one"
        )
    fixed: dict[str, Any] = {"given": tuple(values), "do_eval": False, "shuffle": bool(shuffle)}
    fixed["maximum"] = rate or 0.0
    if not shaping:
        fixed["function"] = "constant"
    size = getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
    if size and values.setdefault("global_batch_size", size) != size:
        raise UserError(
            f"each of the DataLoader's batches of {size} is a step, but global_batch_size is "
            f"{values['global_batch_size']}; for fewer rows at a time, set micro_batch_size"
        )
    return build_settings(GraphSettings, {**values, **fixed})


def is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) or getattr(value, "ndim", None) == 0


def check_schedule(settings: GraphSettings, rates: Any, epoch_steps: int | None) -> None:
    """Refuse a rate that can't cover the run, as far as its length is known."""
    training, schedule = settings.training, settings.learning_rate
    total = training.steps or training.epochs * (epoch_steps or 0)
    if not (is_number(rates) or callable(rates)) and len(rates) < total:
        raise UserError(f"learning_rate has {len(rates)} values, too few for {total} steps")
    decays = schedule.function not in ("constant", "noam") and not schedule.decay_steps
    warms_up = schedule.warmup_steps is None and schedule.warmup_proportion
    if not total and (decays or warms_up):
        raise UserError("this rate needs the run's length, which the data doesn't tell; give steps")


def rate_function(given: Any) -> Callable[[int], float]:
    """A `learning_rate` in any of its forms, as a function of the number of earlier steps."""
    constant = is_number(given)
    if isinstance(given, str) or not (constant or callable(given) or hasattr(given, "__len__")):
        raise UserError(f"learning_rate must be a number, a sequence or a function, not {given!r}")

    def rate(step: int) -> float:
        if not (constant or callable(given)) and step >= len(given):
            raise UserError(f"learning_rate has {len(given)} values, too few for {step + 1} steps")
        value = float(given if constant else given(step) if callable(given) else given[step])
        if not 0 <= value < math.inf:
            raise UserError(f"the learning rate of step {step + 1} is {value}; expected 0 or more")
        return value

    return rate
