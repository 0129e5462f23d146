"""The LSTM's accuracy on all of IMDB's test reviews, on one thread. --quick uses synthetic ones."""

from __future__ import annotations

import ipu_lm
from benchmarks.support.arguments import Parser
from benchmarks.support.data import imdb_flags
from benchmarks.support.processes import use_one_thread
from benchmarks.support.runs import run_once

RUNS = {"preset": {}, "3-epochs": {"epochs": 3}, "frozen": {"epochs": 3, "learned_words": 0}}


def main() -> None:
    parser = Parser(__doc__)
    parser.option("runs", list(RUNS), "which to make", quick=["preset"], choices=RUNS)
    arguments = parser.parse()
    preset, data = ("demo", {"epochs": 1}) if arguments.quick else ("lstm", imdb_flags())
    use_one_thread()
    for name in arguments.runs:
        run = run_once(ipu_lm.sentiment, preset, **{**RUNS[name], **data})
        held_out = [line["accuracy"] for line in run.validations]
        print(
            f"{name}: best epoch {held_out.index(max(held_out)) + 1} of {len(held_out)}, held out "
            f"{max(held_out):.1%}, test {run.metrics['accuracy']:.1%}, "
            f"in {run.cpu_minutes:.1f} CPU minutes",
            flush=True,
        )


if __name__ == "__main__":
    main()
