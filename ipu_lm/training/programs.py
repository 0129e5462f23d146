"""A task's training and inference programs, for the run's target and settings."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Sequence

from ipu_lm.backends.poptorch.limits import check_optimizer
from ipu_lm.data.feed import Feed
from ipu_lm.errors import UserError
from ipu_lm.program.plan import Plan, describe_plan
from ipu_lm.program.planner import plan_program
from ipu_lm.program.program import Program
from ipu_lm.program.target import Target
from ipu_lm.training.console import logger
from ipu_lm.training.inference import plan_inference
from ipu_lm.training.settings import RunSettings
from ipu_lm.training.task import Task


@dataclass(frozen=True)
class Programs:
    task: Task
    settings: RunSettings
    target: Target

    def check_placement(self) -> None:
        """Refuse an impossible one now, before any data is read."""
        if self.settings.actions.do_train:
            self._training(rows=1, must_fit=False)
            if self.target.backend == "poptorch":
                check_optimizer(self.settings.optimizer)
        else:
            self.inference(())

    def training(self, feed: Feed, total_steps: int) -> Program:
        rows, needed = self.settings.execution.rows_per_step, feed.most_rows(total_steps)
        if rows != "auto" and rows < needed:
            raise UserError(f"--rows_per_step is {rows}, but the fullest step needs {needed}")
        program = self._training(needed if rows == "auto" else rows)
        batch = self.task.describe_batch(self.settings.training.global_batch_size)
        logger.info(
            f"Batch: {batch} in up to {needed} rows, "
            f"with room for {program.batch}; {total_steps} updates"
        )
        size = sum(parameter.numel() for parameter in self.task.graph.parameters())
        logger.info(f"Model: {len(self.task.graph.stages) - 2} layers, {size:,} parameters")
        blocks = ", ".join(block.name for block in program.blocks)
        logger.info(f"Schedule: {program.schedule} ({blocks}); offload: {program.offload}")
        return program

    def inference(self, outputs: Sequence[str], must_fit: bool = True) -> Program:
        graph, execution = self.task.graph, self.settings.execution
        return plan_inference(graph, self.target, execution, outputs, must_fit)

    def plan(self) -> Plan:
        if not self.settings.actions.do_train:
            return describe_plan(self.task.graph, self.inference((), must_fit=False), self.target)
        rows = self.settings.execution.rows_per_step
        if rows == "auto":
            rows = self.task.most_rows(self.settings.training.global_batch_size)
            logger.info(f"Planning for {rows} rows, one example in each; see --rows_per_step")
        return describe_plan(self.task.graph, self._training(rows, must_fit=False), self.target)

    def show_plan(self, picture: Path) -> None:
        plan = self.plan()
        print(plan)
        plan.draw(picture)
        print(f"Timeline: {picture}")
        if plan.problem:
            raise UserError("this plan is not expected to fit")

    def _training(self, rows: int, must_fit: bool = True) -> Program:
        return plan_program(
            self.task.graph,
            self.target,
            self.settings.execution,
            rows=rows,
            outputs=self.task.training_outputs,
            optimizer=self.settings.optimizer,
            must_fit=must_fit,
        )
