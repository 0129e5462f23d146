"""Running any number of rows through an inference session."""

from __future__ import annotations

from contextlib import closing, contextmanager
from typing import Any, Callable, Iterator, Mapping, Sequence, TypeVar

import numpy as np
from torch import Tensor

from graphs import Graph
from ipu_lm.backends.discovery import open_target
from ipu_lm.backends.executor import Outputs
from ipu_lm.backends.session import Session
from ipu_lm.backends.state import State
from ipu_lm.config.keywords import execution_settings
from ipu_lm.program.planner import plan_program
from ipu_lm.program.program import Program
from ipu_lm.program.settings import ExecutionSettings
from ipu_lm.program.target import Target
from ipu_lm.training.console import logger, progress_bar

Row = TypeVar("Row")

# Fixed, so that one compiled program serves any data.
_ROWS_PER_STEP = 32


def plan_inference(
    graph: Graph,
    target: Target,
    settings: ExecutionSettings,
    outputs: Sequence[str],
    must_fit: bool = True,
) -> Program:
    rows = _ROWS_PER_STEP if settings.rows_per_step == "auto" else settings.rows_per_step
    return plan_program(graph, target, settings, rows=rows, outputs=outputs, must_fit=must_fit)


@contextmanager
def open_inference(
    graph: Graph,
    weights: Mapping[str, Tensor] | None = None,
    *,
    outputs: Sequence[str] | None = None,
    **execution: Any,
) -> Iterator[Session]:
    """A session that runs the graph forward, and holds its devices until the block ends.

    By default it has the graph's own weights and gives every output. `execution` takes the
    command line's execution settings, such as `backend="popxl", emulate=True`.
    """
    settings = execution_settings(execution)
    with open_target(settings) as target:
        logger.info(f"Back end: {target}")
        program = plan_inference(graph, target, settings, outputs or tuple(graph.outputs))
        state = None if weights is None else State(weights)
        with closing(Session(graph, program, target, state)) as session, session:
            yield session


def infer(
    session: Session,
    rows: Sequence[Row],
    fill: Callable[[Sequence[Row]], Mapping[str, np.ndarray]],
) -> Iterator[tuple[Sequence[Row], Outputs]]:
    """Yield each step's rows with their outputs. `fill` makes the streams for some rows."""
    batch = session.program.batch
    steps = [rows[start : start + batch.rows] for start in range(0, len(rows), batch.rows)]
    with progress_bar("Evaluating", len(rows), "row") as bar:
        for first in range(0, len(steps), batch.device_iterations):
            call = steps[first : first + batch.device_iterations]
            yield from zip(call, session.run_steps([fill(step) for step in call]))
            bar.update(sum(map(len, call)))
