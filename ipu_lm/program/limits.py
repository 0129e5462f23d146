"""What each back end cannot do. Knowing it needs no SDK, so `--plan` refuses what a run would."""

from __future__ import annotations

from typing import Callable

from ipu_lm.core.errors import UserError
from ipu_lm.program.optimizer import Optimizer
from ipu_lm.program.program import Program, counted
from ipu_lm.program.settings import IPU_SCHEDULES, SPLITS, ExecutionSettings
from ipu_lm.program.target import IPU_TILES, Target


def check_execution(target: Target, settings: ExecutionSettings) -> None:
    """Refuse settings that contradict each other, or that the back end cannot honour."""
    schedule = settings.schedule_on(target.backend)
    implied = [name for name, split in SPLITS.items() if getattr(settings, split) != "auto"]
    if settings.schedule != "auto" and implied and schedule not in implied:
        raise UserError(
            f"--{SPLITS[implied[0]]} splits the {implied[0]} schedule, but --schedule is "
            f"{schedule}; use --{SPLITS[schedule]}, or --schedule auto"
        )
    if target.is_ipu:
        _check_ipu_schedule(target.backend, implied[0] if len(implied) == 1 else schedule)
        _check_ipu_features(target, settings)
    elif settings.schedule == "auto" and len(implied) > 1:
        raise UserError(
            "--layers_per_phase and --layers_per_ipu are both set; "
            "choose with --schedule phased or --schedule pipelined"
        )
    elif schedule == "pipelined" and settings.offload != "auto":
        raise UserError(
            f"--offload {settings.offload} moves idle phases, and a pipeline has none; "
            "use --schedule phased, or --offload auto"
        )


def check_optimizer(target: Target, rule: Optimizer) -> None:
    """PopTorch runs only its own optimisers, and these would give another result."""
    if target.backend != "poptorch":
        return
    clips, no_clipping = rule.gradient_clipping > 0, "--gradient_clipping 0"
    decayed_adam = rule.name == "adam" and rule.weight_decay > 0
    for differs, reason, remedy in (
        (clips and rule.name == "lamb", "LAMB cannot clip gradients", no_clipping),
        (
            clips and rule.name == "sgd" and rule.momentum > 0,
            "SGD with momentum clips the velocity and not the gradient",
            no_clipping,
        ),
        (clips and decayed_adam, "Adam clips after adding the weight decay", no_clipping),
        (
            # AdamW takes the argument, but the compiler drops it.
            rule.name in ("adam", "adamw") and not rule.bias_correction,
            "Adam and AdamW always correct their bias",
            "--bias_correction True",
        ),
    ):
        if differs:
            raise UserError(f"poptorch's {reason}; use {remedy}, or --backend popxl")


def check_rates(
    target: Target, program: Program, steps: range, rate: Callable[[int], float]
) -> None:
    """Each of PopTorch's calls makes exactly `device_iterations` updates, all at one rate."""
    per_call = program.batch.device_iterations
    if target.backend != "poptorch" or per_call == 1:
        return
    ways_out = "--device_iterations 1, or --backend popxl"
    for first in steps[::per_call]:
        if len(set(map(rate, range(first, min(first + per_call, steps.stop))))) > 1:
            raise UserError(
                f"poptorch has one learning rate for all {per_call} updates of a call, "
                f"but this rate varies; use a constant rate with no warm-up, {ways_out}"
            )
    if len(steps) % per_call:
        whole = steps.stop + -len(steps) % per_call
        raise UserError(
            f"poptorch makes exactly {per_call} updates a call, so it cannot make "
            f"{counted(len(steps), 'update')}; use --steps {whole}, {ways_out}"
        )


def _check_ipu_schedule(backend: str, asked: str) -> None:
    if asked != IPU_SCHEDULES[backend]:
        (other,) = set(IPU_SCHEDULES) - {backend}
        raise UserError(
            f"{backend} doesn't run the {asked} schedule; use --backend {other}, cpu or cuda"
        )


def _check_ipu_features(target: Target, settings: ExecutionSettings) -> None:
    afab = target.backend == "poptorch" and settings.pipeline_order == "afab"
    for asked, feature, alternative in (
        (target.precision == "bfloat16", "bfloat16", "--precision float16"),
        (settings.dynamic_loss_scaling, "dynamic loss scaling", "--dynamic_loss_scaling False"),
        (settings.offload == "disk", "offload to disk", "--offload auto"),
        (afab, "afab order", "--pipeline_order 1f1b"),
    ):
        if asked:
            raise UserError(
                f"{target.backend} has no {feature}; use {alternative}, or --backend cpu or cuda"
            )
    tiles = target.ipu.io_tiles
    if target.backend == "popxl" and tiles and tiles not in range(32, IPU_TILES, 2):
        raise UserError(
            f"--io_tiles must be 0, or an even number from 32 to {IPU_TILES - 2}, not {tiles}"
        )
