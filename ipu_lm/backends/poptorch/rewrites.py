"""Torch functions that PopTorch computes differently, each with a form that it computes right."""

from __future__ import annotations

import math
from typing import Any, Callable

import torch
from torch import Tensor
from torch.nn import functional


def _gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """PopTorch's own GELU is the tanh approximation, whichever is asked for."""
    if approximate != "none":
        return functional.gelu(input, approximate=approximate)
    return input * 0.5 * (1.0 + torch.erf(input * math.sqrt(0.5)))


# By function, not by module, so that a stage may call either.
SUBSTITUTES: dict[Callable[..., Any], Callable[..., Any]] = {functional.gelu: _gelu}
