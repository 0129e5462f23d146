"""Compiles a Pipeline with PopTorch under a Program's options, and attaches it to its IPUs."""

from __future__ import annotations

import logging
import os
import tempfile
from typing import Any

import torch
from torch import Tensor

from ipu_lm.backends.poptorch.optimizers import make_optimizer, set_rate
from ipu_lm.backends.poptorch.pipeline import Pipeline
from ipu_lm.backends.poptorch.replay import one_line
from ipu_lm.backends.sdk import make_cache_folder
from ipu_lm.core.errors import UserError
from ipu_lm.program.program import Program
from ipu_lm.program.target import Target

logger = logging.getLogger(__name__)

_NO_RECOMPUTATION = 0  # popart.RecomputationType.NoRecompute


class CompiledModel:
    """A Pipeline that PopTorch has wrapped and compiled, with its optimiser if it trains.

    PopTorch attaches as it compiles, unless its target is offline, and then it cannot run. So
    construction compiles offline, into the cache, and the first `attach` loads from there.
    """

    def __init__(
        self,
        poptorch: Any,
        pipeline: Pipeline,
        program: Program,
        target: Target,
        example: tuple[Tensor, ...],
    ) -> None:
        self._poptorch, self._pipeline, self._example = poptorch, pipeline, example
        self._program, self._target = program, target
        self._scratch = tempfile.TemporaryDirectory()
        self._cache_dir = make_cache_folder(str(target.ipu.cache_dir or self._scratch.name))
        _warn_of_rounding(program)
        self.optimizer: Any = None
        self.wrapped = self._wrap(offline=True)
        try:
            self.wrapped.compile(example)
        except poptorch.Error as error:
            raise pipeline.explain(error) from error
        self.wrapped.destroy()
        self.wrapped = self._wrap(offline=False)

    def attach(self) -> None:
        try:
            if self.wrapped.isCompiled():
                self.wrapped.attachToDevice()
            else:
                self.wrapped.compile(self._example)
        except self._poptorch.Error as error:
            raise UserError(f"poptorch cannot take its IPUs: {one_line(error)}") from error

    def detach(self) -> None:
        """Release the IPUs. The SDK first fetches the weights and the optimiser's state."""
        if self.wrapped.isAttachedToDevice():
            self.wrapped.detachFromDevice()

    def prepare_update(self, rate: float, seed: int) -> None:
        """Give the next call its learning rate and the seed of all its random numbers."""
        assert self._program.optimizer
        set_rate(
            self.optimizer, self._program.optimizer, self._target.precision, rate, seed / 2**64
        )
        self.wrapped.setOptimizer(self.optimizer)
        self.wrapped.rng_state = [seed]

    def close(self) -> None:
        self.wrapped.destroy()
        self._scratch.cleanup()

    def _wrap(self, offline: bool) -> Any:
        poptorch, program = self._poptorch, self._program
        options = _make_options(poptorch, program, self._target, self._cache_dir)
        # Or the weights go into the model's protobuf, which cannot exceed 2 GB.
        options._Popart.set("saveInitializersToFile", os.path.join(self._scratch.name, "weights"))
        if offline:
            options.useOfflineIpuTarget()
        if not program.training:
            return poptorch.inferenceModel(self._pipeline, options)
        self.optimizer = make_optimizer(poptorch, self._pipeline, program, self._target.precision)
        return poptorch.trainingModel(self._pipeline, options, self.optimizer)


def _warn_of_rounding(program: Program) -> None:
    """Warn that a program will compile twice if its number of IPUs is no power of two.

    The cache's hash holds the device's size, and only a real device's is rounded up.
    """
    used = len(program.devices) * program.batch.replicas
    if used & (used - 1):
        logger.warning(
            f"This program uses {used} IPUs and PopTorch reserves {1 << used.bit_length()}, so it "
            "compiles again when it first attaches, even after --compile_only. To compile once, "
            "make --layers_per_ipu's IPUs and --data_parallel powers of two"
        )


def _make_options(poptorch: Any, program: Program, target: Target, cache_dir: str) -> Any:
    """Make PopTorch's options. They hold no seed, rate or weight, which would force a compile."""
    batch = program.batch
    options = poptorch.Options()
    options.setExecutionStrategy(poptorch.PipelinedExecution(poptorch.AutoStage.AutoIncrement))
    options.replicationFactor(batch.replicas)
    options.autoRoundNumIPUs(True)
    options.outputMode(poptorch.OutputMode.All)
    options.enableStableNorm(True)
    options.setAvailableMemoryProportion(_memory_proportions(program, target))
    options.enableExecutableCaching(cache_dir)
    if target.precision == "float16" and target.ipu.half_partials:
        options.Precision.setPartialsType(torch.float16)
    if program.training:
        _set_up_training(poptorch, options, program, target)
    else:
        # Inference has no accumulation: each micro-batch is an iteration of its own.
        options.deviceIterations(batch.device_iterations * batch.micro_batches)
    return options


def _set_up_training(poptorch: Any, options: Any, program: Program, target: Target) -> None:
    batch = program.batch
    options.deviceIterations(batch.device_iterations)
    options.Training.gradientAccumulation(batch.micro_batches)
    # The label weights have already divided by the whole step's labels.
    options.Training.accumulationAndReplicationReductionType(poptorch.ReductionType.Sum)
    options.Precision.enableStochasticRounding(
        target.precision == "float16" and target.ipu.stochastic_rounding
    )
    options.TensorLocations.setOptimizerLocation(
        poptorch.TensorLocationSettings()
        .useOnChipStorage(program.offload != "ram")
        .useReplicatedTensorSharding(batch.replicas > 1)
    )
    # Or PopART keeps a host buffer for every accumulator, which nothing reads.
    options._Popart.set("disableGradAccumulationTensorStreams", True)
    read = [name for block in program.blocks for name in block.parameters]
    if len(set(read)) < len(read):
        # Or a tied weight's gradient from the head is stashed, whole, for every micro-batch in
        # flight. With this, each block adds its share straight to the accumulator.
        options._Popart.set("decomposeGradSum", True)
    if not program.recompute:
        options._Popart.set("autoRecomputation", _NO_RECOMPUTATION)


def _memory_proportions(program: Program, target: Target) -> dict[str, float]:
    shares = target.ipu.available_memory_proportion
    return {
        f"IPU{ipu}": shares[ipu if len(shares) > 1 else 0] for ipu in range(len(program.devices))
    }
