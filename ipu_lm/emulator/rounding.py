"""Rounding to float16, at random or inside a product, on values that stay in float32.

Nearly every float16 result passes through here, so it takes as few passes as torch allows.
"""

from __future__ import annotations

import functools
from typing import Callable

import numpy as np
import torch

_BLOCK = 2**18  # Elements rounded at a time, so that the passes stay in the CPU's cache.
_NOISE_LEVELS = 2**13  # float32 has 13 more mantissa bits than float16.
_STEPS = 2.0**10  # float16 values from one power of two to the next.
_LOWEST_POWER, _HIGHEST_POWER = 2.0**-14, 2.0**15  # Below the lowest, the spacing stays the same.
_HEADROOM = 2.0**112  # Scaled by this, a value overflows float32 just when it overflows float16.

# An IPU rounds half partials at a rate that depends on its plan. This many roundings
# show the loss of range and precision at a bearable cost.
_HALF_PARTIAL_SUMS = 4

# As tensors, because torch takes longer to wrap a number than to round a small block.
_EXPONENT_BITS = torch.tensor(0x7F800000, dtype=torch.int32)
_ZERO, _UNDO_HEADROOM = torch.tensor([0, 1 / _HEADROOM], dtype=torch.float32)


def product_with_half_partials(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Multiply two matrices, or batches of them, with a running sum that is kept in float16."""
    total = torch.zeros(())
    for columns, rows in zip(a.chunk(_HALF_PARTIAL_SUMS, -1), b.chunk(_HALF_PARTIAL_SUMS, -2)):
        total = (columns @ rows).add_(total).half()
    return total.float()


class StochasticRounding:
    """`randrange(n)` draws a whole number below n, and is the only source of chance."""

    def __init__(self, randrange: Callable[[int], int]) -> None:
        self._randrange = randrange
        scratch = torch.empty(_BLOCK, dtype=torch.int32)

        @functools.lru_cache(maxsize=256)
        def scratch_views(count: int) -> tuple[torch.Tensor, torch.Tensor]:
            return scratch[:count], scratch[:count].view(torch.float32)

        self._scratch_views = scratch_views

    def round_(self, value: torch.Tensor) -> torch.Tensor:
        """Move each element of a contiguous tensor to a float16 neighbour, keeping its mean."""
        flat = value.view(-1)
        for block in flat.split(_BLOCK) if flat.numel() > _BLOCK else [flat]:
            noise = _noise().narrow(0, self._randrange(_BLOCK), block.numel())
            bits, power = self._scratch_views(block.numel())
            torch.bitwise_and(block.view(torch.int32), _EXPONENT_BITS, out=bits)
            power.clamp_(_LOWEST_POWER, _HIGHEST_POWER)
            steps = torch.addcdiv(noise, block, power, value=_STEPS, out=block).floor_()
            torch.addcmul(_ZERO, steps, power, value=_HEADROOM / _STEPS, out=block)
            block.mul_(_UNDO_HEADROOM)
        return value


@functools.lru_cache(maxsize=None)
def _noise() -> torch.Tensor:
    """Numbers from 0 up to 1. A random window of them costs far less than fresh ones.

    One shuffle is laid out twice, so every place in a window meets every level equally often.
    """
    levels = np.random.default_rng(0).permutation(_BLOCK) % _NOISE_LEVELS
    return torch.from_numpy(np.tile(levels / _NOISE_LEVELS, 2).astype(np.float32))
