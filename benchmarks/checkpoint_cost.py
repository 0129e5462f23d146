"""Seconds to save a BERT-base checkpoint on one core, as a share of the 30 minutes between two."""

from __future__ import annotations

import itertools
import tempfile
import time
from contextlib import closing

from benchmarks.support.arguments import BASE, TINY, Parser
from benchmarks.support.ours import RATE, Job
from benchmarks.support.processes import use_one_thread
from ipu_lm.training.run_folder import LOG, RunFolder

INTERVAL_SECONDS = 30 * 60
SAVES = 3  # The last one also verifies a checkpoint and prunes the oldest, as all later ones do.


def main() -> None:
    parser = Parser(__doc__)
    parser.option("model", BASE, "a checkpoint's name or folder", quick=TINY)
    parser.option("folder", tempfile.gettempdir(), "on the disk to measure")
    arguments = parser.parse()
    use_one_thread()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as place:
        flags = {"dataset": "synthetic", "global_batch_size": 1, "micro_batch_size": 1}
        job = Job("squad", "base", hf_model=arguments.model, output_dir=place, **flags)
        task = job.task()
        feed = task.feed()
        session = job.training(task, SAVES)
        with RunFolder(job.settings, "squad") as folder, closing(session), session:
            for step in itertools.islice(feed.steps(None), SAVES):
                session.run({**step.streams, "learning_rate": RATE})
                folder.append_log(LOG, {})  # A save syncs the log too.
                began = time.perf_counter()
                _, path = folder.save_checkpoint(session, {"position": step.position})
                seconds = time.perf_counter() - began
                size = sum(file.stat().st_size for file in path.iterdir())
                print(
                    f"{path.name}: {size / 1e9:.2f} GB in {seconds:.1f} s, "
                    f"{seconds / INTERVAL_SECONDS:.2%} of the interval"
                )


if __name__ == "__main__":
    main()
