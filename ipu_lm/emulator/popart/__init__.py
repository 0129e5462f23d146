"""The little of PopART that PopXL programs touch: its exception, options and device list."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from enum import IntEnum
from typing import Any

from .. import machine
from ..location import caller_line
from ..unsupported import missing_names, not_emulated


class popart_exception(Exception):
    """An error that the SDK raises from its C++ side."""


exception = popart_exception


class AccumulateOuterFragmentSchedule(IntEnum):
    """How the updates of different IPUs' weights overlap. It decides only speed and memory."""

    Scheduler = 0
    Serial = 1
    OverlapCycleOptimized = 2
    OverlapMemoryOptimized = 3


class SubgraphCopyingStrategy(IntEnum):
    """When a called graph's inputs and outputs are copied. It decides only speed and memory."""

    OnEnterAndExit = 0
    JustInTime = 1


@dataclass
class SessionOptions:
    """The options behind `ir._pb_ir.getSessionOptions()`."""

    # These change what the emulator does.
    enableStochasticRounding: bool = False
    enableStableNorm: bool = False
    partialsTypeMatMuls: str = ""
    numIOTiles: int = 0
    enableEngineCaching: bool = False
    cachePath: str = "session_cache"
    replicatedGraphCount: int = 1
    enableReplicatedGraphs: bool = False
    enableDistributedReplicatedGraphs: bool = False
    globalReplicationFactor: int = 1
    globalReplicaOffset: int = 0

    # These tune speed, layout or reports on an IPU, and only enter the program's hash.
    engineOptions: dict[str, str] = field(default_factory=dict)
    convolutionOptions: dict[str, str] = field(default_factory=dict)
    matmulOptions: dict[str, str] = field(default_factory=dict)
    gclOptions: dict[str, str] = field(default_factory=dict)
    reportOptions: dict[str, str] = field(default_factory=dict)
    bufferingDepthMap: dict[str, int] = field(default_factory=dict)
    defaultBufferingDepth: int = 1
    aliasZeroCopy: bool = True
    enableOutlining: bool = True
    enablePrefetchDatastreams: bool = True
    rearrangeAnchorsOnHost: bool = True
    rearrangeStreamsOnHost: bool = False
    groupHostSync: bool = False

    def __setattr__(self, name: str, value: Any) -> None:
        declared = {option.name: str(option.type) for option in fields(self)}.get(name)
        if declared is None:
            raise not_emulated(f"The session option {name}")
        if not _has_type(value, declared):
            raise TypeError(f"{name} takes {declared}, not {value!r}. (at {caller_line()})")
        super().__setattr__(name, value)

    def getGlobalReplicationFactor(self) -> int:
        if self.enableDistributedReplicatedGraphs:
            return self.globalReplicationFactor
        return self.replicatedGraphCount if self.enableReplicatedGraphs else 1


@dataclass(frozen=True)
class DeviceInfo:
    numIpus: int


class DeviceManager:
    def enumerateDevices(self, *, numIpus: int = 1) -> list[DeviceInfo]:
        """Return the machine's devices of that size, attached or not. Sizes are powers of two."""
        if numIpus < 1 or numIpus & (numIpus - 1):
            return []
        return [DeviceInfo(numIpus)] * (machine.total_ipus() // numIpus)


def versionString() -> str:
    return "3.4.0+emulated"


def _has_type(value: Any, declared: str) -> bool:
    if declared == "dict[str, str]":
        # The bindings turn each value of these maps into text.
        return isinstance(value, dict)
    kinds = {"bool": int, "int": int, "str": str, "dict[str, int]": dict}
    return isinstance(value, kinds[declared])


__getattr__ = missing_names("popart")
