"""What PopTorch cannot run, refused before anything is compiled."""

from __future__ import annotations

from typing import Callable

from ipu_lm.backends.sdk import import_sdk
from ipu_lm.errors import UserError
from ipu_lm.program.optimizer import Optimizer
from ipu_lm.program.program import counted
from ipu_lm.program.target import Target

_WAYS_OUT = "--device_iterations 1, or --backend popxl"


def check_updates(steps: range, rate: Callable[[int], float], device_iterations: int) -> None:
    """Each call to the device makes exactly `device_iterations` updates, all at one rate."""
    for first in steps[::device_iterations] if device_iterations > 1 else ():
        if len(set(map(rate, range(first, min(first + device_iterations, steps.stop))))) > 1:
            raise UserError(
                f"poptorch has one learning rate for all {device_iterations} updates of a call, "
                f"but this rate varies; use a constant rate with no warm-up, {_WAYS_OUT}"
            )
    if len(steps) % device_iterations:
        whole = steps.stop + -len(steps) % device_iterations
        raise UserError(
            f"poptorch makes exactly {device_iterations} updates a call, so it cannot make "
            f"{counted(len(steps), 'update')}; use --steps {whole}, {_WAYS_OUT}"
        )


def check_optimizer(rule: Optimizer) -> None:
    """PopTorch runs only its own optimisers, and these would give another result."""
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


def refuse_poprun(target: Target) -> None:
    if import_sdk("popdist", target.emulated).isPopdistEnvSet():
        raise UserError(
            "poptorch runs as one process, on up to 64 IPUs; start it without poprun, "
            "or use --backend popxl"
        )
