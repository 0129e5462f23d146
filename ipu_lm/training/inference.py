"""Running any number of rows through an inference session."""

from __future__ import annotations

from typing import Any, Callable, Iterator, Mapping, Sequence, Tuple, TypeVar

import numpy as np

from graphs import Graph
from ipu_lm.backends.executor import Outputs
from ipu_lm.backends.session import Session
from ipu_lm.core.console import progress_bar
from ipu_lm.program.planner import plan_program
from ipu_lm.program.program import Program
from ipu_lm.program.settings import ExecutionSettings
from ipu_lm.program.target import Target

Row = TypeVar("Row")
# `infer` on a given session, which is all that a task sees of one.
Infer = Callable[
    [Sequence[Any], Callable[[Sequence[Any]], Mapping[str, np.ndarray]]],
    Iterator[Tuple[Sequence[Any], Outputs]],
]

# Fixed, so that one compiled program serves any data.
_ROWS_PER_STEP = 32


def inference_rows(settings: ExecutionSettings) -> int:
    return _ROWS_PER_STEP if settings.rows_per_step == "auto" else settings.rows_per_step


def plan_inference(
    graph: Graph, target: Target, settings: ExecutionSettings, outputs: Sequence[str]
) -> Program:
    return plan_program(graph, target, settings, rows=inference_rows(settings), outputs=outputs)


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
