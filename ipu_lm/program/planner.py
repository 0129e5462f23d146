"""From a graph, a target and settings to a Program."""

from __future__ import annotations

from typing import Sequence

from graphs import Graph
from ipu_lm.errors import UserError
from ipu_lm.program.checker import check_program
from ipu_lm.program.costs import GraphCosts
from ipu_lm.program.loss_scale import DynamicScaling
from ipu_lm.program.optimizer import Optimizer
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
    must_fit: bool = True,
) -> Program:
    """Resolve every `auto` for steps of up to `rows` rows. With no optimiser it only infers.

    Impossible settings raise UserError. So does a program that is estimated not to fit, unless
    `must_fit` is false: then the nearest one is returned, with the message as its `problem`.
    """
    moments = len(optimizer.moments) if optimizer else 0
    request = Request(GraphCosts(graph), target, settings, rows, optimizer is not None, moments)
    layout, fits = choose_layout(request)
    problem = None if fits else explain_misfit(request, layout)
    if problem and must_fit:
        raise UserError(problem)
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
        problem=problem,
    )
    check_program(program, graph)
    return program
