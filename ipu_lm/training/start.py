"""How a run starts: the devices that it opens, and the weights or checkpoint that it takes."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Iterator, Mapping

from torch import Tensor

from ipu_lm.backends.session import open_target
from ipu_lm.config.graphcore import EVAL_WARNING
from ipu_lm.config.schema import options_of
from ipu_lm.core import distributed
from ipu_lm.core.console import headlines, logger, set_up_console
from ipu_lm.core.errors import UserError, without_secrets
from ipu_lm.core.state import State
from ipu_lm.program.target import BACKENDS, Target
from ipu_lm.training import checkpoints, graphcore
from ipu_lm.training.agreement import agree_on_settings
from ipu_lm.training.run_folder import RunFolder, asked_precision
from ipu_lm.training.settings import RateSettings, RunSettings, differences
from ipu_lm.training.task import InternalTask

_MAY_CHANGE_IN_A_NEW_FOLDER = (
    *(rate_field.name for rate_field in dataclasses.fields(RateSettings)),
    *("steps", "epochs", "load", "resume_from"),
)
_NEW_IN_A_NEW_FOLDER = {"wandb_id": None, "learning_rate": None}


@dataclass(frozen=True)
class Start:
    """A state to train from, with the checkpoint that holds it, if one does."""

    state: State
    metadata: Mapping[str, Any] = field(default_factory=dict)
    checkpoint: Path | None = None


@contextmanager
def open_run(
    settings: RunSettings, keeps_logging: bool = False, name: str | None = None
) -> Iterator[Target]:
    """Find the devices, say which they are, and name the settings that have no effect on them.

    With `keeps_logging`, an application's own log handlers are left in charge. `name` begins
    the default folder's name.
    """
    actions = settings.actions
    _refuse_bad_settings(settings)
    with open_target(settings.execution, only_planning=actions.plan) as target:
        if not (keeps_logging and logger.hasHandlers()):
            set_up_console(settings.output.log_level, distributed.rank() == 0)
        if actions.compile_only and not target.spec.compiled:
            able = " and ".join(name for name, spec in BACKENDS.items() if spec.compiled)
            raise UserError(f"--compile_only is for {able}, not {target.backend}")
        target = with_earlier_precision(target, settings, folder_of(settings, name))
        agree_on_settings(settings, target)
        headlines.info(f"Back end: {target}")
        if target.spec.describe_kernels and not actions.plan:
            logger.info(target.spec.describe_kernels(target))
        report_idle_settings(settings, target)
        yield target


def folder_of(settings: RunSettings, name: str | None) -> RunFolder | None:
    return RunFolder(settings, name) if name or settings.output.output_dir else None


def report_idle_settings(settings: RunSettings, target: Target) -> None:
    """Warn of the user's settings that have no effect, in one line for each reason."""
    options, own_rules = options_of(type(settings)), list(settings.idle_settings())
    run = SimpleNamespace(**{**vars(settings), "target": target})
    idle = defaultdict(list)
    for name in sorted(settings.actions.given):
        if name == "eval" and name not in options:
            logger.warning(EVAL_WARNING)
            continue
        if name not in options:
            idle["on this task"].append(name)
            continue
        run.option = name
        reasons = [
            rule.reason.format(**vars(run)) for rule in options[name].idle if rule.applies(run)
        ]
        reasons += [reason for applies, names, reason in own_rules if applies and name in names]
        if reasons:
            idle[reasons[0]].append(name)
    for reason, names in idle.items():
        logger.warning(f"No effect {reason}: {', '.join(names)}")


def _refuse_bad_settings(settings: RunSettings) -> None:
    """Refuse settings that no task could run with."""
    actions = settings.actions
    if not (actions.do_train or actions.do_eval or settings.output.save):
        raise UserError("--do_train and --do_eval are both False, which leaves nothing to do")
    if actions.profile and not actions.do_train:
        raise UserError("--profile records the first updates, and --do_train False makes none")
    actions.on_save_command()
    # Settings are copied to config.yml, checkpoints and Weights & Biases, all but --on_save.
    for section in dataclasses.asdict(settings).values():
        for name, value in section.items():
            if name != "on_save" and without_secrets(str(value)) != str(value):
                raise UserError(
                    f"--{name} holds a key or an address with a password or query, which would be "
                    "saved with the run. Download the file first, or set HF_TOKEN"
                )


def earlier_metadata(settings: RunSettings, folder: RunFolder | None) -> Mapping[str, Any]:
    """Return the metadata of the checkpoint to resume from, or nothing for a new run."""
    found = _earlier_run(settings, folder)
    return found[1] if found else {}


