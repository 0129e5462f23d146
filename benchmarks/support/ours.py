"""ipu-lm's side of a comparison: a built-in task, set up as its command sets it up."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any, Mapping, Sequence

import numpy as np

from benchmarks.support.data import SQUAD
from benchmarks.support.turns import Round
from ipu_lm.backends.session import Session, open_target
from ipu_lm.core.state import State
from ipu_lm.tasks.catalogue import find_task
from ipu_lm.training.predictor import Predictor
from ipu_lm.training.run_folder import RunRecord
from ipu_lm.training.start import Start
from ipu_lm.training.trainer import Trainer

RATE = 3e-5
EMULATED = {"emulate": True, "executable_cache_dir": None}
_USUAL = {"backend": "cpu", "precision": "auto"}
Streams = Mapping[str, np.ndarray]


class Job:
    """A task's preset and flags, on the CPU and in float32 unless they say otherwise."""

    def __init__(self, task: str, preset: str, **flags: Any) -> None:
        self._name = task
        self.settings: Any = find_task(task).settings(preset, {**_USUAL, **flags})

    def task(self) -> Any:
        return find_task(self._name).make_task(self.settings)

    def steps(self, count: int) -> list[Streams]:
        """The very steps that `contender` trains on."""
        return [step.streams for step in itertools.islice(self.task().feed().steps(None), count)]

    def training(self, task: Any, steps: int) -> Session:
        training = dataclasses.replace(self.settings.training, steps=steps)
        settings = dataclasses.replace(self.settings, training=training)
        start = Start(State(task.initial_weights(None)))
        with open_target(settings.execution) as target:
            task.check_on(target)  # which also finds whether padding may be skipped
            trainer = Trainer(task, settings, target, RunRecord(), start)
        return trainer.compile()

    def predictor(self, task: Any, outputs: Sequence[str]) -> Predictor:
        with open_target(self.settings.execution) as target:
            return Predictor(task.graph, outputs, self.settings, target)

    def contender(self, rounds: int, steps_a_round: int = 1) -> Round:
        """Each round packs its steps and trains on them."""
        task = self.task()
        feed = task.feed()
        session = self.training(task, (rounds + 1) * steps_a_round)
        session.__enter__()  # for the life of the process, so that attaching is not timed
        program, steps = session.program, feed.steps(None)
        print(f"  {program.schedule}, in {len(program.blocks)} part(s)", flush=True)

        def run_round(number: int) -> None:
            for step in itertools.islice(steps, steps_a_round):
                session.run({**step.streams, "learning_rate": RATE})

        return run_round


def squad_job(model: str, batch: int, preset: str = "base", **flags: Any) -> Job:
    """With the checkpoint's dropout, which Transformers takes too."""
    return Job(
        "squad", preset, hf_model=model, global_batch_size=batch, train_file=SQUAD.path(), **flags
    )
