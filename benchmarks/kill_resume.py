"""Kill 50 small runs at random moments, and check that each resumes to the same bits."""

from __future__ import annotations

import random
import sys
import tempfile

from benchmarks.support.arguments import Parser
from tests.kills import MOMENTS, Experiment

KILLS = {
    **{(task, 1): 14 for task in ("squad", "pretrain", "sentiment")},
    ("squad", 2): 2,
    ("pretrain", 2): 3,
    ("sentiment", 2): 3,
}


def main() -> int:
    parser = Parser(__doc__)
    parser.option("seed", "", "any text, which chooses the moments")
    arguments = parser.parse()
    kills = {("sentiment", 1): 1} if arguments.quick else KILLS
    chance, failures = random.Random(arguments.seed), 0
    for (task, processes), count in kills.items():
        with tempfile.TemporaryDirectory() as folder:
            experiment = Experiment(task, folder, processes)
            # Saves have the most distinct moments, so half the kills go there.
            for moment in ((*MOMENTS, "save") * count)[:count]:
                differing = experiment.kill_and_resume(moment, chance)
                failures += bool(differing)
                result = f"DIFFERS in {', '.join(differing)}" if differing else "identical"
                print(f"{task}, {processes} process(es), killed in {moment}: {result}", flush=True)
    total = sum(kills.values())
    print(f"{total - failures} of {total} killed runs ended identical to an unbroken one")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
