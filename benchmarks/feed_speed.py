"""SQuAD windows a second that one core packs and feeds to a POD16, with the device taken away.

Training is the `base` preset's feed through a PopXL session: dealing, packing, the session's
checks, filler rows and the layout of the streams' arrays. Evaluation also decodes and scores. Only
the call to the device is replaced, by one that returns at once. Tokenising is done beforehand.
"""

from __future__ import annotations

import itertools
import time
from statistics import median
from typing import Any, Callable
from unittest import mock

import numpy as np

from benchmarks.support.arguments import TINY, Parser
from benchmarks.support.data import SQUAD, XQUAD
from benchmarks.support.ours import EMULATED, RATE, squad_job
from benchmarks.support.processes import use_one_thread
from ipu_lm.emulator import popxl

POD = {"backend": "popxl", "target": "pod16", **EMULATED}


def instant_device() -> Any:
    """Its outputs are noise, since equal logits would be unfairly quick to sort."""
    outputs: dict[Any, Any] = {}
    random = np.random.default_rng(0)

    def run(session: Any, inputs: Any) -> Any:
        if session not in outputs:
            arrays = session.create_host_outputs().items()
            outputs[session] = {key: random.random(a.shape).astype(a.dtype) for key, a in arrays}
        return outputs[session]

    return mock.patch.object(popxl.Session, "run", run)


def report(name: str, one_pass: Callable[[], int], rounds: int) -> None:
    rates = []
    for _ in range(rounds + 1):
        began = time.perf_counter()
        windows = one_pass()
        rates.append(windows / (time.perf_counter() - began))
    del rates[0]  # the warm-up
    print(
        f"{name}: {median(rates):,.0f} windows/s ({min(rates):,.0f}-{max(rates):,.0f}), "
        f"median of {rounds} passes over {windows:,}"
    )


def main() -> None:
    parser = Parser(__doc__)
    parser.option("batch", 128, "examples a step")
    parser.option("rounds", 5, "timed passes over the data, after one to warm up", quick=1)
    arguments = parser.parse()
    use_one_thread()

    # The streams are the same for a model of any size.
    job = squad_job(
        TINY, arguments.batch, validation_file=(XQUAD if arguments.quick else SQUAD).path(), **POD
    )
    task = job.task()
    feed, evaluation = task.feed(), task.evaluation()
    steps = feed.steps(None)

    def train() -> int:
        windows = 0
        for step in itertools.islice(steps, feed.epoch_steps):
            session.run({**step.streams, "learning_rate": RATE})
            windows += step.samples
        return windows

    def evaluate() -> int:
        evaluation.score(predictor, 0)
        return len(evaluation.windows)

    with instant_device():
        with job.training(task, (arguments.rounds + 1) * feed.epoch_steps) as session:
            print(f"A step has room for {session.program.batch}")
            report("training", train, arguments.rounds)
        predictor = job.predictor(task, evaluation.outputs)
        with predictor.using(task.initial_weights(None)):
            report("evaluation, with decoding and scoring", evaluate, arguments.rounds)


if __name__ == "__main__":
    main()
