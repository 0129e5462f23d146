"""Tells the console, log.jsonl and Weights & Biases about each update."""

from __future__ import annotations

from typing import Any, Mapping

from ipu_lm.config.files import preset_names
from ipu_lm.core.console import format_figures, logger, progress_bar
from ipu_lm.training.loop import StepResult
from ipu_lm.training.run_folder import RunFolder
from ipu_lm.training.tracking import Tracker

LOG = "log.jsonl"
_UPDATES_BEFORE_FORECAST = 2
_LONG_RUN_HOURS = 1.5
_OPTIONAL_SCALARS = ("grad_norm", "loss_scale")
_SMALLER_PRESETS = ("base", "tiny", "demo")


def quicker_run(task_name: str, preset: str) -> str:
    """What to try instead of a long run: the first of the task's smaller presets."""
    first = {"large": 0, "tiny": 2, "demo": 3}.get(preset, 1)
    smaller = [name for name in _SMALLER_PRESETS[first:] if name in preset_names(task_name)]
    return f"--config {smaller[0]}, or fewer --steps" if smaller else "fewer --steps"


class Reporter:
    """It reports inside `with`."""

    def __init__(
        self, folder: RunFolder, tracker: Tracker, steps: range, log_steps: int, quicker: str
    ) -> None:
        """`quicker` is the advice to give if the run turns out to be long."""
        self._folder, self._tracker, self._steps = folder, tracker, steps
        self._log_steps, self._quicker = log_steps, quicker

    def __enter__(self) -> None:
        self._folder.rewind_log(LOG, self._steps.start)
        self._bar = progress_bar("Training", self._steps.stop, "step", self._steps.start)

    def __exit__(self, *exception: object) -> None:
        self._bar.close()

    def report(self, update: StepResult, figures: Mapping[str, float]) -> None:
        """`figures` are the task's own."""
        speed = update.samples_per_second
        record: dict[str, Any] = {
            "step": update.step,
            "loss": update.loss,
            "learning_rate": update.learning_rate,
            **{
                name: float(update.outputs[name])
                for name in _OPTIONAL_SCALARS
                if name in update.outputs
            },
            "samples_per_second": speed,
            "samples": update.fed.samples,
            "seconds": update.seconds,
            "waiting_seconds": update.waiting_seconds,
            "skipped": update.skipped,
            **figures,
        }
        self._folder.append_log(LOG, record)
        self._tracker.log(
            {"Loss": update.loss, "LR": update.learning_rate, "Throughput": speed, **figures},
            update.step,
        )
        if update.step % self._log_steps == 0 or update.step == self._steps.stop:
            logger.info(
                f"Step: {update.step} Loss: {update.loss:5.3f} Duration: {update.seconds:6.4f} s "
                f"throughput: {speed:6.1f} samples/sec {format_figures(figures)}"
            )
        if update.step == self._steps.start + _UPDATES_BEFORE_FORECAST:
            self._forecast(update)
        self._bar.update()

    def _forecast(self, update: StepResult) -> None:
        hours = (self._steps.stop - update.step) * update.seconds / 3600
        if hours >= _LONG_RUN_HOURS:
            logger.warning(
                f"At this speed, training will take about {hours:.1f} hours more. The same command "
                f"resumes it from its last checkpoint. For a quicker run, try {self._quicker}"
            )
