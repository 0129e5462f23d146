"""`Options`: everything about how a model is compiled and run."""

from __future__ import annotations

import copy
import os
from typing import Any

import torch

from .enums import ConnectionType, OutputMode, SyncPattern
from .errors import not_emulated, require
from .option_groups import (
    DistributedOptions,
    PopartOptions,
    PrecisionOptions,
    TensorLocationOptions,
    TrainingOptions,
)
from .settings import Freezable, Settings
from .strategies import PipelinedExecution


class Options(Settings):
    def __init__(self) -> None:
        super().__init__(
            replication_factor=1,
            device_iterations=1,
            broadcast_buffers=True,
            auto_round_num_ipus=False,
            output_mode=OutputMode.Default.value,
            output_return_period=1,
            connection_type=ConnectionType.Always.value,
            sync_pattern=SyncPattern.Full.value,
            available_memory_proportion={},
            log_dir=".",
        )
        self._popart = PopartOptions()
        self._precision = PrecisionOptions(self._popart)
        self._training = TrainingOptions()
        self._distributed = DistributedOptions()
        self._locations = TensorLocationOptions()
        self._execution_strategy = PipelinedExecution()
        if os.getenv("POPTORCH_CACHE_DIR"):
            self.enableExecutableCaching(os.environ["POPTORCH_CACHE_DIR"])
        if os.getenv("POPTORCH_DEFAULT_OPTIONS"):
            raise not_emulated("The POPTORCH_DEFAULT_OPTIONS variable")

    @property
    def Training(self) -> TrainingOptions:
        return self._training

    @property
    def Precision(self) -> PrecisionOptions:
        return self._precision

    @property
    def TensorLocations(self) -> TensorLocationOptions:
        return self._locations

    @property
    def Distributed(self) -> DistributedOptions:
        return self._distributed

    @property
    def _Popart(self) -> PopartOptions:
        return self._popart

    def _with(self, **values: Any) -> Options:
        self.createOrSet(**values)
        return self

    # The batch

    def deviceIterations(self, device_iterations: int) -> Options:
        return self._with(device_iterations=device_iterations)

    def replicationFactor(self, replication_factor: int) -> Options:
        return self._with(replication_factor=replication_factor)

    def outputMode(
        self, output_mode: OutputMode, output_return_period: int | None = None
    ) -> Options:
        require(isinstance(output_mode, OutputMode), "Pass a poptorch.OutputMode.")
        period = output_return_period or 0
        require(
            output_mode is not OutputMode.EveryN or period > 0,
            "OutputMode.EveryN needs a positive output_return_period.",
        )
        return self._with(output_mode=output_mode.value, output_return_period=period or 1)

    def defaultOutputMode(self) -> bool:
        return self.output_mode == OutputMode.Default

    def broadcastBuffers(self, broadcast_buffers: bool = True) -> Options:
        return self._with(broadcast_buffers=broadcast_buffers)

    def updatableNamedBuffers(self, buffers: list[str]) -> Options:
        """Name the buffers that `copyNamedBuffersToDevice` uploads."""
        self._popart.set("updatableNamedBuffers", buffers)
        return self

    def randomSeed(self, random_seed: int) -> Options:
        """Seed the device and, as the SDK does, torch's generator on the host too."""
        require(isinstance(random_seed, int), "The random seed must be an integer.")
        torch.manual_seed(random_seed)
        return self._with(random_seed=random_seed)

    # The device

    def setExecutionStrategy(self, strategy: PipelinedExecution) -> Options:
        require(isinstance(strategy, PipelinedExecution), "Pass an execution strategy.")
        self.checkIsFrozen()
        self._execution_strategy = strategy
        return self

    def autoRoundNumIPUs(self, auto_round_num_ipus: bool = True) -> Options:
        return self._with(auto_round_num_ipus=auto_round_num_ipus)

    def connectionType(self, connection_type: ConnectionType) -> Options:
        require(isinstance(connection_type, ConnectionType), "Pass a poptorch.ConnectionType.")
        return self._with(connection_type=connection_type.value)

    def useOfflineIpuTarget(self, ipu_version: int = 2) -> Options:
        return self.connectionType(ConnectionType.Never)._with(ipu_version=ipu_version)

    def useIpuModel(self, use_model: bool) -> Options:
        return self._with(use_model=use_model)

    def enableExecutableCaching(self, path: str | None) -> Options:
        self._popart.set("enableEngineCaching", path is not None)
        if path is not None:
            require(isinstance(path, str), f"The cache folder must be a str, not {path!r}.")
            self._popart.set("cachePath", path)
        return self

    # Speed, memory and logs

    def setAvailableMemoryProportion(
        self, available_memory_proportion: dict[str, float]
    ) -> Options:
        shares = {}
        for key, share in available_memory_proportion.items():
            require(key[:3] == "IPU" and key[3:].isdigit(), f"{key!r} is not a key like 'IPU0'.")
            shares[int(key[3:])] = share
        return self._with(available_memory_proportion=shares)

    def syncPattern(self, sync_pattern: SyncPattern) -> Options:
        require(isinstance(sync_pattern, SyncPattern), "Pass a poptorch.SyncPattern.")
        return self._with(sync_pattern=sync_pattern.value)

    def enableStableNorm(self, enabled: bool) -> Options:
        self._popart.set("enableStableNorm", enabled)
        return self

    def modelName(self, name: str) -> Options:
        return self._with(model_name=name)

    def logDir(self, log_dir: str) -> Options:
        return self._with(log_dir=log_dir)

    def showCompilationProgressBar(self, show: bool = True) -> Options:
        self.checkIsFrozen()
        return self

    def relaxOptimizerAttributesChecks(self, relax: bool = True) -> Options:
        self.checkIsFrozen()
        return self

    def disableModuleNamescope(self) -> Options:
        self.checkIsFrozen()
        return self

    # The whole

    def toDict(self) -> dict[str, Any]:
        require(not self.defaultOutputMode(), "Choose an output mode before calling toDict().")
        return {
            **self._execution_strategy.backendOptions(),
            **self._popart.options,
            **self._values,
            **self._training.toDict(),
            **self._distributed.toDict(),
            **self._locations.toDict(),
        }

    def clone(self) -> Options:
        """Return a copy that is not frozen."""
        return copy.deepcopy(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Options:
        duplicate = type(self).__new__(type(self))
        vars(duplicate).update(copy.deepcopy(vars(self), memo))
        duplicate._freeze(False)
        return duplicate

    def _freeze(self, frozen: bool = True) -> None:
        for part in (self, *vars(self).values()):
            if isinstance(part, Freezable):
                part._frozen = frozen

    @property
    def _micro_batches(self) -> int:
        """How many micro-batches one call of the model consumes."""
        accumulation = self._training.gradient_accumulation
        return self.device_iterations * accumulation * self.replication_factor
