"""Scoring weights with an inference program that is compiled once."""

from __future__ import annotations

from functools import partial

from graphs import Graph
from ipu_lm.backends.session import Session
from ipu_lm.core.state import State
from ipu_lm.program.program import Program
from ipu_lm.program.target import Target
from ipu_lm.training.inference import infer
from ipu_lm.training.task import Evaluation, Scores


class Evaluator:
    def __init__(self, graph: Graph, program: Program, target: Target) -> None:
        self._graph, self._program, self._target = graph, program, target
        self._session: Session | None = None

    def compile(self, state: State) -> Session:
        return Session(self._graph, self._program, self._target, State(state.weights))

    def score(self, evaluation: Evaluation, state: State) -> Scores:
        """It holds the devices only while it runs, so training can take turns with it."""
        if self._session is None:
            self._session = self.compile(state)
        else:
            self._session.write_weights(state.weights)
        with self._session:
            return evaluation.score(partial(infer, self._session), state.step)

    def close(self) -> None:
        if self._session:
            self._session.close()
