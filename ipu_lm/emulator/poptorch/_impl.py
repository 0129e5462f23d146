"""The private functions of PopTorch that optimum-graphcore and Graphcore's tests import."""

from __future__ import annotations

import torch

from . import lazy_weights
from .errors import createPoptorchError, module_getattr
from .ops import isRunningOnIpu

__all__ = [
    "createPoptorchError",
    "isDispatchTracing",
    "isRunningOnIpu",
    "rewrapModelIfNecessary",
    "unwrapModelIfNecessary",
]
__getattr__ = module_getattr("poptorch._impl")

isDispatchTracing = isRunningOnIpu


def unwrapModelIfNecessary(model: torch.nn.Module) -> None:
    """Stop a training model's weights from returning to the host when they are touched."""
    lazy_weights.suspend(model)


def rewrapModelIfNecessary(model: torch.nn.Module) -> None:
    """Undo `unwrapModelIfNecessary`."""
    lazy_weights.resume(model)
