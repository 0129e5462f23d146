"""The groups under `Options`: Training, Precision, TensorLocations, Distributed and _Popart."""

from __future__ import annotations

import os
from typing import Any

import torch

from .enums import MeanReductionStrategy, ReductionType
from .errors import located, not_emulated, require
from .settings import Freezable, Settings

# PopART session options that the emulator acts on.
_HONOURED = {
    "cachePath",
    "enableEngineCaching",
    "enableFloatingPointChecks",
    "enableStochasticRounding",
    "partialsTypeMatMuls",
    "saveInitializersToFile",
    "updatableNamedBuffers",
}
# Those that decide only speed, memory or reports.
_TUNING = {
    "accumulateOuterFragmentSettings.excludedVirtualGraphs",
    "accumulateOuterFragmentSettings.schedule",
    "autoRecomputation",
    "convolutionOptions",
    "decomposeGradSum",
    "defaultBufferingDepth",
    "defaultPrefetchBufferingDepth",
    "disableGradAccumulationTensorStreams",
    "enableExplicitIR",
    "enableOutlining",
    "enablePrefetchDatastreams",
    "enableStableNorm",
    "engineOptions",
    "outlineThreshold",
    "patterns",
    "patterns_level",
    "rearrangeAnchorsOnHost",
    "scheduleNonWeightUpdateGradientConsumersEarly",
    "subgraphCopyingStrategy",
    "timeLimitScheduler",
}


class PopartOptions(Freezable):
    """Options passed straight to PopART, the compiler under PopTorch."""

    def __init__(self) -> None:
        self.options: dict[str, Any] = {}

    def set(self, key: str, value: Any) -> PopartOptions:
        self.checkIsFrozen()
        if key not in _HONOURED | _TUNING:
            raise not_emulated(f"The PopART option {key!r}")
        self.options[key] = value
        return self

    def setEngineOptions(self, engine_options: dict[str, str]) -> PopartOptions:
        return self.set("engineOptions", engine_options)

    def setPatterns(self, patterns: dict[str, bool], level: int = 2) -> PopartOptions:
        require(isinstance(patterns, dict), "patterns must be a dict from name to bool.")
        require(isinstance(level, int), "level must be an integer.")
        return self.set("patterns", patterns).set("patterns_level", level)

    def __repr__(self) -> str:
        return f"PopartOptions({self.options})"


class PrecisionOptions(Settings):
    def __init__(self, popart: PopartOptions) -> None:
        super().__init__()
        self._popart = popart

    def enableStochasticRounding(self, enabled: bool) -> PrecisionOptions:
        self._popart.set("enableStochasticRounding", enabled)
        return self

    def enableFloatingPointExceptions(self, enabled: bool) -> PrecisionOptions:
        require(isinstance(enabled, bool), "enableFloatingPointExceptions takes True or False.")
        self._popart.set("enableFloatingPointChecks", enabled)
        return self

    def setPartialsType(self, dtype: torch.dtype) -> PrecisionOptions:
        if dtype not in (torch.float32, torch.float16):
            raise ValueError(located(f"Partials are torch.float or torch.half, not {dtype}."))
        name = "half" if dtype == torch.float16 else "float"
        self._popart.set("partialsTypeMatMuls", name)
        self._popart.set("convolutionOptions", {"partialsType": name})
        return self


class TrainingOptions(Settings):
    def __init__(self) -> None:
        super().__init__(
            gradient_accumulation=1,
            accumulation_and_replication_reduction_type=ReductionType.Mean,
            meanAccumulationAndReplicationReductionStrategy=MeanReductionStrategy.Post,
        )

    def gradientAccumulation(self, gradient_accumulation: int) -> TrainingOptions:
        self.gradient_accumulation = gradient_accumulation
        return self

    def accumulationAndReplicationReductionType(
        self, reduction_type: ReductionType
    ) -> TrainingOptions:
        if reduction_type is not ReductionType.Sum and reduction_type is not ReductionType.Mean:
            raise ValueError(located("Gradients are reduced by ReductionType.Mean or .Sum."))
        self.accumulation_and_replication_reduction_type = reduction_type
        return self

    def setMeanAccumulationAndReplicationReductionStrategy(
        self, mean_reduction_strategy: MeanReductionStrategy
    ) -> TrainingOptions:
        if mean_reduction_strategy is MeanReductionStrategy.PostAndLoss:
            raise not_emulated("MeanReductionStrategy.PostAndLoss")
        self.meanAccumulationAndReplicationReductionStrategy = mean_reduction_strategy
        return self

    def setAutomaticLossScaling(self, enabled: bool) -> TrainingOptions:
        self.checkIsFrozen()
        if enabled:
            raise not_emulated("Automatic loss scaling")
        return self


