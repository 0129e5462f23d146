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

from ...rounding import StochasticRounding
from .. import dtypes
from ..utils import without_repeats

Replicated = List[torch.Tensor]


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
        self._stochastic = StochasticRounding(random.Random(0).randrange) if stochastic else None

    def __call__(
        self, value: torch.Tensor, dtype: dtypes.dtype, operands: Sequence[torch.Tensor]
    ) -> torch.Tensor:
        """`value` was computed from `operands`. If its memory is its own, that may be reused."""
        if dtype is dtypes.float16 and self._stochastic:
            if not value.is_contiguous() or _memory(value) in map(_memory, operands):
                value = value.clone(memory_format=torch.contiguous_format)
            return self._stochastic.round_(value)
        if dtype is dtypes.float16:
            return value.half().float()
        if not dtype.is_int:
            return value
        span = 256 ** dtype.as_numpy().itemsize
        lowest = -span // 2 if dtype.is_signed else 0
        return ((value - lowest) & (span - 1)) + lowest


def _memory(value: torch.Tensor) -> int:
    return value.untyped_storage().data_ptr()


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
