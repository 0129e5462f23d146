"""The machine that a program is planned for, and all that the planner knows of its back end."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable, ContextManager, Mapping

from ipu_lm.program.optimizer import Optimizer

IPU_TILES = 1472  # on GC200 and Bow alike
IPU_MEMORY = IPU_TILES * 624 * 1024
NAMED_SYSTEMS = {
    "pod4": 4,
    "pod16": 16,
    "pod64": 64,
    "bow-pod4": 4,
    "bow-pod16": 16,
    "bow-pod64": 64,
}

# Each back end's spec by name, in the order of `--backend`'s choices. `ipu_lm.backends` fills it.
BACKENDS: dict[str, BackendSpec] = {}


@dataclass(frozen=True)
class MemoryRules:
    """What a back end keeps in memory, and where. The defaults are those of torch on a GPU."""

    separate: bool = True  # The device's memory is not the host's, so offloading to RAM frees it.
    master_weights: bool = True  # Half precision computes with a copy of float32 weights.
    shards_state: bool = False  # Replicas divide all that is offloaded, as well as the moments.
    prefetches: bool = True  # The next phase loads while this one runs, or is updated whole.
    keeps_dropout_mask: bool = True  # as a byte for each element
    keeps_dropout_result: bool = True
    # What a float16 layer holds beyond the activations that torch saves, as a share of those.
    saved_overhead: float = 0.0
    widens: bool = False  # In half precision, it computes powers, sums and what follows in float32.
    log_softmax_copies: int = 0  # of the logits, beyond torch's
    fuses_attention: bool = True  # `scaled_dot_product_attention` never holds all of its scores,
    fuses_attention_dropout: bool = True  # even with dropout.
    has_kernels: bool = False  # for `packed_attention` and `linear_cross_entropy`
    accumulates_in_place: bool = False  # A weight's gradient needs no temporary.
    # Freed memory that an allocator holds on to, as a share of the tensors; seen with glibc.
    tensor_overhead: float = 0.10
    device_overhead: float = 0.0  # the share of a device's memory that tensors cannot use
    store: str = "host RAM"  # where `offload="ram"` keeps things
    pins_store: bool = False  # which rounds each tensor in RAM up to a power of two
    store_size: int | None = None  # in bytes for each device, if it is not the host's RAM


@dataclass(frozen=True)
class BackendSpec:
    """What a back end can do, as data that needs neither its SDK nor torch.

    So `--plan` refuses what a run would, and `--help` stays quick.
    """

    name: str
    device: str  # what messages call one of its devices
    # Each schedule that it runs, with the offloads that `auto` tries there, fastest first.
    schedules: Mapping[str, tuple[str, ...]]
    # Called with the ExecutionSettings and `only_planning`. It finds the devices.
    open_target: Callable[[Any, bool], ContextManager[Target]]
    # Called with a graph, a Program, a Target and a State. It returns an Executor.
    make_executor: Callable[..., Any]
    # Whether this machine has its devices. `--backend auto` takes the last back end that has.
    is_at_hand: Callable[[], bool]
    precisions: tuple[str, ...] = ("float32", "float16", "bfloat16")
    # The execution settings that it reads, of those that not every back end does.
    own_settings: tuple[str, ...] = ()
    memory: MemoryRules = MemoryRules()
    # Each device is a process that torchrun starts. Otherwise they are taken in powers of two.
    uses_processes: bool = True
    compiled: bool = False  # Its shapes are fixed, so a short step is filled up.
    lockstep: bool = False  # It pipelines in that order alone; see `PipelineOrder`.
    ties_on_one_device: bool = False  # All stages that read a weight must share a device.
    one_rate_per_call: bool = (
        False  # A call makes exactly `device_iterations` updates, at one rate.
    )
    runs_recurrent_layers: bool = True
    describe_kernels: Callable[[Target], str] | None = None  # in a line for the run's log
    # Called with a graph's costs, a Target and a Layout. It returns Speeds, for a plan's step time.
    speeds: Callable[..., Any] | None = None
    # These raise UserError for anything else that it cannot honour.
    check_target: Callable[[Target], None] = lambda target: None
    check_optimizer: Callable[[Optimizer], None] = lambda optimizer: None

    def reads(self, setting: str) -> bool:
        """Whether an execution setting can have an effect on this back end."""
        others = (spec.own_settings for spec in BACKENDS.values())
        return setting in self.own_settings or not any(setting in own for own in others)

    def offloads_to(self, store: str) -> bool:
        return any(store in offloads for offloads in self.schedules.values())

    def alternatives(self, is_able: Callable[[BackendSpec], bool]) -> list[BackendSpec]:
        """The back ends that pass a test, with those for the same kind of device first."""
        able = filter(is_able, BACKENDS.values())
        return sorted(able, key=lambda spec: spec.device != self.device)


def register(*specs: BackendSpec) -> None:
    BACKENDS.update({spec.name: spec for spec in specs})


@dataclass(frozen=True)
class IpuOptions:
    """What the Poplar compiler is told."""

    stochastic_rounding: bool = True
    io_tiles: int = 0
    available_memory_proportion: tuple[float, ...] = (0.28,)
    cache_dir: str | None = None
    half_partials: bool = False
    streaming_bandwidth: float = 20e9  # bytes a second; only a plan's estimate reads it

    def io_tiles_for(self, micro_batches: int) -> int:
        """Return the I/O tiles to reserve: none for one micro-batch, with nothing to overlap."""
        return self.io_tiles if micro_batches > 1 else 0


@dataclass(frozen=True)
class Link:
    """How fast one device sends to another."""

    bytes_per_second: float = float("inf")
    latency: float = 0.0  # seconds

    def seconds(self, size: float) -> float:
        return self.latency + size / self.bytes_per_second


@dataclass(frozen=True)
class Target:
    """A resolved back end with its devices.

    Where devices are processes, a lone one plays every device and replica of a program, and all of
    them then share its `memory`.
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
    link: Link = Link()  # Between processes, it is measured only for a plan.

    @property
    def spec(self) -> BackendSpec:
        return BACKENDS[self.backend]

    @property
    def plays_all_devices(self) -> bool:
        return self.spec.uses_processes and self.devices == 1

    def __str__(self) -> str:
        where = f"emulated {self.name}, on a CPU" if self.emulated else self.name
        return f"{self.backend} ({where}), {self.precision}"
