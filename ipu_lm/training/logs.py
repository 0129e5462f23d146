"""What a run reports, to the console, to its log and to Weights & Biases."""

from __future__ import annotations

import dataclasses
import inspect
import os
import secrets
import sys
from pathlib import Path
from typing import Any, Callable, Mapping

from ipu_lm.core.console import format_figures, logger, progress_bar
from ipu_lm.core.errors import without_secrets
from ipu_lm.core.timeouts import call_with_timeout
from ipu_lm.training.run_folder import LOG, RunRecord
from ipu_lm.training.settings import RunSettings, short_hash
from ipu_lm.training.task import StepResult

DEFAULT_PROJECT = "ipu-lm"
# With no connection, wandb waits for ever to finish a run, and again when Python exits.
PATIENCE_SECONDS = 60.0
_UPLOAD_SECONDS = 3600.0
_PARTING_SECONDS = 1.0
_UPDATES_BEFORE_FORECAST = 2
_LONG_RUN_HOURS = 1.5
_OPTIONAL_SCALARS = ("grad_norm", "loss_scale")


class Reporter:
    """Reports each update from step `first` to `total`, with a progress bar inside `with`."""

    def __init__(
        self,
        record: RunRecord,
        tracker: Tracker,
        first: int,
        total: int | None,
        log_steps: int | None,
        quicker: str,
    ) -> None:
        self._record, self._tracker, self._first, self._total = record, tracker, first, total
        self._log_steps, self._quicker = log_steps, quicker

    def __enter__(self) -> None:
        self._bar = progress_bar("Training", self._total, "step", self._first)

    def __exit__(self, *exception: object) -> None:
        self._bar.close()

    def report(self, update: StepResult, figures: Mapping[str, float]) -> None:
        """Log an update, with the task's own figures."""
        if update.skipped:
            logger.warning(f"Update {update.step} was skipped: its gradient was not finite")
        speed = update.samples_per_second
        line: dict[str, Any] = {
            "step": update.step,
            "loss": update.loss,
            "learning_rate": update.learning_rate,
            **{
                name: float(update.outputs[name])
                for name in _OPTIONAL_SCALARS
                if name in update.outputs
            },
            "samples_per_second": speed,
            "samples": update.batch.samples,
            "seconds": update.seconds,
            "waiting_seconds": update.waiting_seconds,
            "skipped": update.skipped,
            **figures,
        }
        self._record.append_log(LOG, line)
        self._tracker.log(
            {"Loss": update.loss, "LR": update.learning_rate, "Throughput": speed, **figures},
            update.step,
        )
        if self._log_steps and (update.step % self._log_steps == 0 or update.step == self._total):
            logger.info(
                f"Step: {update.step} Loss: {update.loss:5.3f} Duration: {update.seconds:6.4f} s "
                f"throughput: {speed:6.1f} samples/sec {format_figures(figures)}"
            )
        if update.step == self._first + _UPDATES_BEFORE_FORECAST:
            self._forecast(update)
        self._bar.set_postfix(loss=update.loss, refresh=False)
        self._bar.update()

    def _forecast(self, update: StepResult) -> None:
        hours = ((self._total or 0) - update.step) * update.seconds / 3600
        if self._record.path and hours >= _LONG_RUN_HOURS:
            logger.warning(
                f"At this speed, training will take about {hours:.1f} hours more. The same command "
                f"resumes it from its last checkpoint. For a quicker run, try {self._quicker}"
            )


