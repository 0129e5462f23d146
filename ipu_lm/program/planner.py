"""Chooses the Program for a graph and a target or, if none fits, settings with which one would."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, Callable, Hashable, Iterator, Mapping, Sequence

from graphs import Graph
from graphs.capture.recording import CaptureError
from graphs.capture.sliced_graph import SlicedGraph, vocabulary_size
from ipu_lm.core.errors import UserError
from ipu_lm.program.checker import check_program
from ipu_lm.program.costs import GraphCosts
from ipu_lm.program.layouts import Request, flag, other_backends, phase_layouts, pipeline_layouts
from ipu_lm.program.memory import format_bytes
from ipu_lm.program.optimizer import Optimizer
from ipu_lm.program.plan import Candidate, Plan
from ipu_lm.program.program import DynamicScaling, Layout, Program, counted
from ipu_lm.program.schedules import schedule
from ipu_lm.program.settings import IMPLIED_SCHEDULES, SPLITS, ExecutionSettings
from ipu_lm.program.target import BACKENDS, NAMED_SYSTEMS, BackendSpec, Target

Changes = Mapping[str, Any]

_LARGEST_GROWN = 64  # rows; more gain a GPU little
_ORDERS = ("1f1b", "interleaved", "zero_bubble")  # that a plan compares; afab is never faster
_PLACEMENT = (*IMPLIED_SCHEDULES, "data_parallel", "offload")
_SLICES = (4, 8, 16, 32, 64)  # what `auto` tries
_LAMB = "LAMB scales each table's step as a whole"
_SMALL_VOCABULARY = 4096  # A table of fewer rows is no larger than a layer's matrices.


def plan_program(
    graph: Graph,
    target: Target,
    settings: ExecutionSettings,
    *,
    rows: int,
    outputs: Sequence[str] = ("loss",),
    optimizer: Optimizer | None = None,
) -> Program:
    """Plan as `make_plan` does, and return only the program. Raise if it doesn't fit."""
    plan = make_plan(graph, target, settings, rows=rows, outputs=outputs, optimizer=optimizer)
    return fitting_program(plan)


def fitting_program(plan: Plan) -> Program:
    if plan.problem:
        raise UserError(plan.problem)
    return plan.program


def make_plan(
    graph: Graph,
    target: Target,
    settings: ExecutionSettings,
    *,
    rows: int,
    outputs: Sequence[str] = ("loss",),
    optimizer: Optimizer | None = None,
) -> Plan:
    """Resolve every `auto` for steps of up to `rows` rows. With no optimiser it only infers.

    Impossible settings raise UserError. If nothing fits, the plan is the one that comes nearest.
    """
    if optimizer:
        target.spec.check_optimizer(optimizer)
    measured: dict[Hashable, Any] = {}

    @functools.lru_cache(maxsize=None)
    def costs_with(slices: int) -> GraphCosts:
        sliced = with_slices(graph, slices, outputs, optimizer)
        return GraphCosts(sliced, measured, target.spec.memory.has_kernels)

    request = Request(costs_with, target, settings, rows, optimizer)
    layout, fits = _choose_layout(request)
    if fits and _grows(request):
        layout = _with_larger_micro_batches(request, layout)
    dynamic = DynamicScaling(
        settings.incr_every_n_steps,
        settings.decr_every_n_nan_or_inf,
        settings.incr_ratio,
        settings.decr_ratio,
    )
    program = Program(
        **vars(layout),
        devices=schedule(layout),
        outputs=tuple(outputs),
        loss_scaling=settings.loss_scaling,
        dynamic_scaling=dynamic if settings.dynamic_loss_scaling else None,
    )
    costs = costs_with(layout.vocabulary_slices)
    check_program(program, costs.graph)
    problem = None if fits else _explain_misfit(request, layout)
    return Plan(program, target, costs, problem, lambda: _other_schedules(request, layout))


def with_slices(
    graph: Graph, slices: int, outputs: Sequence[str], optimizer: Optimizer | None
) -> Graph:
    """The graph that runs when a program cuts its vocabulary into so many slices."""
    if slices == 1:
        return graph
    asked = flag("vocabulary_slices", slices)
    if slices > vocabulary_size(graph):
        raise UserError(f"{asked} needs an nn.Embedding with at least as many rows; use auto")
    if optimizer and optimizer.name == "lamb":
        raise UserError(f"{asked} would change what is learned: {_LAMB}; use auto")
    try:
        return SlicedGraph(
            graph, slices, dict.fromkeys([*outputs, *(["loss"] if optimizer else [])])
        )
    except CaptureError as error:
        raise UserError(f"{asked} cannot cut {error.place}, as {error.reason}; use auto") from error


