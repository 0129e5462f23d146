"""Values at run time.

A value is a torch tensor that nothing ever changes, so replicas and graphs share them freely.
All floats are held as float32 and all integers as int64, and results are rounded or wrapped
to their PopXL dtype.
"""

from __future__ import annotations

import random
from typing import Any, Callable, List, Sequence

import numpy as np
import torch

from .. import dtypes
from ..utils import without_repeats

Replicated = List[torch.Tensor]

_EXPONENT_BITS = 0x7F800000
_NOISE_LEVELS = 2**13  # float32 has 13 more mantissa bits than float16.
_BLOCK = 2**16  # Elements rounded at a time, so that the passes stay in the CPU's cache.


class Fault(Exception):
    """A running operation met something that an IPU would get silently wrong."""


def carrier(dtype: dtypes.dtype) -> torch.dtype:
    """Return the torch dtype that holds values of a PopXL dtype."""
    if dtype.is_floating_point:
        return torch.float32
    return torch.int64 if dtype.is_int else torch.bool


def from_host(array: np.ndarray) -> torch.Tensor:
    held = {"f": np.float32, "b": np.bool_}.get(array.dtype.kind, np.int64)
    compact: np.ndarray = np.array(without_repeats(np.asarray(array)), held, order="C")
    return torch.from_numpy(compact).expand(array.shape)


def undefined_array(shape: Sequence[int], dtype: dtypes.dtype) -> np.ndarray:
    """Stand in for uninitialised memory with values that spoil whatever reads them."""
    poison = np.iinfo(dtype.as_numpy()).max if dtype.is_int else np.nan
    return np.full(shape, poison, dtype.as_numpy())


def per_replica(function: Callable[..., Any], operands: Sequence[Replicated]) -> list[Any]:
    """Apply a function on each replica, once for replicas that hold the very same operands."""
    done: dict[tuple[int, ...], Any] = {}
    results = []
    for arguments in zip(*operands):
        key = tuple(map(id, arguments))
        if key not in done:
            done[key] = function(*arguments)
        results.append(done[key])
    return results


class Rounding:
    """Brings a computed result into its dtype's range and precision."""

    def __init__(self, stochastic: bool) -> None:
        self._stochastic = stochastic
        self.reseed(0)

    def reseed(self, seed: int) -> None:
        self._random = random.Random(int(seed))
        if self._stochastic:
            # Every level is equally common, so the table itself adds no bias.
            order = np.random.default_rng(seed).permutation(4 * _BLOCK)
            self._noise = torch.from_numpy(order % _NOISE_LEVELS).float() / _NOISE_LEVELS

    def __call__(self, value: torch.Tensor, dtype: dtypes.dtype) -> torch.Tensor:
        if dtype is dtypes.float32:
            return value
        if dtype is dtypes.float16:
            return self._round_randomly(value) if self._stochastic else value.half().float()
        if not dtype.is_int:
            return value
        span = 256 ** dtype.as_numpy().itemsize
        lowest = -span // 2 if dtype.is_signed else 0
        return ((value - lowest) & (span - 1)) + lowest

    def _round_randomly(self, value: torch.Tensor) -> torch.Tensor:
        """Pick one of the two neighbouring float16 values, so that the mean is `value`."""
        result = torch.empty(value.shape)
        for block, rounded in zip(value.reshape(-1).split(_BLOCK), result.view(-1).split(_BLOCK)):
            spacing = (block.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
            spacing.clamp_(2.0**-14, 2.0**15).mul_(2.0**-10)
            # A random window of one table costs far less than fresh numbers for every result.
            start = self._random.randrange(len(self._noise) - _BLOCK)
            torch.addcdiv(self._noise[start : start + len(block)], block, spacing, out=rounded)
            rounded.copy_(rounded.floor_().mul_(spacing).half())
        return result


class Cell:
    """The memory of a tensor. Writing in place swaps the values that it holds."""

    __slots__ = ("_values",)

    def __init__(self, values: Replicated) -> None:
        self._values = values

    def read(self) -> Replicated:
        return self._values

    def write(self, values: Replicated) -> None:
        self._values = values


class ViewCell(Cell):
    """A rearrangement of other cells, which sees their changes and passes on its own."""

    __slots__ = ("_bases", "_rearrange")

    def __init__(self, rearrange: Callable[..., torch.Tensor], bases: Sequence[Cell]) -> None:
        self._rearrange = rearrange
        self._bases = bases

    def read(self) -> Replicated:
        return per_replica(self._rearrange, [base.read() for base in self._bases])

    def write(self, values: Replicated) -> None:
        updated = per_replica(self._scatter, [values, *(base.read() for base in self._bases)])
        for base, base_values in zip(self._bases, zip(*updated)):
            base.write(list(base_values))

    def _scatter(self, value: torch.Tensor, *bases: torch.Tensor) -> list[torch.Tensor]:
        def unflatten(flat: torch.Tensor) -> list[torch.Tensor]:
            pieces = flat.split([base.numel() for base in bases])
            return [piece.view(base.shape) for piece, base in zip(pieces, bases)]

        memory = torch.cat([base.reshape(-1) for base in bases])
        addresses = self._rearrange(*unflatten(torch.arange(len(memory))))
        memory[addresses.reshape(-1)] = value.reshape(-1)
        return unflatten(memory)
