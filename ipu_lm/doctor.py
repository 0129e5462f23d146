"""`ipu-lm doctor`: what this machine has, and whether each back end learns what the CPU does."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import os
import platform
import shutil
import subprocess
import sys
import time
import traceback
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Iterator

import numpy as np
import torch

from graphs.encoder import EncoderConfig
from graphs.span import span_graph
from ipu_lm.backends.sdk import import_sdk
from ipu_lm.backends.session import Session, open_target
from ipu_lm.core.errors import UserError
from ipu_lm.core.state import State
from ipu_lm.interop.initial import random_weights
from ipu_lm.program.optimizer import Optimizer
from ipu_lm.program.planner import plan_program
from ipu_lm.program.settings import SPLITS, ExecutionSettings
from ipu_lm.program.target import BACKENDS

_LENGTH, _ROWS = 32, 8
_RATES = (1e-2, 3e-2, 2e-2)
_ENCODER = EncoderConfig(64, 32, 2, 2, 64, _LENGTH, dropout=0.0, attention_dropout=0.0)
# The large epsilon keeps Adam from magnifying rounding noise in gradients that are really zero.
_OPTIMIZER = Optimizer(epsilon=1e-3)
# The distance between the two sets of weights, as a share of how far the CPU's moved.
_TOLERANCES = {"float32": 1e-3, "float16": 0.1, "bfloat16": 0.3}
_PACKAGES = ("ipu-lm", "torch", "numpy", "transformers", "datasets", "safetensors")
# By name, because other variables of these families can hold credentials.
_VARIABLES = (
    "POPLAR_SDK_ENABLED",
    "POPLAR_ENGINE_OPTIONS",
    "POPXL_CACHE_DIR",
    "POPXL_OFFLINE_DEVICE",
    "POPTORCH_CACHE_DIR",
    "IPUOF_VIPU_API_PARTITION_ID",
    "CUDA_VISIBLE_DEVICES",
)


@dataclass(frozen=True)
class Trial:
    """A few updates of a small BERT, split and replicated where the back end can."""

    backend: str
    precision: Any
    emulate: bool = False

    def __str__(self) -> str:
        return f"{self.backend}{' --emulate' if self.emulate else ''}, {self.precision}"

    @property
    def settings(self) -> ExecutionSettings:
        first_schedule = next(iter(BACKENDS[self.backend].schedules))
        split: Any = {SPLITS[first_schedule]: 1}
        return ExecutionSettings(
            backend=self.backend,
            emulate=self.emulate,
            precision=self.precision,
            micro_batch_size=2,
            executable_cache_dir=None,
            **split,
        )

    def obstacle(self) -> str | None:
        """Return why this back end can't run here and what to do about it, or None if it can."""
        try:
            with open_target(self.settings):
                return None
        except UserError as error:
            return str(error)

    def error(self) -> float:
        """Return the relative difference between this trial's weight changes and the CPU's."""
        reference = ExecutionSettings(backend="cpu", micro_batch_size=_ROWS)
        expected, actual = _movement(reference), _movement(self.settings)
        return float((actual - expected).norm() / expected.norm())

    @property
    def tolerance(self) -> float:
        return _TOLERANCES[self.precision]


def trials() -> list[Trial]:
    """List a trial for each precision of each back end, and then for each emulated one."""
    return [
        Trial(name, precision, emulate)
        for emulate in (False, True)
        for name, spec in BACKENDS.items()
        if spec.reads("emulate") or not emulate
        # Half precision is for accelerators; an older torch has none on a CPU.
        for precision in (spec.precisions if spec.memory.separate else ("float32",))
    ]


def run_doctor() -> int:
    """Print the report. The exit status is 1 if a usable back end failed."""
    for name, value in _machine_facts():
        print(f"{name:14}{value}")
    print(f"\n{len(_RATES)} updates of a small BERT on each back end, against the unsplit CPU run:")
    failures, explained = 0, set()
    for trial in trials():
        began = time.monotonic()
        try:
            if obstacle := trial.obstacle():
                if obstacle not in explained:
                    print(f"  {trial.backend}: not usable: {obstacle}", flush=True)
                explained.add(obstacle)
                continue
            # Before the work, so that a crash inside the SDK still shows where it happened.
            print(f"  {trial}: ", end="", flush=True)
            error = trial.error()
        except Exception:
            failures += 1
            print(f"FAILED ({trial})\n{traceback.format_exc()}", flush=True)
            continue
        agrees = error <= trial.tolerance
        failures += not agrees
        print(
            f"{'ok' if agrees else 'DIFFERS'} (relative error {error:.1e}, limit "
            f"{trial.tolerance:g}; {time.monotonic() - began:.1f} s)"
        )
    print(f"\n{failures} failed. Please report all of this output." if failures else "\nAll agree.")
    return int(failures > 0)


def _movement(settings: ExecutionSettings) -> torch.Tensor:
    """How training changes the weights, as one vector."""
    graph = span_graph(_ENCODER, _LENGTH, slots=2)
    start = random_weights(graph, seed=0)
    with open_target(settings) as target:
        program = plan_program(graph, target, settings, rows=_ROWS, optimizer=_OPTIMIZER)
        with closing(Session(graph, program, target, State(start))) as session, session:
            session.run_steps([_step(seed, rate) for seed, rate in enumerate(_RATES)])
            weights = session.state().weights
            return torch.cat([(weights[name] - start[name]).flatten() for name in start])


def _step(seed: int, rate: float) -> dict[str, Any]:
    """Make one step's inputs: random rows, each with two examples and some padding."""
    random = np.random.RandomState(seed)
    segments = np.tile(np.repeat([1, 2, 0], [12, 16, 4]), (_ROWS, 1))
    labels = random.randint(0, 12, (2, _ROWS, 2)) + np.array([0, 12])
    return {
        "input_ids": random.randint(1, _ENCODER.vocab_size, segments.shape) * (segments > 0),
        "token_type_ids": random.randint(0, 2, segments.shape),
        "position_ids": np.tile(np.r_[:12, :16, [0] * 4], (_ROWS, 1)),
        "segment_ids": segments,
        "start_positions": labels[0],
        "end_positions": labels[1],
        "label_weights": np.full((_ROWS, 2), 1 / (2 * _ROWS)),
        "learning_rate": rate,
    }


def _machine_facts() -> Iterator[tuple[str, str]]:
    yield "System", f"{platform.platform()}, {os.cpu_count()} CPUs"
    yield "Python", f"{platform.python_version()} ({sys.executable})"
    for package in _PACKAGES:
        try:
            yield package, importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            yield package, "not installed as a package"
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    yield "GPUs", ", ".join(gpus) or "none"
    for module in ("popart", "popxl", "poptorch", "popdist"):
        yield module, _sdk_version(module)
    yield "Poplar", _output_of("popc", "--version")
    yield "IPUs", _output_of("gc-info", "--list-devices")
    for name in _VARIABLES:
        if name in os.environ:
            yield "Environment", f"{name}={os.environ[name]}"


def _sdk_version(name: str) -> str:
    if importlib.util.find_spec(name) is None:
        return "not found"
    try:
        module = import_sdk(name, emulated=False)
    except Exception as error:
        return f"fails to import: {error.__cause__ or error}"
    return f"{vars(module).get('__version__', 'no version')} ({module.__file__})"


def _output_of(*command: str) -> str:
    if shutil.which(command[0]) is None:
        return f"unknown: no {command[0]} on the PATH"
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    return (result.stdout + result.stderr).strip().replace("\n", "\n" + " " * 14)