def check_rates(
    target: Target, program: Program, steps: range, rate: Callable[[int], float]
) -> None:
    """Refuse updates that a back end with `one_rate_per_call` cannot make."""
    per_call = program.batch.device_iterations
    if not target.spec.one_rate_per_call or per_call == 1:
        return
    others = other_backends(target.spec, lambda spec: not spec.one_rate_per_call)
    ways_out = f"--device_iterations 1, or {others}"
    for first in steps[::per_call]:
        if len(set(map(rate, range(first, min(first + per_call, steps.stop))))) > 1:
            raise UserError(
                f"{target.backend} has one learning rate for all {per_call} updates of a call, "
                f"but this rate varies; use a constant rate with no warm-up, {ways_out}"
            )
    if len(steps) % per_call:
        whole = steps.stop + -len(steps) % per_call
        raise UserError(
            f"{target.backend} makes exactly {per_call} updates a call, so it cannot make "
            f"{counted(len(steps), 'update')}; use --steps {whole}, {ways_out}"
        )


def _check_execution(target: Target, settings: ExecutionSettings) -> None:
    """Refuse settings that contradict each other, or that the back end cannot honour."""
    spec, implied = target.spec, settings.implied_schedules()
    chosen = settings.schedule_on(spec.name)
    if len(implied) == 1 and chosen not in implied:
        ((asked, setting),) = implied.items()
        if settings.schedule != "auto":
            raise UserError(
                f"--{setting} splits the {asked} schedule, but --schedule is {chosen}; "
                f"use --{SPLITS[chosen]}, or --schedule auto"
            )
        chosen = asked
    if chosen not in spec.schedules:
        others = other_backends(spec, lambda other: chosen in other.schedules)
        raise UserError(f"{spec.name} doesn't run the {chosen} schedule; use {others}")
    if settings.schedule == "auto" and len(implied) > 1 and len(spec.schedules) > 1:
        raise UserError(
            f"--{implied['phased']} and --{implied['pipelined']} are both set; "
            "choose with --schedule phased or --schedule pipelined"
        )

    def require(feature: str, remedy: str, has: Callable[[BackendSpec], bool]) -> None:
        if not has(spec):
            others = other_backends(spec, has)
            raise UserError(f"{spec.name} has no {feature}; use {remedy}, or {others}")

    half = f"--precision {spec.precisions[-1]}"
    require(target.precision, half, lambda each: target.precision in each.precisions)
    if settings.dynamic_loss_scaling:
        remedy = "--dynamic_loss_scaling False"
        require("dynamic loss scaling", remedy, lambda each: each.reads("dynamic_loss_scaling"))
    if settings.offload == "disk":
        require("offload to disk", "--offload auto", lambda each: each.offloads_to("disk"))
    if chosen == "pipelined" and spec.lockstep and settings.pipeline_order != "1f1b":
        others = other_backends(spec, lambda each: chosen in each.schedules and not each.lockstep)
        raise UserError(
            f"{spec.name} has no {settings.pipeline_order} order, since its compiler orders a "
            f"pipeline's work itself; use --pipeline_order 1f1b, or {others}"
        )
    if chosen == "pipelined" and settings.offload not in ("auto", *spec.schedules[chosen]):
        raise UserError(
            f"--offload {settings.offload} moves idle phases, and a pipeline has none; "
            "use --schedule phased, or --offload auto"
        )
    spec.check_target(target)


def _choose_layout(request: Request) -> tuple[Layout, bool]:
    """The fastest layout that fits, or else the one that comes nearest; and whether it fits."""
    _check_execution(request.target, request.settings)
    asked = request.settings.vocabulary_slices
    excess, layout = _nearest(dataclasses.replace(request, slices=1 if asked == "auto" else asked))
    for slices in _SLICES if asked == "auto" and _has_large_vocabulary(request) else ():
        if not excess:
            break
        try:
            less, sliced = _nearest(dataclasses.replace(request, slices=slices))
        except UserError:
            break
        if less > 0.9 * excess:  # Something else is too large, since more slices gain ever less.
            break
        excess, layout = less, sliced
    return layout, not excess


def _with_larger_micro_batches(request: Request, layout: Layout) -> Layout:
    """Double a phased micro-batch while nothing else must change. A GPU idles on small ones."""
    while not layout.order and layout.batch.micro_batches > 1:
        size = 2 * layout.batch.micro_batch_size
        settings = dataclasses.replace(request.settings, micro_batch_size=size)
        larger = dataclasses.replace(
            layout, batch=dataclasses.replace(request, settings=settings).batch(1)
        )
        if size > _LARGEST_GROWN or request.memory(larger).worst().excess:
            break
        layout = larger
    return layout


