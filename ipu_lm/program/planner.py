"""From a graph, a target and settings to a Program."""

from __future__ import annotations

from typing import Sequence

from graphs import Graph
from ipu_lm.core.errors import UserError
from ipu_lm.program.checker import check_program
from ipu_lm.program.costs import GraphCosts
from ipu_lm.program.limits import check_optimizer
from ipu_lm.program.loss_scale import DynamicScaling
from ipu_lm.program.optimizer import Optimizer
from ipu_lm.program.plan import Plan
from ipu_lm.program.program import Program, make_blocks
from ipu_lm.program.request import Request
from ipu_lm.program.search import choose_layout, explain_misfit
from ipu_lm.program.settings import ExecutionSettings
from ipu_lm.program.target import Target


def plan_program(
    graph: Graph,
    target: Target,
    settings: ExecutionSettings,
    *,
    rows: int,
    outputs: Sequence[str] = ("loss",),
    optimizer: Optimizer | None = None,
) -> Program:
    """For a caller that wants only the program to run."""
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
        check_optimizer(target, optimizer)
    moments = len(optimizer.moments) if optimizer else 0
    request = Request(GraphCosts(graph), target, settings, rows, optimizer is not None, moments)
    layout, fits = choose_layout(request)
    dynamic = DynamicScaling(
        settings.incr_every_n_steps,
        settings.decr_every_n_nan_or_inf,
        settings.incr_ratio,
        settings.decr_ratio,
    )
    program = Program(
        schedule=layout.schedule,
        blocks=make_blocks(graph, [len(block) for block in layout.blocks], layout.placement),
        devices=layout.instructions(),
        batch=layout.batch,
        outputs=tuple(outputs),
        optimizer=optimizer,
        offload=layout.offload,
        loss_scaling=settings.loss_scaling,
        dynamic_scaling=dynamic if settings.dynamic_loss_scaling else None,
        order=layout.order,
        recompute=layout.recompute,
    )
    check_program(program, graph)
    problem = None if fits else explain_misfit(request, layout)
    return Plan(program, target, request.costs, layout, problem)
