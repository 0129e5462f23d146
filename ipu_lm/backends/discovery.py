"""Finds the back end and devices that the settings ask for. It never falls back silently."""

from __future__ import annotations

from typing import ContextManager

from ipu_lm.core.errors import UserError
from ipu_lm.program.settings import ExecutionSettings
from ipu_lm.program.target import BACKENDS, Target


def open_target(settings: ExecutionSettings, only_planning: bool = False) -> ContextManager[Target]:
    """Resolve the target. Under torchrun, the processes are joined until the block ends."""
    given = {"emulate": settings.emulate, "target": settings.target != "auto"}
    needed = [setting for setting in given if given[setting]]
    if settings.backend == "auto":
        schedule = settings.schedule_on("auto")
        able = (spec for spec in reversed(BACKENDS.values()) if schedule in spec.schedules)
        # Emulating, or naming a system, needs no devices.
        spec = next(s for s in able if (all(map(s.reads, needed)) if needed else s.is_at_hand()))
    else:
        spec = BACKENDS[settings.backend]
    for setting in needed:
        if not spec.reads(setting):
            readers = " or ".join(name for name, other in BACKENDS.items() if other.reads(setting))
            raise UserError(f"--{setting} goes with --backend {readers}, not {spec.name}")
    return spec.open_target(settings, only_planning)