def _other_schedules(request: Request, chosen: Layout) -> Iterator[Candidate]:
    """The best layout of each other schedule and order that fits on the same devices."""
    target, costs = request.target, request.costs
    for spec in BACKENDS.values():
        can_run = spec.runs_recurrent_layers or not costs.recurrent
        if spec.device != target.spec.device or not can_run:
            continue
        orders = _ORDERS if request.optimizer and not spec.lockstep else _ORDERS[:1]
        for name in spec.schedules:
            for order in orders if name == "pipelined" else _ORDERS[:1]:
                changes = {"backend": spec.name, "schedule": name, "pipeline_order": order}
                if name != chosen.schedule:
                    changes.update(dict.fromkeys(_PLACEMENT, "auto"))
                elif spec is target.spec and chosen.order in (None, "lockstep", order):
                    continue
                layout = _fitting(request, changes)
                if layout and (layout.depth > 1 or not layout.order or spec.lockstep):
                    if not layout.order and _grows(request):
                        layout = _with_larger_micro_batches(request, layout)
                    there = dataclasses.replace(target, backend=spec.name)
                    yield Candidate(layout, there, request.costs_with(layout.vocabulary_slices))


def _grows(request: Request) -> bool:
    return request.settings.grow_micro_batches and request.target.spec.reads("grow_micro_batches")


def _has_large_vocabulary(request: Request) -> bool:
    return vocabulary_size(request.costs.graph) > _SMALL_VOCABULARY


def _nearest(request: Request) -> tuple[int, Layout]:
    """The first layout that fits or else the nearest, after the bytes by which it overflows."""
    pipelined = request.settings.schedule_on(request.target.backend) == "pipelined"
    misfits = []
    for layout in pipeline_layouts(request) if pipelined else phase_layouts(request):
        misfits.append((request.memory(layout).worst().excess, layout))
        if not misfits[-1][0]:
            break
    return min(misfits, key=lambda misfit: misfit[0])


def _explain_misfit(request: Request, layout: Layout) -> str:
    """One line: what overflows, and flags that have been planned and found to fit."""
    worst = request.memory(layout).worst()
    problem = (
        f"{worst.place} needs an estimated {format_bytes(worst.total)} "
        f"but has {format_bytes(worst.total - worst.excess)}"
    )
    changes = _remedy(request, layout)
    if request.optimizer and request.optimizer.name == "lamb" and _has_large_vocabulary(request):
        problem += f" (the vocabulary is not sliced, since {_LAMB})"
    if not changes:
        return f"{problem}; no execution setting helps, so use shorter rows or a smaller model"
    return f"{problem}; it would fit with {' '.join(flag(*change) for change in changes.items())}"


def _remedy(request: Request, layout: Layout) -> Changes:
    """Find changes to the settings that make a layout fit: one if possible, or else a few."""
    # Otherwise, making the split automatic could also change the schedule that it implied.
    named: Changes = {"schedule": layout.schedule}
    settings = dataclasses.replace(request.settings, **named)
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
    spec = target.spec
    for_pipelines = ("layers_per_ipu", "pipeline_stages", "recompute")
    loosened = for_pipelines if layout.order else ("layers_per_phase", "offload")
    for setting in (*loosened, "vocabulary_slices", "data_parallel"):
        if getattr(settings, setting) != "auto":
            yield {setting: "auto"}
    if (
        not layout.order
        and spec.memory.store_size
        and not request.memory(layout).usages()[0].excess
    ):
        # Only the store is full, and larger phases store fewer activations there.
        yield from ({"layers_per_phase": layers} for layers in (2, 3, 4))
    if layout.order and settings.pipeline_order != "1f1b":
        yield {"pipeline_order": "1f1b"}
    if layout.order and len(settings.available_memory_proportion) > 1:
        yield {"available_memory_proportion": (min(settings.available_memory_proportion),)}
    size = settings.micro_batch_size
    while size > 1:
        size //= 2
        yield {"micro_batch_size": size}
    if spec.reads("io_tiles") and target.ipu.io_tiles:
        yield {"io_tiles": 0}
    if not spec.memory.master_weights and target.precision == "float32":
        yield {"precision": "float16"}
    for other in spec.alternatives(lambda each: "phased" in each.schedules) if layout.order else ():
        can_run = other.runs_recurrent_layers or not request.costs.recurrent
        if other.device == spec.device and can_run:
            yield {**({} if other is spec else {"backend": other.name}), "schedule": "phased"}
    if spec.reads("target"):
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
        if request.optimizer:
            target.spec.check_optimizer(request.optimizer)
        layout, fits = _choose_layout(
            dataclasses.replace(request, target=target, settings=settings)
        )
    except UserError:
        return None
    return layout if fits else None


def _spelled_out(request: Request, changes: Changes) -> Changes:
    """Replace each `auto` with what it stands for, where that value fits too."""
    layout = _fitting(request, changes)
    assert layout is not None
    values = {
        SPLITS[layout.schedule]: layout.split,
        "pipeline_stages": layout.depth,
        "vocabulary_slices": layout.vocabulary_slices,
        "recompute": layout.recompute,
        "data_parallel": layout.batch.replicas,
        **({} if layout.offload == "none" else {"offload": layout.offload}),
    }
    spelled = {setting: values.get(setting, value) for setting, value in changes.items()}
    return spelled if _fitting(request, spelled) else changes
