"""A task's training and inference programs, for the run's target and settings."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Sequence

from ipu_lm.core.console import logger
from ipu_lm.core.errors import UserError
from ipu_lm.data.feed import Feed
from ipu_lm.program.plan import Plan
from ipu_lm.program.planner import check_rates, fitting_program, make_plan
from ipu_lm.program.program import Program
from ipu_lm.program.target import Target
from ipu_lm.training.inference import inference_rows, plan_inference
from ipu_lm.training.rates import learning_rate
from ipu_lm.training.settings import RunSettings
from ipu_lm.training.task import Task

_PRESUMED_CALLS = 1000  # to the device, in a run whose length only its data can tell


@dataclass(frozen=True)
class Programs:
    task: Task
    settings: RunSettings
    target: Target

    def check_settings(self) -> None:
        """Refuse impossible ones now, before any data is read."""
        if self.settings.actions.do_train:
            self._training_plan(rows=1)
        else:
            self.inference(())

    def training(self, feed: Feed, total_steps: int) -> Program:
        rows, needed = self.settings.execution.rows_per_step, feed.most_rows(total_steps)
        if rows != "auto" and rows < needed:
            needed = feed.most_rows(total_steps, exactly=True)
        if rows != "auto" and rows < needed:
            raise UserError(f"--rows_per_step is {rows}, but a step may need {needed}")
        program = fitting_program(self._training_plan(needed if rows == "auto" else rows))
        batch = self.task.describe_batch(self.settings.training.global_batch_size)
        logger.info(
            f"Batch: {batch} in up to {needed} rows, "
            f"with room for {program.batch}; {total_steps} updates"
        )
        size = sum(parameter.numel() for parameter in self.task.graph.parameters())
        logger.info(f"Model: {len(self.task.graph.stages)} stage(s), {size:,} parameters")
        blocks = ", ".join(block.name for block in program.blocks)
        logger.info(f"Schedule: {program.schedule} ({blocks}); offload: {program.offload}")
        return program

    def inference(self, outputs: Sequence[str]) -> Program:
        return plan_inference(self.task.graph, self.target, self.settings.execution, outputs)

    def plan(self) -> Plan:
        """What `--plan` shows, which is found without reading any data."""
        settings, execution = self.settings, self.settings.execution
        if not settings.actions.do_train:
            rows = inference_rows(execution)
            return make_plan(self.task.graph, self.target, execution, rows=rows, outputs=())
        if execution.rows_per_step == "auto":
            rows = self.task.rows_to_plan_for(settings.training.global_batch_size)
            logger.info(f"Planning for {rows} rows, one example in each; see --rows_per_step")
        else:
            rows = execution.rows_per_step
        plan = self._training_plan(rows)
        if not settings.training.resume_from:  # which may start anywhere in the rate's schedule
            total = settings.training.steps or _PRESUMED_CALLS * execution.device_iterations
            rate = partial(learning_rate, settings.learning_rate, total_steps=total)
            check_rates(self.target, plan.program, range(total), rate)
        return plan

    def _training_plan(self, rows: int) -> Plan:
        return make_plan(
            self.task.graph,
            self.target,
            self.settings.execution,
            rows=rows,
            outputs=self.task.training_outputs,
            optimizer=self.settings.optimizer,
        )
