"""ipu-lm's side of a comparison: a built-in task, set up as its command sets it up."""

from __future__ import annotations

import itertools
from typing import Any, Callable, Mapping, Sequence

import numpy as np

from benchmarks.support.data import SQUAD
from benchmarks.support.turns import Round
from ipu_lm.api.catalogue import find_task
from ipu_lm.backends.discovery import open_target
from ipu_lm.backends.session import Session
from ipu_lm.core.state import State
from ipu_lm.program.program import Program
from ipu_lm.training.programs import Programs

RATE = 3e-5
EMULATED = {"emulate": True, "executable_cache_dir": None}
Streams = Mapping[str, np.ndarray]


class Job:
    """A task's preset and flags, on the CPU unless they say otherwise."""

    def __init__(self, task: str, preset: str, **flags: Any) -> None:
        self._name = task
        self.settings: Any = find_task(task).settings(preset, {"backend": "cpu", **flags})

    def task(self) -> Any:
        return find_task(self._name).make_task(self.settings)

    def steps(self, count: int) -> list[Streams]:
        """The very steps that `contender` trains on."""
        return [step.streams for step in itertools.islice(self.task().feed().steps(None), count)]

    def training(self, task: Any, feed: Any, steps: int) -> Session:
        return self._session(task, lambda programs: programs.training(feed, steps))

    def inference(self, task: Any, outputs: Sequence[str]) -> Session:
        return self._session(task, lambda programs: programs.inference(outputs))

    def contender(self, rounds: int, steps_a_round: int = 1) -> Round:
        """Each round packs its steps and trains on them."""
        task = self.task()
        feed = task.feed()
        session = self.training(task, feed, (rounds + 1) * steps_a_round)
        session.__enter__()  # for the life of the process, so that attaching is not timed
        program, steps = session.program, feed.steps(None)
        print(f"  {program.schedule}, in {len(program.blocks)} part(s)", flush=True)

        def run_round(number: int) -> None:
            for step in itertools.islice(steps, steps_a_round):
                session.run({**step.streams, "learning_rate": RATE})

        return run_round

    def _session(self, task: Any, choose: Callable[[Programs], Program]) -> Session:
        with open_target(self.settings.execution) as target:
            program = choose(Programs(task, self.settings, target))
        return Session(task.graph, program, target, State(task.initial_weights(None)))


def squad_job(model: str, batch: int, preset: str = "base", **flags: Any) -> Job:
    """With the checkpoint's dropout, which Transformers takes too."""
    return Job(
        "squad", preset, hf_model=model, global_batch_size=batch, train_file=SQUAD.path(), **flags
    )
