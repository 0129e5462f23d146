"""Dropout from raw random bits, which are several times cheaper than torch's CPU samples."""

from __future__ import annotations

import math
from typing import Any, Sequence

import numpy as np
import torch
from torch import Tensor, nn

_LEVELS = 2**16


class MaskSource:
    """Masks that torch's generator decides, so that seeding it replays them."""

    def __init__(self, probability: float) -> None:
        self._threshold = min(round(probability * _LEVELS), _LEVELS - 1)
        self._bits = np.random.SFC64(int(torch.randint(2**62, ())))
        self.scale = _LEVELS / (_LEVELS - self._threshold) if probability < 1 else 0.0

    def draw(self, shape: Sequence[int]) -> Tensor:
        """Bytes that are 1 for each element to keep. One 64-bit word decides four."""
        count = math.prod(shape)
        draws = self._bits.random_raw(-(-count // 4)).view(np.uint16)[:count]
        return torch.from_numpy((draws >= self._threshold).view(np.uint8)).view(*shape)


def masked(values: Tensor, keep: Tensor) -> Tensor:
    return keep.to(values.dtype).mul_(values)


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, probability: float) -> Tensor:
        source = MaskSource(probability)
        keep = source.draw(values.shape)
        ctx.save_for_backward(keep)
        ctx.scale = source.scale
        return masked(values, keep).mul_(source.scale)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return masked(gradient, *ctx.saved_tensors).mul_(ctx.scale), None


class RawBitsDropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return _Dropout.apply(input, self.p) if self.training and self.p else input
