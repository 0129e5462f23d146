"""Weights & Biases, which never prompts and never stops a run."""

from __future__ import annotations

import dataclasses
import inspect
import os
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Iterator, Mapping

from ipu_lm.training.console import logger
from ipu_lm.training.settings import RunSettings

DEFAULT_PROJECT = "ipu-lm"


class Tracker:
    """Does nothing until started, nor after a failure."""

    def __init__(self) -> None:
        self._run: Any = None
        self.run_id: str | None = None

    def start(self, settings: RunSettings, folder: Path, run_id: str | None) -> None:
        with self._giving_up_on_failure():
            import wandb

            if not (is_offline(wandb) or is_logged_in(wandb)):
                logger.info("Not reporting to Weights & Biases: no login (see `wandb login`)")
                return
            self._run = wandb.init(
                project=os.environ.get("WANDB_PROJECT", DEFAULT_PROJECT),
                name=os.environ.get("WANDB_NAME", folder.resolve().name),
                dir=str(folder.resolve()),
                config=dataclasses.asdict(settings),
                id=run_id,
                resume="allow" if run_id else None,
            )
            self.run_id = self._run.id

    def log(self, values: Mapping[str, float], step: int) -> None:
        if self._run:
            with self._giving_up_on_failure():
                self._run.log(dict(values), step=step)

    def summarise(self, metrics: Mapping[str, float]) -> None:
        if self._run:
            with self._giving_up_on_failure():
                self._run.summary.update(dict(metrics))

    def upload(self, folder: Path, name: str, kind: str) -> bool:
        """Whether the folder was handed over, as an artifact."""
        if self._run:
            with self._giving_up_on_failure():
                import wandb

                artifact = wandb.Artifact(name, type=kind)
                artifact.add_dir(str(folder))
                self._run.log_artifact(artifact)
        return self._run is not None

    def __enter__(self) -> Tracker:
        return self

    def __exit__(self, error_type: object, *details: object) -> None:
        if self._run:
            with self._giving_up_on_failure():
                self._run.finish(exit_code=1 if error_type else 0)

    @contextmanager
    def _giving_up_on_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._run = None
            logger.warning(f"Going on without Weights & Biases, which failed: {error}")


def is_offline(wandb: Any) -> bool:
    return wandb.setup().settings.mode in ("offline", "dryrun", "disabled")


def is_logged_in(wandb: Any) -> bool:
    # The last release for Python 3.8 has no `prompt`, and later ones deprecate `wandb.api`.
    if "prompt" in inspect.signature(wandb.login).parameters:
        return bool(wandb.login(prompt=False, verify=False))
    return bool(wandb.api.api_key)
