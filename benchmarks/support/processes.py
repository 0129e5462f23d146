"""Work in a process of its own, so that its peak memory is its own."""

from __future__ import annotations

import multiprocessing
import os
import socket
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Callable, TypeVar

import psutil

Result = TypeVar("Result")
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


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


def in_joined_processes(count: int, function: Callable[..., Result], *arguments: Any) -> Result:
    """Rank 0's result, when so many one-thread processes call `function` as under torchrun."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1])}
    meeting.update(WORLD_SIZE=str(count), GLOO_SOCKET_IFNAME=_LOOPBACK)
    with ExitStack() as stack:
        results = [
            stack.enter_context(fresh_process()).submit(
                _as_rank, {**meeting, "RANK": str(rank)}, function, *arguments
            )
            for rank in range(count)
        ]
        first, *_ = (result.result() for result in results)
        return first


def _as_rank(environment: dict[str, str], function: Callable[..., Result], *given: Any) -> Result:
    from ipu_lm.core import distributed

    os.environ.update(environment)
    use_one_thread()
    with distributed.join_processes("cpu"):
        return function(*given)


def seconds_together(step: Callable[[], object]) -> float:
    """From when all joined processes begin a step until all have ended it."""
    from ipu_lm.core import distributed

    distributed.barrier()
    began = time.perf_counter()
    step()
    distributed.barrier()
    return time.perf_counter() - began
