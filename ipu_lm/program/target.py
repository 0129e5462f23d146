"""The machine that a program is planned for."""

from __future__ import annotations

from dataclasses import dataclass

from ipu_lm.program.settings import IPU_SCHEDULES

IPU_TILES = 1472  # on GC200 and Bow alike
IPU_MEMORY = IPU_TILES * 624 * 1024
STREAMING_MEMORY = 64 * 10**9  # an IPU's quarter of the most that a Bow-2000 holds
NAMED_SYSTEMS = {
    "pod4": 4,
    "pod16": 16,
    "pod64": 64,
    "bow-pod4": 4,
    "bow-pod16": 16,
    "bow-pod64": 64,
}


@dataclass(frozen=True)
class IpuOptions:
    """What the Poplar compiler is told."""

    stochastic_rounding: bool = True
    io_tiles: int = 0
    available_memory_proportion: tuple[float, ...] = (0.28,)
    cache_dir: str | None = None


@dataclass(frozen=True)
class Target:
    """A resolved back end with its devices.

    For `cpu` and `cuda`, `devices` counts processes. A lone process plays every device and replica
    of a program, and all of them then share its `memory`.
    """

    backend: str = "cpu"
    devices: int = 1
    memory: int = 2**62  # bytes on each device
    precision: str = "float32"
    emulated: bool = False
    name: str = "CPU"
    host_memory: int = 2**62  # bytes of RAM for each process
    offload_dir: str | None = None  # where `offload="disk"` writes; the system's default if None
    ipu: IpuOptions = IpuOptions()

    @property
    def is_ipu(self) -> bool:
        return self.backend in IPU_SCHEDULES

    @property
    def plays_all_devices(self) -> bool:
        return not self.is_ipu and self.devices == 1

    def __str__(self) -> str:
        where = f"emulated {self.name}, on a CPU" if self.emulated else self.name
        return f"{self.backend} ({where}), {self.precision}"
