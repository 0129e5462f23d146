"""Chooses the examples of each step."""

from __future__ import annotations

from typing import Sequence

import numpy as np


def deal_epoch(
    lengths: Sequence[int] | np.ndarray, batch_size: int, seed: int, epoch: int
) -> list[np.ndarray]:
    """Deal every example once into steps of `batch_size` (the last may be short).

    The examples are ranked by length and cut into `batch_size` strata, and each step draws one
    from each. So all steps hold about as many tokens, and a program with a fixed number of rows
    wastes few of them.
    """
    if batch_size < 1:
        raise ValueError(f"A step needs at least one example, not {batch_size}")
    count = len(lengths)
    # NumPy promises never to change RandomState's numbers, and makes no such promise for Generator.
    random = np.random.RandomState([seed % 2**32, (seed >> 32) % 2**32, epoch])
    shuffled = random.permutation(count)
    ranked = shuffled[np.argsort(np.asarray(lengths)[shuffled], kind="stable")]

    full_steps, remainder = divmod(count, batch_size)
    short_step = []
    if remainder:
        # Evenly spaced ranks from a random start give every example the same chance.
        ranks = (random.randint(count) + np.arange(remainder, dtype=np.int64) * count) // remainder
        short_step.append(ranked[ranks])
        ranked = np.delete(ranked, ranks)

    strata = ranked.reshape(batch_size, full_steps)
    for stratum in strata:
        random.shuffle(stratum)
    return list(np.ascontiguousarray(strata.T)) + short_step


def longest_step(lengths: Sequence[int] | np.ndarray, batch_size: int) -> np.ndarray:
    """Lengths, longest first, that no step of `deal_epoch` exceeds at any rank."""
    stratum = max(1, len(lengths) // batch_size)
    return np.sort(np.asarray(lengths, np.int64))[::-stratum][:batch_size]
