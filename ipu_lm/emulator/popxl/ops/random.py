"""Random operations. Each is a pure function of its seed tensor."""

from __future__ import annotations

import functools
import hashlib
import math
from typing import Callable, Iterable

import numpy as np
import torch

from .. import dtypes
from .._engine.op import Gradient, compute
from ..context import gcg
from ..errors import refusal
from ..tensor import Tensor, TensorSpec, static_shape
from ._rules import broadcast_shapes, check_floats, check_operands

_PERIOD = 2**20  # Of the table that dropout masks are cut from.


def _source(seed: Tensor) -> Callable[[torch.Tensor], int]:
    """Return what turns the seed's value into random bits, for an op in the current graph."""
    _check_seed(seed)
    # On an IPU the numbers also depend on the tile layout, which another graph need not share.
    layout = gcg().name
    return lambda value: _mix(value.tolist(), layout)


def _mix(*parts: object) -> int:
    """64 bits that look unrelated for any two sets of parts."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8], "little")


def _check_seed(seed: Tensor) -> None:
    check_operands(seed)
    if seed.shape != (2,) or seed.dtype is not dtypes.uint32:
        raise refusal(f"A seed is a uint32 tensor of the shape (2,), not {seed}.", ValueError)


def split_random_seed(seed: Tensor, n: int = 2) -> tuple[Tensor, ...]:
    def derive(branch: int) -> Tensor:
        def kernel(value: torch.Tensor) -> torch.Tensor:
            return torch.tensor(divmod(_mix(value.tolist(), branch), 2**32))

        return compute("split_random_seed", kernel, [seed], seed.spec, [None], exact=True)

    _check_seed(seed)
    return tuple(derive(branch) for branch in range(n))


@functools.lru_cache(maxsize=4)
def _mask_table(p: float) -> torch.Tensor:
    """One shuffle laid out twice, so that every place in a window is dropped equally often."""
    kept = np.random.default_rng(0).permutation(_PERIOD) >= min(round(p * _PERIOD), _PERIOD - 1)
    return torch.from_numpy(np.tile(kept * np.float32(1 / (1 - p)), 2))


def _mask(bits: int, count: int, p: float) -> torch.Tensor:
    """Random windows of a table, which cost far less than fresh numbers."""
    windows = [
        _mask_table(p).narrow(0, _mix(bits, start) % _PERIOD, min(_PERIOD, count - start))
        for start in range(0, count or 1, _PERIOD)
    ]
    return windows[0] if len(windows) == 1 else torch.cat(windows)


def _dropout(kind: str, t: Tensor, seed: Tensor, shape: tuple[int, ...], p: float) -> Tensor:
    check_floats(kind, t)
    if not 0 <= p < 1:
        raise refusal(f"A dropout probability is at least 0 and below 1, not {p}.")
    if broadcast_shapes(kind, [shape, t.shape]) != t.shape:
        raise refusal(f"A mask of the shape {shape} does not fit {t}.")
    source, count = _source(seed), math.prod(shape)

    def drop(x: torch.Tensor, seed_value: torch.Tensor) -> torch.Tensor:
        return x * _mask(source(seed_value), count, p).view(shape)

    return compute(kind, drop, [t, seed], t.spec, [Gradient(drop, (seed,)), None])


def dropout(t: Tensor, seed_tensor: Tensor, p: float) -> Tensor:
    check_operands(t)
    return _dropout("dropout", t, seed_tensor, t.shape, p)


def shaped_dropout(t: Tensor, seed_tensor: Tensor, shape: Iterable[int], ratio: float) -> Tensor:
    return _dropout("shaped_dropout", t, seed_tensor, static_shape(shape), ratio)


def _sample(method: str, seed: Tensor, spec: TensorSpec, *parameters: float) -> Tensor:
    if not spec.dtype.is_floating_point:
        raise refusal(f"Random values are floating-point, not {spec.dtype}.")
    source = _source(seed)

    def draw(seed_value: torch.Tensor) -> torch.Tensor:
        generator = np.random.default_rng(source(seed_value))
        values = getattr(generator, method)(*parameters, spec.shape)
        return torch.as_tensor(values, dtype=torch.float32)

    return compute(f"random_{method}", draw, [seed], spec, [None])


def random_uniform(
    seed_tensor: Tensor,
    shape: Iterable[int],
    low: float = 0.0,
    high: float = 1.0,
    dtype: dtypes.dtype = dtypes.float32,
) -> Tensor:
    return _sample("uniform", seed_tensor, TensorSpec(tuple(shape), dtype), low, high)


def random_normal(
    seed_tensor: Tensor,
    shape: Iterable[int],
    mean: float = 0.0,
    std: float = 1.0,
    dtype: dtypes.dtype = dtypes.float32,
) -> Tensor:
    return _sample("normal", seed_tensor, TensorSpec(tuple(shape), dtype), mean, std)
