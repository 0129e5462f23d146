"""The settings that every task has, and the comparison of a run's with its checkpoint's."""

import dataclasses
import hashlib
import json
import os
import shlex
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, Collection, Dict, Iterable, List, Literal, Mapping, Optional, Tuple, Type

from ipu_lm.config.schema import Settings, build_settings, options_of
from ipu_lm.core.errors import UserError
from ipu_lm.core.options import NoEffect, option
from ipu_lm.program.optimizer import Optimizer
from ipu_lm.program.settings import ExecutionSettings

# These sections may differ each time that a run is continued.
_FREE_SECTIONS = ("actions", "execution", "output", "validation")
_WORKING_FOLDER = "working folder"


def _with_function(*functions: str) -> NoEffect:
    reason = "with a {learning_rate.function} rate"
    return NoEffect(reason, lambda run: run.learning_rate.function in functions)


@dataclass(frozen=True)
class Actions:
    """What one command does, and when it stops."""

    do_train: bool = option(True, "train, or continue the run in the output folder")
    do_eval: bool = option(True, "score the validation data")
    plan: bool = option(False, "print the plan, draw its timeline and stop")
    compile_only: bool = option(False, "fill the executable cache and stop, attaching to no IPU")
    profile: bool = option(False, "write the first updates' timeline to trace.json, for Perfetto")
    max_hours: Optional[float] = option(
        None, "save and stop before this much time has passed; the same command resumes", above=0
    )
    early_stopping_patience: Optional[int] = option(
        None, "stop after this many validations in a row with no better score", minimum=1
    )
    on_save: Optional[str] = option(
        None, "a command to run with each new checkpoint's path; a flag only, never from a file"
    )
    # The settings that came from the user, and not from our presets or defaults.
    given: Tuple[str, ...] = dataclasses.field(default=(), compare=False)

    def on_save_command(self) -> List[str]:
        try:
            words = shlex.split(self.on_save or "", posix=os.name != "nt")
        except ValueError as error:
            raise UserError(f"--on_save: {error}") from None
        return [os.path.expanduser(word) for word in words]


@dataclass(frozen=True)
class TrainingSettings:
    """How long a run trains, and from which weights."""

    global_batch_size: int = option(32, "examples in each update", minimum=1)
    epochs: int = option(
        1,
        "passes over the training data",
        minimum=1,
        idle=[NoEffect("beside --steps", lambda run: run.training.steps)],
    )
    steps: Optional[int] = option(
        None, "total number of updates; overrides epochs", minimum=1, yields_to="epochs"
    )
    seed: int = option(42, "decides new weights, data order and dropout", minimum=0, below=2**32)
    load: Optional[str] = option(
        None,
        "starting weights: a checkpoint (ours or Graphcore's), run folder or Transformers model",
        path=True,
    )
    resume_from: Optional[str] = option(
        None, "continue this checkpoint in a new folder; the rate and steps may change", path=True
    )


@dataclass(frozen=True)
class RateSettings:
    """The learning rate's schedule."""

    function: Literal["linear", "constant", "polynomial", "noam", "cosine"] = option(
        "linear", "the learning rate's schedule after warm-up"
    )
    maximum: float = option(6e-5, "the peak learning rate", minimum=0, aliases=("learning_rate",))
    warmup_proportion: float = option(
        0.0,
        "share of updates that warm up",
        minimum=0,
        maximum=1,
        idle=[
            NoEffect(
                "beside --warmup_steps", lambda run: run.learning_rate.warmup_steps is not None
            )
        ],
    )
    warmup_steps: Optional[int] = option(
        None,
        "updates that warm up; overrides warmup_proportion",
        minimum=0,
        yields_to="warmup_proportion",
    )
    start_warmup_step: int = option(0, "updates at the initial rate before warm-up", minimum=0)
    decay_steps: Optional[int] = option(
        None,
        "the update at which the rate has fallen fully; by default the last",
        minimum=1,
        idle=[_with_function("constant", "noam")],
    )
    poly_power: float = option(
        1.0,
        "exponent of the polynomial decay",
        above=0,
        idle=[_with_function("linear", "constant", "noam", "cosine")],
    )
    initial_rate: Optional[float] = option(
        None, "where warm-up starts; by default 1e-7 for linear and constant, else 0", minimum=0
    )
    final_rate: Optional[float] = option(
        None,
        "where the decay ends; by default 1e-7 for linear, else 0",
        minimum=0,
        idle=[_with_function("constant")],
    )


