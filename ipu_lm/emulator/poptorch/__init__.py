"""The PopTorch API of Poplar SDK 3.4, emulated on a CPU."""

from __future__ import annotations

import logging

from . import _impl, enums, ops, optim  # noqa: F401
from . import executor as _poplar_executor  # noqa: F401
from .blocks import BeginBlock, Block, BlockFunction, LegacyBeginBlockFn, removeBlocks
from .dataloader import DataLoader
from .enums import (
    AutoStage,
    ConnectionType,
    DataLoaderMode,
    MatMulSerializationMode,
    MeanReductionStrategy,
    OutputMode,
    ReductionType,
    SharingStrategy,
    SyncPattern,
)
from .errors import (
    Error,
    RecoverableError,
    UnrecoverableError,
    createPoptorchError,
    logger,
    module_getattr,
)
from .executor import VERSION, PoplarExecutor, inferenceModel, trainingModel
from .hardware import ipuHardwareIsAvailable, ipuHardwareVersion
from .ops import (
    Attribute,
    NameScope,
    cond,
    custom_op,
    dynamic_slice,
    dynamic_update,
    identity_loss,
    isRunningOnIpu,
    nop,
    recomputationCheckpoint,
    serializedMatMul,
    set_available_memory,
)
from .option_groups import TensorLocationSettings
from .options import Options
from .strategies import PipelinedExecution, ShardedExecution, Stage

__all__ = [
    "Attribute",
    "AutoStage",
    "BeginBlock",
    "Block",
    "BlockFunction",
    "ConnectionType",
    "DataLoader",
    "DataLoaderMode",
    "Error",
    "LegacyBeginBlockFn",
    "MatMulSerializationMode",
    "MeanReductionStrategy",
    "NameScope",
    "Options",
    "OutputMode",
    "PipelinedExecution",
    "PoplarExecutor",
    "RecoverableError",
    "ReductionType",
    "ShardedExecution",
    "SharingStrategy",
    "Stage",
    "SyncPattern",
    "TensorLocationSettings",
    "UnrecoverableError",
    "cond",
    "createPoptorchError",
    "custom_op",
    "dynamic_slice",
    "dynamic_update",
    "enums",
    "identity_loss",
    "inferenceModel",
    "ipuHardwareIsAvailable",
    "ipuHardwareVersion",
    "isRunningOnIpu",
    "nop",
    "ops",
    "optim",
    "recomputationCheckpoint",
    "removeBlocks",
    "serializedMatMul",
    "setLogLevel",
    "set_available_memory",
    "trainingModel",
]
__version__ = VERSION
__getattr__ = module_getattr("poptorch")

_LOG_LEVELS = {
    **dict.fromkeys(("TRACE", "TRACE_ALL", "DEBUG", "DEBUG_IR"), logging.DEBUG),
    "INFO": logging.INFO,
    "WARN": logging.WARNING,
    "ERR": logging.ERROR,
    "OFF": logging.CRITICAL,
}


def setLogLevel(level: str | int) -> None:
    """Take a level's name, or its number from 0 (TRACE) to 5 (OFF)."""
    numbered = ("TRACE", "DEBUG", "INFO", "WARN", "ERR", "OFF")
    name = numbered[level] if isinstance(level, int) else level
    if name not in _LOG_LEVELS:
        raise ValueError(f"Unknown log level {level!r}: choose from {list(_LOG_LEVELS)}.")
    logger.setLevel(_LOG_LEVELS[name])
