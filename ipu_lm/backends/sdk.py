"""What the IPU back ends share: the way to the Poplar SDK or the emulator, and to the IPUs."""

from __future__ import annotations

import importlib.util
import os
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Iterator

from ipu_lm.core.errors import UserError
from ipu_lm.emulator import launch, machine
from ipu_lm.program.settings import ExecutionSettings
from ipu_lm.program.target import IPU_MEMORY, NAMED_SYSTEMS, IpuOptions, Link, MemoryRules, Target

if TYPE_CHECKING:  # `--help` imports this module, and stays quick without NumPy.
    import numpy as np

IPU_SETTINGS = (
    "emulate",
    "target",
    "stochastic_rounding",
    "half_partials",
    "available_memory_proportion",
    "executable_cache_dir",
    "streaming_bandwidth",
)
IPU_MEMORY_RULES = MemoryRules(
    master_weights=False,
    shards_state=True,
    prefetches=False,
    keeps_dropout_mask=False,  # An IPU redraws it from its seed.
    widens=True,
    fuses_attention=False,
    fuses_attention_dropout=False,
    tensor_overhead=0.0,
    # An assumption: only the compiler knows what code, exchange buffers and uneven tiles take.
    device_overhead=0.15,
    store="Streaming Memory",
    store_size=64 * 10**9,  # an IPU's quarter of the most that a Bow-2000 holds
)
_EMULATED_SYSTEM = "pod16"
# Published figures for one IPU. A Bow-2000's 512 Gbit/s of links are shared among its four.
_FLOAT16_FLOPS = {"GC200": 250e12, "Bow": 350e12}  # In float32 they are a quarter of that.
_LINKS = {"GC200": Link(320e9), "Bow": Link(512e9 / 8 / 4)}
_PASSES_PER_UPDATE = 10  # over each parameter; an assumption


def check_32_bits(name: str, values: np.ndarray) -> None:
    """Refuse an input with integers beyond 32 bits, which both SDKs would silently truncate."""
    if values.dtype == "int64" and (values != values.astype("int32")).any():
        raise UserError(f"the input {name!r} has integers beyond 32 bits, which an IPU cannot hold")


def import_sdk(name: str, emulated: bool) -> Any:
    """Import `popxl`, `poptorch`, `popdist`, `popart` or one of their submodules."""
    if emulated:
        return importlib.import_module(f"ipu_lm.emulator.{name}")
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UserError(
            f"cannot import {name} ({error}). It comes with Graphcore's Poplar SDK 3.4, not from "
            "pip: get that from graphcore.ai/downloads and source its `enable` script, or add "
            "--emulate to run without it"
        ) from error


def instance_position(emulated: bool) -> tuple[int, int]:
    """This process's index among `poprun`'s instances, and their number; alone, (0, 1)."""
    popdist = import_sdk("popdist", emulated)
    if not popdist.isPopdistEnvSet():
        return 0, 1
    return popdist.getInstanceIndex(), popdist.getNumInstances()


def count_ipus(emulated: bool) -> int:
    """The IPUs that `poprun` gave to all instances together, or else all that the host can see."""
    popdist = import_sdk("popdist", emulated)
    if popdist.isPopdistEnvSet():
        return popdist.getNumTotalReplicas() * popdist.getNumIpusPerReplica()
    return len(import_sdk("popart", emulated).DeviceManager().enumerateDevices(numIpus=1))


def ipus_at_hand() -> int:
    """How many IPUs the SDK finds; 0 without the SDK."""
    if launch.is_installed() or importlib.util.find_spec("popxl") is None:
        return 0
    return count_ipus(emulated=False)


@contextmanager
def open_ipus(backend: str, settings: ExecutionSettings, only_planning: bool) -> Iterator[Target]:
    """Find the IPUs. Under poprun, the instances are joined until the block ends."""
    from ipu_lm.core import distributed  # It imports torch, which a spec must not.

    if distributed.world_size() > 1:
        raise UserError(f"torchrun is for --backend cpu and cuda; start {backend} with poprun")
    # Under `ipu-lm emulate` the SDK's names lead to the emulator, and the run must say so.
    emulated = settings.emulate or launch.is_installed()
    system: str = settings.target
    if not (only_planning and system != "auto"):
        import_sdk(backend, emulated)
    if system == "auto" and emulated and not import_sdk("popdist", emulated).isPopdistEnvSet():
        system = _EMULATED_SYSTEM
    if system == "auto":
        devices = count_ipus(emulated) if emulated else ipus_at_hand()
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
    target = Target(
        backend,
        devices,
        IPU_MEMORY,
        precision="float16" if settings.precision in ("auto", "fastest") else settings.precision,
        emulated=emulated,
        name=name,
        ipu=IpuOptions(
            settings.stochastic_rounding,
            settings.io_tiles,
            settings.available_memory_proportion,
            cache and os.path.expanduser(cache),
            settings.half_partials,
            settings.streaming_bandwidth * 1e9,
        ),
        link=_LINKS[_chip(name)],
    )
    with distributed.join_instances(1 if only_planning else instance_position(emulated)[1]):
        yield target


def _chip(system: str) -> str:
    return "Bow" if system.startswith("Bow") else "GC200"


def published_speeds(costs: Any, target: Target, layout: Any) -> Any:
    """Peak rates, which no compiled program reaches."""
    from ipu_lm.program.costs import OPERATIONS_PER_ELEMENT  # These import torch too.
    from ipu_lm.program.step_time import Speeds

    chip = _chip(target.name)
    flops = _FLOAT16_FLOPS[chip] / (4 if target.precision == "float32" else 1)
    updates = flops / (_PASSES_PER_UPDATE * OPERATIONS_PER_ELEMENT)
    basis = f"from the {chip}'s published peak rates, never compared with an IPU"
    return Speeds(basis, flops, updates, target.ipu.streaming_bandwidth)


def make_cache_folder(folder: str) -> str:
    """Create the executables' folder, which the SDK would try only after a whole compilation."""
    folder = os.path.expanduser(folder)
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"cannot create --executable_cache_dir {folder}: {error.strerror}"
        ) from error
    return folder
