"""Seconds to save a BERT-base checkpoint, as a share of the 30 minutes between two of them.

python -m benchmarks.checkpoint_cost [FOLDER]    (on the disk to measure)
"""

from __future__ import annotations

import sys
import tempfile
import time
from contextlib import closing

from ipu_lm.api.catalogue import find_task
from ipu_lm.backends.discovery import open_target
from ipu_lm.backends.session import Session
from ipu_lm.backends.state import State
from ipu_lm.training.programs import Programs
from ipu_lm.training.run_folder import RunFolder

INTERVAL_SECONDS = 30 * 60
SAVES = 3  # The last one also verifies a checkpoint and prunes the oldest, as all later ones do.


def main() -> None:
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else None) as place:
        flags = {"dataset": "synthetic", "global_batch_size": 1, "micro_batch_size": 1}
        command = find_task("squad")
        settings = command.settings("base", {**flags, "backend": "cpu", "output_dir": place})
        task = command.make_task(settings)
        feed = task.feed()
        with open_target(settings.execution) as target, RunFolder(settings, "squad") as folder:
            program = Programs(task, settings, target).training(feed, SAVES)
            session = Session(task.graph, program, target, State(task.initial_weights(None)))
            with closing(session), session:
                for _, step in zip(range(SAVES), feed.steps(None)):
                    session.run({**step.streams, "learning_rate": 1e-5})
                    began = time.perf_counter()
                    path = folder.save_checkpoint(session.state(), {"position": step.position})
                    seconds = time.perf_counter() - began
                    size = sum(file.stat().st_size for file in path.iterdir())
                    print(
                        f"{path.name}: {size / 1e9:.2f} GB in {seconds:.1f} s, "
                        f"{seconds / INTERVAL_SECONDS:.2%} of the interval"
                    )


if __name__ == "__main__":
    main()