class Tracker:
    """A Weights & Biases run, which never prompts and never stops training.

    It does nothing until it is started, nor after a failure. It leaves the caller's own run alone.
    """

    def __init__(self) -> None:
        self._run: Any = None
        self._first_step = 0
        self._finishing_seconds: float | None = None
        self._run_id: str | None = None
        self._callers_run: Any = None

    def start(self, settings: RunSettings, folder: Path, run_id: str | None) -> str | None:
        """Resume the checkpoint's W&B run or start one, and return its id for checkpoints."""
        self._run_id = run_id
        if not (settings.output.wandb and self._attempt(self._can_report)):
            return run_id
        # wandb would upload the command line, and --on_save may hold a key.
        arguments, sys.argv = sys.argv, sys.argv[:1]
        try:
            self._run = self._attempt(lambda: self._open(settings, folder.resolve()))
        finally:
            sys.argv = arguments
        return self._run_id

    def log(self, values: Mapping[str, float], step: int) -> None:
        # wandb drops the steps that it had before a resume, with a warning for each.
        if self._run and step >= self._first_step:
            self._attempt(lambda: self._run.log(dict(values), step=step))

    def summarise(self, metrics: Mapping[str, float]) -> None:
        if self._run:
            self._attempt(lambda: self._run.summary.update(dict(metrics)))

    def upload(self, folder: Path, name: str, kind: str) -> bool:
        """Upload a folder as an artifact, and return whether Weights & Biases accepted it."""

        def hand_over() -> None:
            import wandb

            artifact = wandb.Artifact(name, type=kind)
            artifact.add_dir(str(folder))
            self._run.log_artifact(artifact)

        self._finishing_seconds = _UPLOAD_SECONDS
        if self._run:
            self._attempt(hand_over, _UPLOAD_SECONDS)
        return self._run is not None

    def __enter__(self) -> Tracker:
        return self

    def __exit__(self, error_type: object, *details: object) -> None:
        if self._run:
            seconds = (
                _PARTING_SECONDS if error_type is KeyboardInterrupt else self._finishing_seconds
            )
            self._attempt(lambda: self._run.finish(exit_code=1 if error_type else 0), seconds)

    def _can_report(self) -> bool:
        import wandb

        self._callers_run = wandb.run or wandb.setup().most_recent_active_run
        if self._callers_run or is_offline(wandb) or is_logged_in(wandb):
            return True
        logger.info("Not reporting to Weights & Biases: no login (see `wandb login`)")
        return False

    def _open(self, settings: RunSettings, folder: Path) -> Any:
        import wandb

        theirs, chosen_id = self._callers_run, os.environ.get("WANDB_RUN_ID")
        beside = {"reinit": "create_new", "mode": theirs.settings.mode} if theirs else {}
        if theirs and theirs.id == chosen_id:
            chosen_id = None
        id_file = folder / "wandb" / f"id-{short_hash(settings)}"
        self._run_id = self._run_id or _first_id(id_file, chosen_id)
        config = dataclasses.asdict(settings)
        del config["actions"]
        run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", DEFAULT_PROJECT),
            name=os.environ.get("WANDB_NAME", folder.name),
            dir=str(folder),
            config=config,
            id=self._run_id,
            resume="allow",
            **beside,
        )
        self._first_step = run.step
        return run

    def _attempt(self, call: Callable[[], Any], seconds: float | None = None) -> Any:
        result = call_with_timeout(seconds or PATIENCE_SECONDS, call)
        if not isinstance(result, Exception):
            return result
        self._run = None
        cause = without_secrets(str(result) or type(result).__name__)
        logger.warning(f"Going on without Weights & Biases, which failed: {cause}")
        if not self._callers_run:  # which this would finish too
            # It begins by cancelling the wait at exit, so it need not end.
            call_with_timeout(_PARTING_SECONDS, lambda: sys.modules["wandb"].teardown())
        return None


def _first_id(path: Path, chosen: str | None) -> str:
    """A new run's id, kept in a file in case the run is killed before its first checkpoint."""
    if not (path.exists() and path.stat().st_size):
        path.parent.mkdir(exist_ok=True)
        path.write_text(chosen or secrets.token_hex(6))
    return path.read_text()


def is_offline(wandb: Any) -> bool:
    return wandb.setup().settings.mode in ("offline", "dryrun", "disabled")


def is_logged_in(wandb: Any) -> bool:
    # The last release for Python 3.8 has no `prompt`, and later ones deprecate `wandb.api`.
    if "prompt" in inspect.signature(wandb.login).parameters:
        return bool(wandb.login(prompt=False, verify=False))
    return bool(wandb.api.api_key)
