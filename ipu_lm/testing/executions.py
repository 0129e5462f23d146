"""The ways in which this machine can run a graph, and whether IPU back ends can compile it."""

from __future__ import annotations

import dataclasses
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Iterator, Mapping, Sequence

import numpy as np
from torch import Tensor

from graphs import Graph
from ipu_lm.api import contract
from ipu_lm.api.adapter import check_graph, for_inference, for_training
from ipu_lm.backends.custom import IPU_BACKENDS
from ipu_lm.backends.session import Session, open_target
from ipu_lm.config.resolve import execution_settings
from ipu_lm.core.errors import UserError
from ipu_lm.program.optimizer import Optimizer
from ipu_lm.program.planner import plan_program
from ipu_lm.program.program import Program
from ipu_lm.program.settings import ExecutionSettings
from ipu_lm.program.target import BACKENDS, BackendSpec, Target

# After one update, its first moment is the gradient itself, on every back end.
KEEPS_GRADIENTS = Optimizer(beta1=0.0, gradient_clipping=0.0)

_ROWS = 2
_COMMON = {"precision": "float32", "micro_batch_size": 2, "executable_cache_dir": None}


@dataclass(frozen=True)
class Execution:
    """One way to run a graph: a back end with a schedule, and the program that it runs."""

    settings: ExecutionSettings
    target: Target
    program: Program

    def __str__(self) -> str:
        blocks = " | ".join(block.name for block in self.program.blocks)
        return f"{self.target}, {self.program.schedule} as {blocks}"


def backends_at_hand() -> list[str]:
    return [name for name, spec in BACKENDS.items() if spec.reads("emulate") or spec.is_at_hand()]


def executions(graph: Graph, backends: Sequence[str], rows: int) -> Iterator[Execution]:
    """Each schedule of each back end. Without IPUs, their back ends are emulated."""
    if isinstance(backends, str) or not backends or not {*backends} <= {*BACKENDS}:
        raise ValueError(f"backends must be a list from {list(BACKENDS)}, not {backends!r}")
    for backend in backends:
        emulate = BACKENDS[backend].reads("emulate") and not BACKENDS[backend].is_at_hand()
        for variant in _variants(BACKENDS[backend]):
            settings = execution_settings(
                {"backend": backend, "emulate": emulate, **_COMMON, **variant}
            )
            with open_target(settings) as target:
                yield Execution(settings, target, _plan(graph, target, settings, rows))


def step_gradients(session: Session, streams: Mapping[str, np.ndarray]) -> dict[str, Tensor]:
    """Run one step on a new session whose optimiser is KEEPS_GRADIENTS, and close it."""
    with closing(session), session:
        session.run({**streams, "learning_rate": 1e-3})
        moments, prefix = session.state().moments, "first_moment/"
        return {
            key[len(prefix) :]: moments[key].clone() for key in moments if key.startswith(prefix)
        }


def _variants(spec: BackendSpec) -> Iterator[dict[str, Any]]:
    """Settings that together use each kind of instruction, replicas and the furthest offload."""
    if offloads := spec.schedules.get("phased"):
        if offloads[0] == "none":
            yield {"schedule": "phased"}
        if offloads[-1] != "none":  # Then each stage is a phase.
            yield {"schedule": "phased", "offload": offloads[-1], "data_parallel": 2}
    if spec.lockstep:
        yield {"schedule": "pipelined", "data_parallel": 2}
    elif "pipelined" in spec.schedules:
        yield {"schedule": "pipelined", "pipeline_order": "1f1b", "recompute": True}
        yield {"schedule": "pipelined", "pipeline_order": "afab", "data_parallel": 2}
        yield {"schedule": "pipelined", "pipeline_order": "zero_bubble"}


def _plan(graph: Graph, target: Target, settings: ExecutionSettings, rows: int) -> Program:
    if settings.schedule == "pipelined":
        # Left alone, the planner would put a small model on one IPU.
        spread = dataclasses.replace(settings, pipeline_stages=2)
        try:
            return plan_program(graph, target, spread, rows=rows, optimizer=KEEPS_GRADIENTS)
        except UserError:
            pass  # It has one stage, or its stages share weights.
    return plan_program(graph, target, settings, rows=rows, optimizer=KEEPS_GRADIENTS)


def lowering_problems(graph: Graph) -> dict[str, str]:
    """For each of "popxl" and "poptorch" that cannot compile the graph, the stage and the cause.

    It compiles for the emulator in float16: inference and, if there is a loss, training.
    """
    check_graph(graph)
    problems = {}
    for backend in IPU_BACKENDS:
        try:
            contract.check_shapes(graph, {})
            model = contract.cpu_copy(graph)
            if "loss" in graph.outputs:
                _compile(for_training(model), backend, Optimizer())
            _compile(for_inference(model), backend, None)
        except UserError as error:
            problems[backend] = str(error)
    return problems


def _compile(graph: Graph, backend: str, optimizer: Optimizer | None) -> None:
    settings = execution_settings(
        {
            "backend": backend,
            "emulate": True,
            "micro_batch_size": _ROWS,
            "executable_cache_dir": None,
        }
    )
    outputs = ("loss",) if optimizer else tuple(graph.outputs)
    with open_target(settings) as target:
        program = plan_program(
            graph, target, settings, rows=_ROWS, outputs=outputs, optimizer=optimizer
        )
        Session(graph, program, target).close()