def _earlier_run(
    settings: RunSettings, folder: RunFolder | None
) -> tuple[Path, Mapping[str, Any]] | None:
    """Where the run resumes from, and the metadata there."""
    for place in (folder and folder.checkpoints, settings.training.resume_from):
        if place and (metadata := checkpoints.recorded_metadata(Path(place))):
            return Path(place), metadata
    return None


def with_earlier_precision(
    target: Target, settings: RunSettings, folder: RunFolder | None
) -> Target:
    """Return the target with the resumed run's earlier precision, if `fastest` was asked for."""
    if settings.execution.precision != "fastest" or not (found := _earlier_run(settings, folder)):
        return target
    place, earlier = found
    if "precision" in earlier:
        precision = earlier["precision"].get(target.backend)
    else:  # Older checkpoints lack it, and `fastest` differs from their `auto` only on a CPU.
        precision = asked_precision(place) or (None if target.spec.memory.separate else "float32")
    is_possible = precision in target.spec.precisions
    return dataclasses.replace(target, precision=precision) if is_possible else target


def find_start(task: InternalTask, settings: RunSettings, folder: RunFolder | None) -> Start:
    """Find the state to start from: the folder's checkpoint, --resume_from, --load or the model."""
    training = settings.training
    if folder:
        if own := checkpoints.latest_checkpoint(folder.checkpoints):
            _check_same_run(task, settings, own, folder)
            return _continued(own, task, settings)
        folder.check_unused(task.score_files, task.export_folders)
    if training.resume_from:
        other = checkpoints.checkpoint_at(Path(training.resume_from))
        if other is None:
            raise UserError(f"--resume_from {training.resume_from}: there is no checkpoint there")
        stored = other.metadata.get("settings", {})
        if changed := differences(settings, stored, _MAY_CHANGE_IN_A_NEW_FOLDER):
            raise UserError(
                f"--resume_from lets only the rate and the steps change, but {'; '.join(changed)}. "
                "To take the weights alone, use --load"
            )
        start = _continued(other, task, settings)
        return dataclasses.replace(start, metadata={**start.metadata, **_NEW_IN_A_NEW_FOLDER})
    load = training.load
    if folder and not (load or settings.actions.do_train):
        if folder.model.is_dir():
            load = str(folder.path)
        elif not task.has_chosen_weights:
            logger.warning(
                f"{folder.path} holds no trained run, so this scores the starting weights. "
                "To score a run, repeat its flags or give its --output_dir"
            )
    return Start(State(_weights(task, load, training.seed), seed=training.seed))


def _weights(task: InternalTask, load: str | None, seed: int) -> Mapping[str, Tensor]:
    if load is None:
        return task.initial_weights(None)
    if loaded := checkpoints.checkpoint_at(Path(load)):
        return task.loaded_weights(loaded)
    if Path(load, "config.yml").is_file() and Path(load, "model").is_dir():
        return task.initial_weights(str(Path(load, "model")))  # its checkpoints were deleted
    if graphcore.is_checkpoint(load):
        return graphcore.load_weights(load, task.graph, seed)
    return task.initial_weights(load)


def _check_same_run(
    task: InternalTask, settings: RunSettings, own: checkpoints.Checkpoint, folder: RunFolder
) -> None:
    stored = own.metadata.get("settings", {})
    # To score a run, it is enough to describe its model, and to ask for no other weights.
    sources = (name for name in ("load", "resume_from") if getattr(settings.training, name))
    fixed = {*task.model_settings, *set(sources) & set(settings.actions.given)}
    allowed = () if settings.actions.do_train else [name for name in stored if name not in fixed]
    if changed := differences(settings, stored, allowed):
        only_length_or_rate = not differences(settings, stored, _MAY_CHANGE_IN_A_NEW_FOLDER)
        continues = only_length_or_rate and settings.actions.do_train
        how = f", with --resume_from {folder.path} to continue this run" if continues else ""
        raise UserError(
            f"{folder.path} holds a run with other settings: {'; '.join(changed)}. Repeat "
            f"them, or choose another --output_dir{how}"
        )


def _continued(
    checkpoint: checkpoints.Checkpoint, task: InternalTask, settings: RunSettings
) -> Start:
    state = checkpoint.state
    checkpoints.check_shapes(state, task.graph)
    task.continue_from(checkpoint.metadata.get("architecture", {}))
    if checkpoint.metadata.get("loss_scaling") != settings.execution.loss_scaling:
        state = dataclasses.replace(state, loss_scale=None)
    logger.info(f"Resuming from {checkpoint.path}")
    return Start(state, checkpoint.metadata, checkpoint.path)
