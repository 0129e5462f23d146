"""`ipu_lm.plan`: how a graph or a built-in task would run, without running it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Mapping, Sequence

from graphs import Graph
from ipu_lm.api.adapter import check_outputs, for_training
from ipu_lm.api.catalogue import find_task
from ipu_lm.backends.discovery import open_target
from ipu_lm.config.keywords import settings_from
from ipu_lm.core.errors import UserError
from ipu_lm.program.optimizer import Optimizer
from ipu_lm.program.plan import Plan
from ipu_lm.program.planner import make_plan
from ipu_lm.program.settings import ExecutionSettings
from ipu_lm.program.target import Target
from ipu_lm.training.programs import Programs
from ipu_lm.training.settings import TrainingSettings


@dataclass(frozen=True)
class GraphSettings:
    """What `plan` and `train` take for a user's graph."""

    training: TrainingSettings
    optimizer: Optimizer
    execution: ExecutionSettings

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> GraphSettings:
        settings = settings_from(cls, keywords)
        if settings.training.load or settings.training.resume_from:
            raise UserError(
                "load and resume_from are for the built-in tasks; give a graph its weights with "
                "load_state_dict"
            )
        return settings

    def plan(self, model: Graph, target: Target, outputs: Sequence[str]) -> Plan:
        rows, needed = self.execution.rows_per_step, self.training.global_batch_size
        if rows != "auto" and rows < needed:
            raise UserError(f"rows_per_step is {rows}, but global_batch_size is {needed}")
        return make_plan(
            model,
            target,
            self.execution,
            rows=needed if rows == "auto" else rows,
            outputs=tuple(dict.fromkeys(["loss", *outputs])),
            optimizer=self.optimizer,
        )


def plan(model: Graph | str, **settings: Any) -> Plan:
    """Plan the training of a graph, or of the built-in task of this name.

    It takes the settings that `train` or the task takes, and reads no data or weights. With a
    `target`, such as "pod16", it needs neither IPUs nor the SDK.
    """
    if isinstance(model, str):
        task = find_task(model)
        run = task.settings(settings.pop("config", None), settings)
        with open_target(run.execution, only_planning=True) as target:
            return Programs(task.make_task(run), run, target).plan()
    for name in ("learning_rate", "on_step", "shuffle"):  # `train`'s own, which change no plan
        settings.pop(name, None)
    outputs = settings.pop("outputs", ())
    chosen, graph = GraphSettings.of(settings), for_training(model)
    check_outputs(model, outputs)
    with open_target(chosen.execution, only_planning=True) as target:
        return chosen.plan(graph, target, outputs)
