"""From a graph, a target and settings to a Program."""

from __future__ import annotations

import math
from typing import Sequence

from graphs import Graph
from ipu_lm.program.loss_scale import DynamicScaling
from ipu_lm.program.optimizer import Optimizer
from ipu_lm.program.phased import phased_instructions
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
    split = settings.layers_per_phase
    if split == "auto":
        sizes = [1] * (layers + 2) if target.is_ipu else [layers + 2]
    else:
        counts = (
            [min(split, layers - start) for start in range(0, layers, split)]
            if isinstance(split, int)
            else list(split)
        )
        sizes = [layers + 2] if len(counts) == 1 else [1, *counts, 1]
    replicas = target.devices if settings.data_parallel == "auto" else settings.data_parallel
    micro_batches = math.ceil(rows / (replicas * settings.micro_batch_size))
    dynamic = DynamicScaling(
        settings.incr_every_n_steps,
        settings.decr_every_n_nan_or_inf,
        settings.incr_ratio,
        settings.decr_ratio,
    )
    return Program(
        schedule="phased",
        blocks=make_blocks(graph, sizes, [0] * len(sizes)),
        devices=(phased_instructions(len(sizes), optimizer is not None),),
        batch=Batch(settings.micro_batch_size, micro_batches, replicas, settings.device_iterations),
        outputs=tuple(outputs),
        optimizer=optimizer,
        offload="none" if settings.offload == "auto" else settings.offload,
        loss_scaling=settings.loss_scaling,
        dynamic_scaling=dynamic if settings.dynamic_loss_scaling else None,
    )
