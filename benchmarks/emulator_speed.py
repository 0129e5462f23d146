"""An update of the `tiny` SQuAD preset on the emulated IPU back ends, beside the CPU back end."""

from __future__ import annotations

import itertools
from functools import partial
from statistics import median

from benchmarks.support.arguments import TINY, Parser
from benchmarks.support.ours import EMULATED, squad_job
from benchmarks.support.turns import print_comparison, take_turns

BACKENDS, PRECISIONS = ["popxl", "poptorch"], ["float32", "float16"]


def main() -> None:
    parser = Parser(__doc__)
    parser.option("backends", BACKENDS, "which to emulate", choices=BACKENDS)
    parser.option("precisions", PRECISIONS, "of the emulated", ["float32"], choices=PRECISIONS)
    parser.option("batch", 16, "examples a step", quick=2)
    parser.option("rounds", 5, "timed rounds, after one to warm up", quick=1)
    parser.option("steps", 3, "steps a round", quick=1)
    arguments = parser.parse()
    batch, rounds, steps = arguments.batch, arguments.rounds, arguments.steps

    jobs = {"cpu": squad_job(TINY, batch, "tiny")}
    for backend, precision in itertools.product(arguments.backends, arguments.precisions):
        flags = {"backend": backend, "precision": precision, **EMULATED}
        jobs[f"{backend}, {precision}"] = squad_job(TINY, batch, "tiny", **flags)
    contenders = {name: partial(job.contender, rounds, steps) for name, job in jobs.items()}
    timings = take_turns(contenders, rounds)
    print_comparison(f"{TINY}, batch {batch}", timings, "samples", batch * steps)
    print(f"The CPU back end takes {median(timings['cpu'].seconds) / steps:.2f} seconds an update.")


if __name__ == "__main__":
    main()
