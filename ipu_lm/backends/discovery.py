"""Finds the back end and devices that the settings ask for. It never falls back silently."""

from __future__ import annotations

import importlib.util
import os
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Iterator

import psutil
import torch

from ipu_lm.backends.popxl.builder import count_ipus, instance_position
from ipu_lm.backends.sdk import import_sdk
from ipu_lm.core import distributed
from ipu_lm.core.errors import UserError
from ipu_lm.emulator import launch, machine
from ipu_lm.program.settings import IPU_SCHEDULES, ExecutionSettings
from ipu_lm.program.target import IPU_MEMORY, NAMED_SYSTEMS, IpuOptions, Target

_EMULATED_SYSTEM = "pod16"


@contextmanager
def open_target(settings: ExecutionSettings, only_planning: bool = False) -> Iterator[Target]:
    """Resolve the target. Under torchrun, the processes are joined until the block ends."""
    backend = _choose_backend(settings)
    if backend in IPU_SCHEDULES:
        target = _ipu_target(backend, settings, only_planning)
        instances = 1 if only_planning else instance_position(target.emulated)[1]
        with distributed.join_instances(instances):
            yield target
        return
    if settings.emulate or settings.target != "auto":
        flag = "--emulate" if settings.emulate else "--target"
        raise UserError(f"{flag} goes with --backend popxl or poptorch, not {backend}")
    if backend == "cuda" and not torch.cuda.is_available():
        raise UserError(
            f"--backend cuda needs a GPU; torch {torch.__version__} finds none. Use --backend cpu"
        )
    with distributed.join_processes(backend):
        yield _torch_target(backend, settings)


def ipus_at_hand() -> int:
    """How many IPUs the SDK finds; 0 without the SDK."""
    if launch.is_installed() or importlib.util.find_spec("popxl") is None:
        return 0
    return count_ipus(emulated=False)


def _choose_backend(settings: ExecutionSettings) -> str:
    if settings.backend != "auto":
        return settings.backend
    if settings.emulate or settings.target != "auto" or ipus_at_hand():
        return "poptorch" if settings.schedule_on("auto") == "pipelined" else "popxl"
    return "cuda" if torch.cuda.is_available() else "cpu"


def _ipu_target(backend: str, settings: ExecutionSettings, only_planning: bool) -> Target:
    if distributed.world_size() > 1:
        raise UserError(f"torchrun is for --backend cpu and cuda; start {backend} with poprun")
    # Under `ipu-lm emulate` the SDK's names lead to the emulator, and the run must say so.
    emulated = settings.emulate or launch.is_installed()
    system: str = settings.target
    if not (only_planning and system != "auto"):
        import_sdk(backend, emulated)
    if system == "auto" and emulated:
        system = _EMULATED_SYSTEM
    if system == "auto":
        devices = ipus_at_hand()
        name = f"{devices} IPUs"
        if not devices:
            raise UserError(
                "The Poplar SDK finds no IPU (see gc-monitor). To run without one, add --emulate. "
                "To plan or compile, name a --target; popxl compiles only if POPXL_OFFLINE_DEVICE "
                "also holds Poplar's name for that system"
            )
    else:
        devices = NAMED_SYSTEMS[system]
        name = f"{'Bow' if system.startswith('bow') else 'IPU'}-POD{devices}"
    if emulated:
        machine.configure(devices)
    cache = settings.executable_cache_dir
    return Target(
        backend,
        devices,
        IPU_MEMORY,
        precision="float16" if settings.precision == "auto" else settings.precision,
        emulated=emulated,
        name=name,
        ipu=IpuOptions(
            settings.stochastic_rounding,
            settings.io_tiles,
            settings.available_memory_proportion,
            cache and os.path.expanduser(cache),
        ),
    )


def _torch_target(backend: str, settings: ExecutionSettings) -> Target:
    precision: str = settings.precision
    host_memory = memory = _free_ram() // distributed.local_world_size()
    if backend == "cuda":
        name, memory = torch.cuda.get_device_name(), torch.cuda.mem_get_info()[0]
        best = "bfloat16" if torch.cuda.get_device_capability() >= (8, 0) else "float32"
    else:
        name, best = f"CPU, {torch.get_num_threads()} thread(s)", "float32"
        if precision == "float16" and torch.__version__ < (2, 2):  # type: ignore[operator]
            raise UserError(f"torch {torch.__version__} has no float16 on a CPU; use bfloat16")
    count = distributed.world_size()
    # Every process must arrive at the same plan.
    memory, host_memory = map(min, zip(*distributed.gather((memory, host_memory))))
    return Target(
        backend,
        count,
        memory,
        precision=best if precision == "auto" else precision,
        name=name if count == 1 else f"{count} processes, each {name}",
        host_memory=host_memory,
    )


def _free_ram() -> int:
    free = psutil.virtual_memory().available
    # In a container, such as a cloud notebook's, psutil reports the whole host.
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            free = min(free, int(Path(limit).read_text()) - psutil.Process().memory_info().rss)
    return free
