"""What the planner knows of the PopTorch back end. Neither the SDK nor torch is imported for it."""

from __future__ import annotations

import functools
from typing import Any

from ipu_lm.backends.sdk import (
    IPU_MEMORY_RULES,
    IPU_SETTINGS,
    ipus_at_hand,
    open_ipus,
    published_speeds,
)
from ipu_lm.core.errors import UserError
from ipu_lm.program.optimizer import Optimizer
from ipu_lm.program.target import BackendSpec


def _make_executor(*arguments: Any) -> Any:
    from ipu_lm.backends.poptorch.executor import PoptorchExecutor

    return PoptorchExecutor(*arguments)


def _check_optimizer(rule: Optimizer) -> None:
    """Refuse the rules under which PopTorch's own optimisers would give another result."""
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


POPTORCH = BackendSpec(
    name="poptorch",
    device="IPU",
    schedules={"pipelined": ("none", "ram")},
    open_target=functools.partial(open_ipus, "poptorch"),
    make_executor=_make_executor,
    is_at_hand=lambda: ipus_at_hand() > 0,
    precisions=("float32", "float16"),
    own_settings=IPU_SETTINGS,
    memory=IPU_MEMORY_RULES,
    speeds=published_speeds,
    uses_processes=False,
    compiled=True,
    lockstep=True,
    ties_on_one_device=True,
    one_rate_per_call=True,
    check_optimizer=_check_optimizer,
)