class DistributedOptions(Settings):
    def __init__(self) -> None:
        super().__init__(num_distributed_processes=1, distributed_process_id=0)
        self.setEnvVarNames("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK")

    def configureProcessId(self, process_id: int, num_processes: int) -> DistributedOptions:
        self.set(num_distributed_processes=num_processes, distributed_process_id=process_id)
        return self

    def setEnvVarNames(self, var_num_processes: str, var_process_id: str) -> DistributedOptions:
        count, rank = os.getenv(var_num_processes, "1"), os.getenv(var_process_id, "0")
        return self.configureProcessId(int(rank), int(count))

    def disable(self) -> DistributedOptions:
        return self.configureProcessId(0, 1)

    @property
    def processId(self) -> int:
        return self.distributed_process_id

    @property
    def numProcesses(self) -> int:
        return self.num_distributed_processes


class TensorLocationSettings(Settings):
    """Where a kind of tensor lives. It decides memory and speed, never a value."""

    def _choose(self, name: str, value: int, wanted: type) -> TensorLocationSettings:
        require(isinstance(value, wanted), f"{name} must be {wanted.__name__}, not {value!r}.")
        self.createOrSet(**{name: int(value)})
        return self

    def minElementsForOffChip(self, min_elements: int) -> TensorLocationSettings:
        return self._choose("minElementsForOffChip", min_elements, int)

    def minElementsForReplicatedTensorSharding(self, min_elements: int) -> TensorLocationSettings:
        return self._choose("minElementsForReplicatedTensorSharding", min_elements, int)

    def useOnChipStorage(self, use: bool | None = True) -> TensorLocationSettings:
        if use is None:
            self.deleteIfExists("onChip")
            return self
        return self._choose("onChip", use, bool)

    def useReplicatedTensorSharding(self, use: bool = True) -> TensorLocationSettings:
        return self._choose("useReplicatedTensorSharding", use, bool)

    def useIOTilesToLoad(self, use: bool = True) -> TensorLocationSettings:
        return self._choose("useIOTilesToLoad", use, bool)

    def useIOTilesToStore(self, use: bool = True) -> TensorLocationSettings:
        return self._choose("useIOTilesToStore", use, bool)


class TensorLocationOptions(Settings):
    def _locate(self, kind: str, location: TensorLocationSettings) -> TensorLocationOptions:
        require(isinstance(location, TensorLocationSettings), "Pass a TensorLocationSettings.")
        self.createOrSet(**{f"location_{kind}": location.toDict()})
        return self

    def numIOTiles(self, num_tiles: int) -> TensorLocationOptions:
        require(
            isinstance(num_tiles, int) and num_tiles in range(32, 193, 2),
            f"numIOTiles takes an even number from 32 to 192, not {num_tiles!r}.",
        )
        self.createOrSet(numIOTiles=num_tiles)
        return self

    def setActivationLocation(self, location: TensorLocationSettings) -> TensorLocationOptions:
        return self._locate("activation", location)

    def setWeightLocation(self, location: TensorLocationSettings) -> TensorLocationOptions:
        return self._locate("weight", location)

    def setOptimizerLocation(self, location: TensorLocationSettings) -> TensorLocationOptions:
        return self._locate("optimizer", location)

    def setAccumulatorLocation(self, location: TensorLocationSettings) -> TensorLocationOptions:
        return self._locate("accumulator", location)
