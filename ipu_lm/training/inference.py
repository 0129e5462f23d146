"""Running any number of rows through an inference session."""

from __future__ import annotations

from typing import Callable, Iterator, Mapping, Sequence, TypeVar

import numpy as np

from ipu_lm.backends.executor import Outputs
from ipu_lm.backends.session import Session
from ipu_lm.training.console import progress_bar

Row = TypeVar("Row")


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
