"""Choosing the layout that fits or, failing that, the settings with which one would."""

from __future__ import annotations

import dataclasses
from typing import Any, Iterator, Mapping

from ipu_lm.core.errors import UserError
from ipu_lm.program.layout import Layout
from ipu_lm.program.limits import check_execution
from ipu_lm.program.memory import format_bytes
from ipu_lm.program.phase_layouts import phase_layouts
from ipu_lm.program.pipeline_layouts import pipeline_layouts
from ipu_lm.program.request import Request, flag
from ipu_lm.program.settings import SPLITS
from ipu_lm.program.target import NAMED_SYSTEMS

Changes = Mapping[str, Any]


def choose_layout(request: Request) -> tuple[Layout, bool]:
    """The fastest layout that fits, or else the one that comes nearest; and whether it fits."""
    check_execution(request.target, request.settings)
    pipelined = request.settings.schedule_on(request.target.backend) == "pipelined"
    misfits = []
    for layout in pipeline_layouts(request) if pipelined else phase_layouts(request):
        excess = request.memory(layout).worst().excess
        if not excess:
            return layout, True
        misfits.append((excess, layout))
    return min(misfits, key=lambda misfit: misfit[0])[1], False


def explain_misfit(request: Request, layout: Layout) -> str:
    """One line: what overflows, and flags that have been planned and found to fit."""
    worst = request.memory(layout).worst()
    problem = (
        f"{worst.place} needs an estimated {format_bytes(worst.total)} "
        f"but has {format_bytes(worst.total - worst.excess)}"
    )
    changes = _remedy(request, layout)
    if not changes:
        return f"{problem}; no execution setting helps, so use shorter rows or a smaller model"
    return f"{problem}; it would fit with {' '.join(flag(*change) for change in changes.items())}"


def _remedy(request: Request, layout: Layout) -> Changes:
    """One step if any is enough, or else as few of them together as will do."""
    # Otherwise, making the split automatic could also change the schedule that it implied.
    settings = dataclasses.replace(request.settings, schedule=layout.schedule)
    request = dataclasses.replace(request, settings=settings)
    steps = list(_steps(request, layout))
    for step in steps:
        if _fitting(request, step):
            return _spelled_out(request, step)
    taken: list[Changes] = []
    for step in steps:
        taken.append(step)
        if _fitting(request, _merged(taken)):
            for earlier in reversed(taken[:-1]):
                others = [other for other in taken if other is not earlier]
                taken = others if _fitting(request, _merged(others)) else taken
            return _spelled_out(request, _merged(taken))
    return {}


def _steps(request: Request, layout: Layout) -> Iterator[Changes]:
    """Changes that may save memory, from the mildest on."""
    settings, target = request.settings, request.target
    loosened = ("layers_per_ipu", "recompute") if layout.order else ("layers_per_phase", "offload")
    for setting in (*loosened, "data_parallel"):
        if getattr(settings, setting) != "auto":
            yield {setting: "auto"}
    if target.backend == "popxl" and not request.memory(layout).usages()[0].excess:
        # Only Streaming Memory is full, and larger phases store fewer activations there.
        yield from ({"layers_per_phase": layers} for layers in (2, 3, 4))
    if layout.order == "afab":
        yield {"pipeline_order": "1f1b"}
    if layout.order and len(settings.available_memory_proportion) > 1:
        yield {"available_memory_proportion": (min(settings.available_memory_proportion),)}
    size = settings.micro_batch_size
    while size > 1:
        size //= 2
        yield {"micro_batch_size": size}
    if target.backend == "popxl" and target.ipu.io_tiles:
        yield {"io_tiles": 0}
    if target.is_ipu and target.precision == "float32":
        yield {"precision": "float16"}
    # PopXL has no LSTM.
    if layout.order and not (target.is_ipu and request.costs.recurrent):
        phased = {"backend": "popxl"} if target.is_ipu else {}
        yield {**phased, "schedule": "phased"}
    if target.is_ipu:
        bow = settings.target.startswith("bow")
        for name, devices in NAMED_SYSTEMS.items():
            if devices > target.devices and name.startswith("bow") == bow:
                yield {"target": name}


def _merged(steps: list[Changes]) -> Changes:
    return {setting: value for step in steps for setting, value in step.items()}


def _fitting(request: Request, changes: Changes) -> Layout | None:
    io_tiles = changes.get("io_tiles", request.target.ipu.io_tiles)
    target = dataclasses.replace(
        request.target,
        ipu=dataclasses.replace(request.target.ipu, io_tiles=io_tiles),
        backend=changes.get("backend", request.target.backend),
        precision=changes.get("precision", request.target.precision),
        devices=NAMED_SYSTEMS.get(changes.get("target", ""), request.target.devices),
    )
    settings = dataclasses.replace(request.settings, **changes)
    try:
        layout, fits = choose_layout(dataclasses.replace(request, target=target, settings=settings))
    except UserError:
        return None
    return layout if fits else None


def _spelled_out(request: Request, changes: Changes) -> Changes:
    """Replace each `auto` with what it stands for, where that value fits too."""
    layout = _fitting(request, changes)
    assert layout is not None
    values = {
        SPLITS[layout.schedule]: layout.split,
        "recompute": layout.recompute,
        "data_parallel": layout.batch.replicas,
        **({} if layout.offload == "none" else {"offload": layout.offload}),
    }
    spelled = {setting: values.get(setting, value) for setting, value in changes.items()}
    return spelled if _fitting(request, spelled) else changes
