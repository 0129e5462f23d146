"""`ipu_lm.plan`: how a graph or a built-in task would run, without running it."""

from __future__ import annotations

from typing import Any

from graphs import Graph
from ipu_lm.api.adapter import check_outputs, for_training
from ipu_lm.api.settings import graph_settings
from ipu_lm.backends.session import open_target
from ipu_lm.core.errors import UserError
from ipu_lm.program.plan import Plan
from ipu_lm.program.planner import make_plan
from ipu_lm.tasks.catalogue import find_task
from ipu_lm.training.run import plan_without_data

_CHANGE_NO_PLAN = (
    "learning_rate",
    "on_step",
    "shuffle",
    "validation",
    "metric",
    "greater_is_better",
)


def plan(model: Graph | str, **settings: Any) -> Plan:
    """Plan the training of a graph, or of the built-in task of this name.

    It takes the settings that `train` or the task takes, and reads no data or weights. With a
    `target`, such as "pod16", it needs neither IPUs nor the SDK.
    """
    if isinstance(model, str):
        task = find_task(model)
        run = task.settings(settings.pop("config", None), {**settings, "plan": True})
        with open_target(run.execution, only_planning=True) as target:
            return plan_without_data(task.make_task(run), run, target)
    outputs = settings.pop("outputs", ())
    chosen = graph_settings({k: v for k, v in settings.items() if k not in _CHANGE_NO_PLAN}, 0.0)
    graph = for_training(model)
    check_outputs(model, outputs)
    graph.keep_outputs(["loss", *outputs])
    rows, needed = chosen.execution.rows_per_step, chosen.training.global_batch_size
    if rows != "auto" and rows < needed:
        raise UserError(f"rows_per_step is {rows}, but global_batch_size is {needed}")
    with open_target(chosen.execution, only_planning=True) as target:
        return make_plan(
            graph,
            target,
            chosen.execution,
            rows=needed if rows == "auto" else rows,
            outputs=tuple(dict.fromkeys(["loss", *outputs])),
            optimizer=chosen.optimizer,
        )
