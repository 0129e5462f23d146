"""The predictor, which runs a graph forward for validation, `predict` and the model classes."""

from __future__ import annotations

import dataclasses
import itertools
import threading
import weakref
from contextlib import ExitStack, contextmanager
from typing import Any, Callable, ContextManager, Iterable, Iterator, Mapping, Sequence

import numpy as np
from torch import Tensor

from graphs import Graph
from ipu_lm.backends.executor import Outputs
from ipu_lm.backends.session import Session, open_target
from ipu_lm.config.resolve import parse_keywords, settings_from
from ipu_lm.config.schema import section_options
from ipu_lm.core import distributed
from ipu_lm.core.console import progress_bar
from ipu_lm.core.state import State
from ipu_lm.core.threads import after_fork
from ipu_lm.program.plan import Plan
from ipu_lm.program.planner import fitting_program, make_plan
from ipu_lm.program.program import Program
from ipu_lm.program.settings import ExecutionSettings
from ipu_lm.program.target import Target
from ipu_lm.training.agreement import agree_on_inputs, agree_on_weights
from ipu_lm.training.settings import RunSettings
from ipu_lm.training.start import open_run

Streams = Mapping[str, np.ndarray]

# Fixed, so that one compiled program serves any data.
_ROWS_PER_STEP = 32


def inference_plan(
    graph: Graph, target: Target, settings: ExecutionSettings, outputs: Sequence[str]
) -> Plan:
    rows = _ROWS_PER_STEP if settings.rows_per_step == "auto" else settings.rows_per_step
    if target.spec.compiled:
        return make_plan(graph, target, settings, rows=rows, outputs=outputs)
    rows = max(rows, settings.micro_batch_size)  # Enough data fills a whole micro-batch.
    plan = make_plan(graph, target, settings, rows=rows, outputs=outputs)
    if plan.problem and rows > _ROWS_PER_STEP:  # The data may be short, and no output changes.
        size = min(settings.micro_batch_size, _ROWS_PER_STEP)
        smaller = dataclasses.replace(settings, micro_batch_size=size, rows_per_step="auto")
        return inference_plan(graph, target, smaller, outputs)
    return plan


class Predictor:
    """A graph's forward pass. It compiles once, and holds the devices only inside `using`.

    Inside a run it is given the run's target, and takes turns on it with training. Without one, it
    finds its own devices each time that it is used. Threads may share one, and take turns. A
    forked process may go on using its parent's.
    """

    def __init__(
        self,
        graph: Graph,
        outputs: Sequence[str],
        settings: RunSettings,
        target: Target | None = None,
    ) -> None:
        self._graph, self._outputs, self._settings, self._target = graph, outputs, settings, target
        self._program = self._plan(target) if target else None
        self._session: Session | None = None
        self._weights: Mapping[str, Tensor] | None = None
        self._turn = threading.Lock()
        _predictors.add(self)

    @classmethod
    def of(cls, graph: Graph, outputs: Sequence[str], execution: Mapping[str, Any]) -> Predictor:
        """A predictor outside any run, from the execution settings that a user gave as keywords."""
        parse_keywords(section_options("execution", ExecutionSettings), execution)
        settings = settings_from(RunSettings, execution)
        actions = dataclasses.replace(settings.actions, do_train=False)
        return cls(graph, outputs, dataclasses.replace(settings, actions=actions))

    @property
    def rows(self) -> int:
        """The most rows in a step. Known inside `using`."""
        assert self._program is not None
        return self._program.batch.rows

    def compile(self, weights: Mapping[str, Tensor], target: Target) -> Session:
        self._program = self._program or self._plan(target)
        return Session(self._graph, self._program, target, State(weights))

    @contextmanager
    def using(self, weights: Mapping[str, Tensor]) -> Iterator[None]:
        """Attach to the devices for a block, and load these weights unless they are loaded."""
        with self._turn, ExitStack() as stack:
            target = self._target or stack.enter_context(self._find_devices())
            try:
                if not self._target:
                    agree_on_weights(weights)
                if self._session is None:
                    self._session = self.compile(weights, target)
                elif weights is not self._weights:
                    self._session.write_weights(weights)
                self._weights = weights
                with self._session:
                    yield
            except BaseException:
                self.close()
                raise
            if not (self._target or distributed.is_alone()):
                self.close()  # A session's connections to other processes end with the target.

    def __call__(
        self, rows: Sequence[Any], fill: Callable[[Sequence[Any]], Streams]
    ) -> Iterator[tuple[Sequence[Any], Outputs]]:
        """Yield each step's rows with their outputs. `fill` makes the streams for some rows."""
        steps = [rows[start : start + self.rows] for start in range(0, len(rows), self.rows)]
        for number, (_, outputs) in enumerate(self.run(map(fill, steps), len(rows))):
            yield steps[number], outputs

    def run(
        self, steps: Iterable[Streams], rows: int | None, description: str = "Evaluating"
    ) -> Iterator[tuple[Streams, Outputs]]:
        """Yield each step's streams with its outputs. `rows` counts those of all steps."""
        assert self._session is not None
        waiting, per_call = iter(steps), self._session.program.batch.device_iterations
        with progress_bar(description, rows, "row") as bar:
            while call := list(itertools.islice(waiting, per_call)):
                agree_on_inputs(call)
                yield from zip(call, self._session.run_steps(call))
                bar.update(sum(len(next(iter(step.values()))) for step in call))
        agree_on_inputs([])

    def run_step(self, streams: Streams) -> Outputs:
        """One step's outputs, for a caller whose next step depends on them."""
        assert self._session is not None
        agree_on_inputs([streams])
        return self._session.run(streams)

    def free_memory(self) -> None:
        """Drop the weights from a CPU or GPU. A compiled program has left its device already."""
        if self._session and not self._session.target.spec.compiled:
            self.close()

    def close(self) -> None:
        session, self._session, self._weights = self._session, None, None
        if session:
            session.close()

    def _leave_parent(self) -> None:
        """In a forked child, drop the parent's session unless it is idle and wholly in RAM.

        It is dropped and not closed, since its file or its devices are still the parent's.
        """
        session = self._session
        in_ram = session and session.program.offload != "disk" and session.target.backend == "cpu"
        if self._turn.locked() or not in_ram:
            self._session, self._weights = None, None
        self._turn = threading.Lock()

    def _find_devices(self) -> ContextManager[Target]:
        if self._session is None:
            self._program = None
            return open_run(self._settings, keeps_logging=True)
        return open_target(self._settings.execution)

    def _plan(self, target: Target) -> Program:
        execution = self._settings.execution
        return fitting_program(inference_plan(self._graph, target, execution, self._outputs))


def _after_fork() -> None:
    for predictor in _predictors:
        predictor._leave_parent()


_predictors: weakref.WeakSet[Predictor] = weakref.WeakSet()
after_fork(_after_fork)
