"""From a graph, a target and settings to a Program."""

from __future__ import annotations

import math
from typing import Sequence

from graphs import Graph
from ipu_lm.program.instructions import Instruction
from ipu_lm.program.loss_scale import DynamicScaling
from ipu_lm.program.optimizer import Optimizer
from ipu_lm.program.phased import phased_instructions
from ipu_lm.program.pipelined import Clock, pipelined_instructions
from ipu_lm.program.program import Batch, Program, make_blocks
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
    """Resolve every `auto` for steps of up to `rows` rows. With no optimiser it only infers."""
    layers = len(graph.stage_names) - 2
    pipelined = settings.schedule == "pipelined" or target.backend == "poptorch"
    pipelined |= settings.schedule == "auto" and settings.layers_per_ipu != "auto"
    split = settings.layers_per_ipu if pipelined else settings.layers_per_phase
    if split == "auto":
        sizes = [1] * (layers + 2) if target.is_ipu else [layers + 2]
        counts = [layers // 2, layers - layers // 2]
    else:
        counts = (
            [min(split, layers - start) for start in range(0, layers, split)]
            if isinstance(split, int)
            else list(split)
        )
        sizes = [layers + 2] if len(counts) == 1 else [1, *counts, 1]
    placement = [0] * len(sizes)
    if pipelined:
        sizes, placement = list(counts), list(range(len(counts)))
        sizes[0] += 1
        tied = set(graph.stage_parameters(0).values()) & set(
            graph.stage_parameters(layers + 1).values()
        )
        if tied and target.backend == "poptorch" and len(counts) > 1:
            sizes, placement = [*sizes, 1], [*placement, 0]
        else:
            sizes[-1] += 1
    fill = max(1, target.devices // (max(placement) + 1))
    replicas = fill if settings.data_parallel == "auto" else settings.data_parallel
    micro_batches = math.ceil(rows / (replicas * settings.micro_batch_size))
    training = optimizer is not None
    devices: tuple[tuple[Instruction, ...], ...] = (phased_instructions(len(sizes), training),)
    if pipelined:
        order: str = settings.pipeline_order
        if target.backend == "poptorch":
            order = "lockstep"
            micro_batches = max(micro_batches, 2 * len(sizes) - 1 if training else len(sizes))
        recompute = target.is_ipu if settings.recompute == "auto" else settings.recompute
        clock = Clock(order, len(sizes), micro_batches)
        devices = pipelined_instructions(placement, clock, training, recompute)
    offload = "ram" if target.backend == "popxl" else "none"
    dynamic = DynamicScaling(
        settings.incr_every_n_steps,
        settings.decr_every_n_nan_or_inf,
        settings.incr_ratio,
        settings.decr_ratio,
    )
    return Program(
        schedule="pipelined" if pipelined else "phased",
        blocks=make_blocks(graph, sizes, placement),
        devices=devices,
        batch=Batch(settings.micro_batch_size, micro_batches, replicas, settings.device_iterations),
        outputs=tuple(outputs),
        optimizer=optimizer,
        offload=offload if settings.offload == "auto" else settings.offload,
        loss_scaling=settings.loss_scaling,
        dynamic_scaling=dynamic if settings.dynamic_loss_scaling else None,
    )
