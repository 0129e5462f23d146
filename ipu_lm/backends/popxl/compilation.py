"""What the Poplar compiler is given, and what its failures mean to a user."""

from __future__ import annotations

from typing import Any

from ipu_lm.backends.cache import make_cache_folder
from ipu_lm.backends.popxl.builder import Builder
from ipu_lm.backends.sdk import import_sdk
from ipu_lm.core.errors import UserError
from ipu_lm.program.program import Program
from ipu_lm.program.target import Target


def make_builder(program: Program, target: Target) -> Builder:
    replicas = program.batch.replicas
    under_poprun = import_sdk("popdist", target.emulated).isPopdistEnvSet()
    builder = Builder(target, "popdist" if under_poprun else replicas)
    if builder.replicas != replicas:
        raise UserError(
            f"poprun started {builder.replicas} replicas, but the program has {replicas}: "
            "give --data_parallel the same number, or auto"
        )

    # PopXL has no public way to set these; its own examples reach them like this.
    options = builder.ir._pb_ir.getSessionOptions()
    options.numIOTiles = target.ipu.io_tiles
    options.enableStableNorm = True
    if program.training and target.precision == "float16":
        options.enableStochasticRounding = target.ipu.stochastic_rounding
        # By default an IPU saturates float16, which would hide an overflow from the gradient norm.
        options.engineOptions = {**options.engineOptions, "debug.nanOverflowMode": "true"}
    options.enableEngineCaching = target.ipu.cache_dir is not None
    if target.ipu.cache_dir is not None:
        options.cachePath = make_cache_folder(target.ipu.cache_dir)
    return builder


def compile_session(builder: Builder, program: Program) -> Any:
    """A `popxl.Session`. It compiles for the IPUs that it finds, without attaching to them."""
    try:
        return builder.popxl.Session(builder.ir, "ipu_hw", weights_to_host_on_exit=program.training)
    except Exception as error:
        if type(error).__name__ == "OutOfMemoryException":
            raise UserError(
                "the program does not fit in an IPU's memory: lower --micro_batch_size, "
                "--layers_per_phase or --available_memory_proportion"
            ) from error
        # The SDK has no class of its own for this one.
        if isinstance(error, RuntimeError) and "IPUs" in str(error):
            raise UserError(
                f"found no device of {builder.replicas} IPU(s) to compile for. Check `gc-monitor`; "
                "on a host without IPUs, name Poplar's target system in POPXL_OFFLINE_DEVICE"
            ) from error
        raise
