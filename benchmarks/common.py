"""What the benchmarks share: real SQuAD steps, and contenders that take turns."""

from __future__ import annotations

import multiprocessing
import os
import statistics
import sys
import time
from pathlib import Path
from typing import Any, Callable, Mapping

import numpy as np
import psutil

from ipu_lm.config.resolve import resolve_settings
from ipu_lm.tasks.squad.settings import SquadSettings

# Called once in a process of its own. Its result runs the numbered step.
Contender = Callable[[], Callable[[int], None]]


def data_file(name: str) -> str:
    if "IPU_LM_TEST_DATA" not in os.environ:
        sys.exit(f"Set IPU_LM_TEST_DATA to a folder that holds {name}")
    return str(Path(os.environ["IPU_LM_TEST_DATA"], name))


def squad_settings(
    model: str, batch_size: int, preset: str = "base", **flags: Any
) -> SquadSettings:
    """A preset on the CPU, with the dropout that Transformers has by default."""
    overrides = {
        "hf_model": model,
        "global_batch_size": batch_size,
        "dropout_prob": 0.1,
        "backend": "cpu",
        "train_file": data_file("squad/train-v1.1-first44.json.gz"),
        **flags,
    }
    return resolve_settings("squad", SquadSettings, preset, overrides)


def unpack_examples(streams: Mapping[str, np.ndarray]) -> list[dict[str, Any]]:
    """A step's examples as Transformers takes them, so that both sides get the same ones."""
    examples = []
    for row, slot in zip(*np.nonzero(streams["label_weights"])):
        (places,) = np.nonzero(streams["segment_ids"][row] == slot + 1)
        tokens = {name: streams[name][row, places] for name in ("input_ids", "token_type_ids")}
        labels = {
            name: int(streams[name][row, slot] - places[0])
            for name in ("start_positions", "end_positions")
        }
        examples.append({**tokens, **labels})
    return examples


def peak_memory() -> int:
    """The most bytes that this process has had resident."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    if sys.platform == "linux":  # where getrusage would include the parent's peak
        status = Path("/proc/self/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def take_turns(contenders: Mapping[str, Contender], rounds: int) -> dict[str, tuple[float, int]]:
    """Each contender's median seconds a step and peak memory, after one step to warm up.

    They run one at a time, each in its own process, so that their memory is their own.
    """
    context = multiprocessing.get_context("spawn")
    pipes = {}
    for name, contender in contenders.items():
        pipes[name], theirs = context.Pipe()
        context.Process(target=_serve, args=(contender, theirs), daemon=True).start()
        theirs.close()
        pipes[name].recv()
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    peaks = {}
    for step in range(rounds + 1):
        for name, pipe in pipes.items():
            pipe.send(step)
            elapsed, peaks[name] = pipe.recv()
            seconds[name].append(elapsed)
            print(f"{f'round {step}' if step else 'warm-up'}: {name} {elapsed:.2f} s", flush=True)
    for pipe in pipes.values():
        pipe.send(None)
    return {name: (statistics.median(seconds[name][1:]), peaks[name]) for name in contenders}


def _serve(contender: Contender, pipe: Any) -> None:
    run_step = contender()
    pipe.send(None)
    for step in iter(pipe.recv, None):
        began = time.perf_counter()
        run_step(step)
        pipe.send((time.perf_counter() - began, peak_memory()))