@dataclass(frozen=True)
class OutputSettings:
    """What a run saves and reports."""

    output_dir: Optional[str] = option(
        None, "where results go; by default a folder under runs/ named from the settings"
    )
    save: Optional[str] = option(
        None, "also write the final weights in Graphcore's format, to a folder or wandb://NAME"
    )
    save_precision: Literal["auto", "float16", "float32"] = option(
        "auto",
        "the type that --save writes; auto is float16 for a run in float16, else float32",
        idle=[NoEffect("without --save", lambda run: not run.output.save)],
    )
    save_steps: Optional[int] = option(
        None, "updates between checkpoints; there is also one every 30 minutes", minimum=1
    )
    keep_checkpoints: int = option(2, "how many of the newest checkpoints stay", minimum=1)
    log_steps: int = option(1, "updates between printed lines; log.jsonl has them all", minimum=1)
    log_level: Optional[Literal["debug", "info", "warning", "error", "critical"]] = option(
        None, "how much to print; by default APP_LOG_LEVEL, or info"
    )
    wandb: bool = option(True, "report to Weights & Biases, if logged in")


@dataclass(frozen=True)
class RunSettings:
    """A run's settings, with a field for each section. A task's subclass adds its own."""

    actions: Actions
    training: TrainingSettings
    optimizer: Optimizer
    learning_rate: RateSettings
    execution: ExecutionSettings
    output: OutputSettings

    def idle_settings(self) -> Iterable[Tuple[bool, Tuple[str, ...], str]]:
        """A task's own rules: whether some settings have no effect, their names, and why."""
        return ()


def identity_of(settings: RunSettings) -> Dict[str, Any]:
    """The settings that decide what is learned, as JSON."""
    values = {field.name: value for field, value in _binding_fields(settings)}
    return _as_json({**values, _WORKING_FOLDER: os.getcwd()})


def short_hash(settings: RunSettings) -> str:
    """Hash the settings that decide what is learned, for the default folder's name.

    Settings at their defaults are left out, so that adding a setting changes no folder's name.
    """
    changed = {
        field.name: _portable(field.metadata.get("path"), value, os.getcwd())
        for field, value in _binding_fields(settings)
        if value != field.default
    }
    return hashlib.sha256(json.dumps(changed, sort_keys=True).encode()).hexdigest()[:8]


def differences(
    settings: RunSettings, stored: Mapping[str, Any], allowed: Collection[str] = ()
) -> List[str]:
    """Describe each setting that differs from those `stored` by `identity_of`.

    A setting that is missing from `stored` counts as having had its default.
    """
    here, found = os.getcwd(), []
    there = stored.get(_WORKING_FOLDER, here)
    for field, value in _binding_fields(settings):
        before, now = stored.get(field.name, _as_json(field.default)), _as_json(value)
        is_path = field.metadata.get("path")
        moved_along = _portable(is_path, before, there) == _portable(is_path, now, here)
        if field.name not in allowed and before != now and not moved_along:
            found.append(f"{field.name} was {before} and is now {value}")
    return found


def stored_settings(
    settings_class: Type[Settings], stored: Mapping[str, Any]
) -> Optional[Settings]:
    """Rebuild the settings that `identity_of` stored, or return None if they are another task's.

    The result has `do_train` and `do_eval` off.
    """
    options, there = options_of(settings_class), stored.get(_WORKING_FOLDER)
    if there is None or not stored.keys() <= {*options, _WORKING_FOLDER}:
        return None
    values: Dict[str, Any] = {"do_train": False, "do_eval": False}
    for name in stored.keys() & options.keys():
        value = stored[name]
        if options[name].path and isinstance(value, str) and not os.path.exists(value):
            value = _portable(True, value, there)
        values[name] = tuple(value) if isinstance(value, list) else value
    return build_settings(settings_class, values)


def _portable(is_path: object, value: Any, working_folder: str) -> Any:
    """Make a value's paths relative to the working folder, so that a project can move."""
    if not is_path or value is None:
        return value
    if isinstance(value, (list, tuple)):
        return [_portable(is_path, item, working_folder) for item in value]
    with suppress(ValueError):  # it lies elsewhere, or is not absolute
        return PurePath(value).relative_to(working_folder).as_posix()
    return PurePath(value).as_posix()


def _binding_fields(settings: RunSettings) -> List[Tuple[dataclasses.Field, Any]]:
    """List the fields that decide what is learned. A user's replaces ours of the same name."""
    fields = {
        field.name: (field, getattr(section, field.name))
        for name, section in vars(settings).items()
        if name not in _FREE_SECTIONS
        for field in dataclasses.fields(section)
    }
    return list(fields.values())


def _as_json(value: Any) -> Any:
    return json.loads(json.dumps(value))
