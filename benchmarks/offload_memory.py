"""Peak resident memory of a whole BERT-large run that offloads to disk (Linux).

  ours           run_squad.py itself: loading, two updates, a checkpoint, the export and scoring
  checkpointing  Transformers with gradient checkpointing: loading and the same two updates only

Each line of the run's log is shown with the peak so far, which tells where it arose.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Mapping

from benchmarks.support.arguments import SKIPPED, TINY, Parser
from benchmarks.support.baseline import Baseline, load_model, unpack_examples
from benchmarks.support.data import SQUAD, XQUAD, cache_variables, write_slice
from benchmarks.support.ours import squad_job
from benchmarks.support.processes import peak_memory
from benchmarks.support.turns import take_turns

CONTENDERS, STEPS, GIB = ["ours", "checkpointing"], 2, 2**30


def scratch_bytes(pid: int) -> int:
    """The size of the files without a name that a process has open."""
    total = 0
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        status = descriptor.stat()
        total += status.st_size if status.st_nlink == 0 else 0
    return total


def watch(launcher: str, flags: Mapping[str, object], cache: str) -> tuple[int, int]:
    """Run it, with nothing prepared before. Return its peak memory and largest scratch file."""
    words = [word for name, value in flags.items() for word in (f"--{name}", str(value))]
    print("python", launcher, *words, flush=True)
    process = subprocess.Popen(
        [sys.executable, str(Path(__file__).parents[1] / launcher), *words],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env={**os.environ, **cache_variables(cache), "PYTHONUNBUFFERED": "1"},
    )
    scratch, ended = [0], threading.Event()

    def sample() -> None:
        while not ended.wait(0.05):
            with suppress(OSError):  # It has just closed a file, or ended.
                scratch.append(scratch_bytes(process.pid))

    threading.Thread(target=sample, daemon=True).start()
    for line in process.stdout or ():
        with suppress(IndexError):  # It has ended, and its memory is gone.
            line = f"[{peak_memory(process.pid) / GIB:.2f} GiB] {line}"
        print(line, end="", flush=True)
    ended.set()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("error: the run failed")
    return usage.ru_maxrss * 1024, max(scratch)


def main() -> int:
    parser = Parser(__doc__)
    parser.option("contenders", CONTENDERS, "which to run", choices=CONTENDERS)
    parser.option("model", "google-bert/bert-large-uncased", "a checkpoint", quick=TINY)
    parser.option("batch", 8, "examples a step", quick=2)
    parser.option("paragraphs", 8, "of XQuAD to score, about five questions each", quick=1)
    parser.option("folder", tempfile.gettempdir(), "on a disk, not tmpfs, with 16 GB free")
    arguments = parser.parse()
    if sys.platform != "linux":
        print("Skipped: it reads Linux's /proc")
        return SKIPPED

    figures = []
    if "ours" in arguments.contenders:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            flags = {
                "config": "large",
                "hf_model": arguments.model,
                "backend": "cpu",
                "layers_per_phase": 1,
                "offload": "disk",
                "global_batch_size": arguments.batch,
                "micro_batch_size": 1,
                "steps": STEPS,
                "wandb": False,
                "train_file": SQUAD.path(),
                "validation_file": write_slice(XQUAD, arguments.paragraphs, folder),
                "output_dir": f"{folder}/run",
            }
            peak, scratch = watch("run_squad.py", flags, folder)
        figures.append(f"ipu-lm: peak {peak / GIB:.2f} GiB, scratch file {scratch / GIB:.2f} GiB")
    if "checkpointing" in arguments.contenders:
        job = squad_job(arguments.model, arguments.batch, "large")
        steps = [unpack_examples(streams) for streams in job.steps(STEPS)]
        baseline = Baseline(partial(load_model, arguments.model), checkpointing=True)
        name = "Transformers, with gradient checkpointing"
        peak = take_turns({name: partial(baseline.contender, steps)}, STEPS - 1)[name].peak
        figures.append(f"{name}: peak {peak / GIB:.2f} GiB")
    print(f"\n{arguments.model}, batch {arguments.batch}, micro-batch 1", *figures, sep="\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
