"""Whole runs through the public API, for the scores that they reach."""

from __future__ import annotations

import json
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable

QUIET = {"backend": "cpu", "log_level": "warning", "wandb": False}


@dataclass(frozen=True)
class Run:
    metrics: dict[str, float]
    validations: list[dict[str, float]]
    cpu_minutes: float


def run_once(task: Callable[..., Any], preset: str, **flags: Any) -> Run:
    """`task` is such as `ipu_lm.squad`. Nothing of the run is kept, or sent anywhere."""
    with tempfile.TemporaryDirectory() as folder:
        began = time.process_time()
        metrics = task(preset, output_dir=folder, **QUIET, **flags).metrics
        minutes = (time.process_time() - began) / 60
        log = Path(folder, "validation.jsonl")
        lines = log.read_text().splitlines() if log.exists() else []
        return Run(metrics, [json.loads(line) for line in lines], minutes)
