"""A user's examples as training steps, with weights that make the summed loss a mean."""

from __future__ import annotations

import itertools
from typing import Iterator

import numpy as np

from graphs import Graph
from ipu_lm.api.adapter import LABEL_WEIGHTS
from ipu_lm.api.examples import Data, Examples, Streams, filled
from ipu_lm.core.errors import UserError


def training_examples(model: Graph, data: Data) -> Examples:
    """`model` comes from `for_training`."""
    return Examples(data, model.inputs, optional=(LABEL_WEIGHTS,))


def epochs_of(
    examples: Examples, batch_size: int, epochs: int | None, seed: int | None
) -> Iterator[Streams]:
    """Endless without `epochs`, and in the data's own order without a `seed`."""
    for epoch in itertools.count() if epochs is None else range(epochs):
        order = None
        if seed is not None and examples.count:
            order = np.random.RandomState([seed, epoch]).permutation(examples.count).tolist()
        batches = examples.batches(batch_size, order)
        first = next(batches, None)
        if first is None and epoch == 0:
            raise UserError("the data holds no examples")
        if first is None:
            raise UserError(
                "the data ran out, and is empty when read again, as a generator is; give a list "
                "or a data set, or train for fewer steps or epochs"
            )
        yield first
        yield from batches


def weighted(model: Graph, batch: Streams, rows: int = 0) -> Streams:
    """Label weights that sum to 1, in a step that is filled up to `rows`.

    The filler repeats real rows with no weight. Zeros would not do for any model: a mean over a
    mask of zeros is NaN, which no weight removes.
    """
    count = len(next(iter(batch.values())))
    weights = batch.get(LABEL_WEIGHTS, filled(model.inputs[LABEL_WEIGHTS], count, 1))
    if not (np.isfinite(weights).all() and (weights >= 0).all()):
        raise UserError(f"stream {LABEL_WEIGHTS!r}: expected finite values of at least 0")
    repeated = np.arange(max(rows, count)) % count
    step = {name: array[repeated] for name, array in batch.items()}
    step[LABEL_WEIGHTS] = weights[repeated] / np.float32(weights.sum(dtype=np.float64) or 1)
    step[LABEL_WEIGHTS][count:] = 0
    return step
