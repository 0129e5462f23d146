"""Seeds for random operations, made on the host."""

from __future__ import annotations

import numpy as np

from .errors import refusal

_WORD = 2**32


def create_seeds(
    seed: int,
    offset: int = 0,
    batches_per_step: int = 1,
    gradient_accumulation_factor: int = 1,
    replicas: int = 1,
) -> np.ndarray:
    """Return uint32 pairs shaped by the last three arguments, with axes of one dropped."""
    shape = (batches_per_step, gradient_accumulation_factor, replicas)
    generator = np.random.default_rng(seed + offset)
    wide = generator.integers(_WORD**2 - 1, size=shape, dtype=np.uint64, endpoint=True)
    return np.stack(np.divmod(wide, np.uint64(_WORD)), axis=-1).astype(np.uint32).squeeze()


def uint64_to_two_uint32(num: int) -> tuple[int, int]:
    if not 0 <= num < _WORD**2:
        raise refusal(f"{num} does not fit in a uint64.", ValueError)
    return divmod(int(num), _WORD)


def two_uint32_to_uint64(a: int, b: int) -> int:
    if not (0 <= a < _WORD and 0 <= b < _WORD):
        raise refusal(f"{a} and {b} must each fit in a uint32.", ValueError)
    return int(a) * _WORD + int(b)
