"""What the planner knows of the PopXL back end. Neither the SDK nor torch is imported for it."""

from __future__ import annotations

import dataclasses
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
from ipu_lm.program.target import IPU_TILES, BackendSpec, Target


def _make_executor(*arguments: Any) -> Any:
    from ipu_lm.backends.popxl.executor import PopxlExecutor

    return PopxlExecutor(*arguments)


def _check_io_tiles(target: Target) -> None:
    tiles = target.ipu.io_tiles
    if tiles and tiles not in range(32, IPU_TILES, 2):
        raise UserError(
            f"--io_tiles must be 0, or an even number from 32 to {IPU_TILES - 2}, not {tiles}"
        )


POPXL = BackendSpec(
    name="popxl",
    device="IPU",
    schedules={"phased": ("ram",)},
    open_target=functools.partial(open_ipus, "popxl"),
    make_executor=_make_executor,
    is_at_hand=lambda: ipus_at_hand() > 0,
    precisions=("float32", "float16"),
    own_settings=(*IPU_SETTINGS, "io_tiles"),
    # Views are copies, norms keep float32, and a stage returns all its weights' gradients at once.
    memory=dataclasses.replace(IPU_MEMORY_RULES, saved_overhead=0.75, log_softmax_copies=2),
    speeds=published_speeds,
    uses_processes=False,
    compiled=True,
    runs_recurrent_layers=False,
    check_target=_check_io_tiles,
)
