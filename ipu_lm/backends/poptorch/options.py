"""From a Program and a Target to `poptorch.Options`. No seed, rate or weight enters them."""

from __future__ import annotations

from typing import Any

from ipu_lm.program.program import Program
from ipu_lm.program.target import Target

_NO_RECOMPUTATION = 0  # popart.RecomputationType.NoRecompute


def make_options(poptorch: Any, program: Program, target: Target, cache_dir: str) -> Any:
    batch = program.batch
    options = poptorch.Options()
    options.setExecutionStrategy(poptorch.PipelinedExecution(poptorch.AutoStage.AutoIncrement))
    options.replicationFactor(batch.replicas)
    options.autoRoundNumIPUs(True)
    options.outputMode(poptorch.OutputMode.All)
    options.enableStableNorm(True)
    options.setAvailableMemoryProportion(_memory_proportions(program, target))
    options.enableExecutableCaching(cache_dir)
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
    if not program.recompute:
        options._Popart.set("autoRecomputation", _NO_RECOMPUTATION)


def _memory_proportions(program: Program, target: Target) -> dict[str, float]:
    shares = target.ipu.available_memory_proportion
    return {
        f"IPU{ipu}": shares[ipu if len(shares) > 1 else 0] for ipu in range(len(program.devices))
    }
