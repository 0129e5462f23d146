"""Work in a process of its own, so that its peak memory is its own."""

from __future__ import annotations

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, Callable, TypeVar

import psutil

Result = TypeVar("Result")


def fresh_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def in_fresh_process(function: Callable[..., Result], *arguments: Any) -> Result:
    with fresh_process() as process:
        return process.submit(function, *arguments).result()


def peak_memory(pid: int | str = "self") -> int:
    """The most bytes that this process has had resident. On Linux it can be another's."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    if sys.platform == "linux":  # where getrusage would include the parent's peak
        status = Path(f"/proc/{pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def use_one_thread() -> None:
    """In this process and in those that it starts."""
    import torch

    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
    torch.set_num_threads(1)
