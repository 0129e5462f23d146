"""Finds a CPU or a GPU, and holds what differs between computing on them."""

from __future__ import annotations

import dataclasses
from contextlib import contextmanager
from typing import Any, Callable, ContextManager, Iterator

import torch
from torch import Tensor

from ipu_lm.backends.torch.kernels import CUDA_KERNELS, Kernels, best_cpu_kernels
from ipu_lm.backends.torch.replicas import measure_link
from ipu_lm.core import distributed
from ipu_lm.core.cpu import this_cpu
from ipu_lm.core.errors import UserError
from ipu_lm.core.memory import free_memory
from ipu_lm.core.threads import borrowed_generator
from ipu_lm.program.settings import ExecutionSettings
from ipu_lm.program.target import Target

Arrival = Callable[[], Tensor]  # gives a tensor that was on its way, ready to compute with


class Processor:
    """A CPU. It computes in the host's memory, so it has nothing to transfer or wait for."""

    transport = "gloo"
    has_own_memory = False

    def __init__(self) -> None:
        self.device = torch.device("cpu")
        self.generator = torch.default_generator

    @property
    def kernels(self) -> Kernels:
        return best_cpu_kernels()

    def borrow_generator(self) -> ContextManager[Any]:
        """Return a context that restores torch's generator, which stages seed, for the caller."""
        return borrowed_generator()

    def upload(self, tensor: Tensor) -> Arrival:
        return lambda: tensor

    def download(self, tensor: Tensor) -> Tensor:
        """Start copying a tensor to the host, where it can be read after `finish_transfers`.

        It can be uploaded again at once.
        """
        return tensor

    def finish_transfers(self) -> None:
        """Wait for every upload and download."""

    def finish_computing(self) -> None:
        """Wait for the kernels that are queued."""

    def keep_pace(self) -> None:
        """Wait for the device before a Load, so that the host can't queue a whole model's loads."""


class CudaProcessor(Processor):
    """The current GPU. Transfers use pinned memory and a side stream, and so overlap compute.

    One stream serves both directions, which orders an upload after the download that it repeats.
    """

    transport = "nccl"
    has_own_memory = True

    def __init__(self) -> None:
        index = torch.cuda.current_device()
        self.device = torch.device("cuda", index)
        self.generator = torch.cuda.default_generators[index]
        self._transfers = torch.cuda.Stream(self.device)
        self._last_load = self._computing.record_event()

    @property
    def kernels(self) -> Kernels:
        return CUDA_KERNELS

    @property
    def _computing(self) -> torch.cuda.Stream:
        return torch.cuda.current_stream(self.device)

    def borrow_generator(self) -> ContextManager[Any]:
        return borrowed_generator([self.device.index])

    def upload(self, tensor: Tensor) -> Arrival:
        pinned = tensor.pin_memory()
        with torch.cuda.stream(self._transfers):
            copy = pinned.to(self.device, non_blocking=True)
        copied = self._transfers.record_event()

        def arrival() -> Tensor:
            self._computing.wait_event(copied)
            # The allocator knows only the stream that made it, and would reuse it too soon.
            copy.record_stream(self._computing)
            return copy

        return arrival

    def download(self, tensor: Tensor) -> Tensor:
        if not tensor.is_cuda:
            return tensor.pin_memory()
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        self._transfers.wait_stream(self._computing)
        with torch.cuda.stream(self._transfers):
            pinned.copy_(tensor, non_blocking=True)
        tensor.record_stream(self._transfers)
        return pinned

    def finish_transfers(self) -> None:
        self._transfers.synchronize()

    def finish_computing(self) -> None:
        self._computing.synchronize()

    def keep_pace(self) -> None:
        # The GPU still has the last phase to compute, so this wait never leaves it idle.
        self._last_load.synchronize()
        self._last_load = self._computing.record_event()


def make_processor(backend: str) -> Processor:
    return CudaProcessor() if backend == "cuda" else Processor()


@contextmanager
def open_processes(
    backend: str, settings: ExecutionSettings, only_planning: bool = False
) -> Iterator[Target]:
    """Measure this machine. Under torchrun, the processes are joined until the block ends."""
    if backend == "cuda" and not torch.cuda.is_available():
        raise UserError(
            f"--backend cuda needs a GPU; torch {torch.__version__} finds none. Use --backend cpu"
        )
    with distributed.join_processes(backend):
        target = _torch_target(backend, settings)
        if only_planning and target.devices > 1:
            processor = make_processor(backend)
            link = measure_link(processor.transport, processor.device, processor.finish_computing)
            target = dataclasses.replace(target, link=link)
        yield target


def _torch_target(backend: str, settings: ExecutionSettings) -> Target:
    precision: str = settings.precision
    host_memory = memory = free_memory(distributed.local_world_size())
    if backend == "cuda":
        name, memory = torch.cuda.get_device_name(), torch.cuda.mem_get_info()[0]
        has_bfloat16 = torch.cuda.get_device_capability() >= (8, 0)
    else:
        name, has_bfloat16 = f"CPU, {torch.get_num_threads()} thread(s)", this_cpu().has_bfloat16
        if precision == "float16" and torch.__version__ < (2, 2):  # type: ignore[operator]
            raise UserError(f"torch {torch.__version__} has no float16 on a CPU; use bfloat16")
    count = distributed.world_size()
    # Every process must arrive at the same plan.
    found = distributed.gather((memory, host_memory, has_bfloat16))
    memory, host_memory, has_bfloat16 = map(min, zip(*found))
    if precision in ("auto", "fastest"):
        # Unit tests on a CPU rely on float32.
        is_half = has_bfloat16 and (backend == "cuda" or precision == "fastest")
        precision = "bfloat16" if is_half else "float32"
    return Target(
        backend,
        count,
        memory,
        precision=precision,
        name=name if count == 1 else f"{count} processes, each {name}",
        host_memory=host_memory,
    )
