"""The validation of `ipu_lm.train`."""

from __future__ import annotations

import math
from collections import defaultdict
from contextlib import contextmanager
from typing import Any, Callable, Iterator, Mapping, Union

import numpy as np

from graphs import Graph
from ipu_lm.api.examples import Data, Streams, in_steps, label_weights, training_examples, weighted
from ipu_lm.api.feed import RandomState
from ipu_lm.api.settings import is_number
from ipu_lm.core.errors import UserError
from ipu_lm.training.predictor import Predictor
from ipu_lm.training.task import Scores

# From the outputs and the inputs of all validation rows, a score, or several by name.
Metric = Callable[[Streams, Streams], Union[float, Mapping[str, float]]]


class Validation:
    """A user's validation data, scored by its mean loss and by their own metric."""

    def __init__(self, model: Graph, data: Data, metric: Metric | None) -> None:
        if metric is not None and not callable(metric):
            raise UserError(f"metric must be a function of (outputs, inputs), not {metric!r:.60}")
        self._model, self._metric = model, metric
        self.outputs = tuple(model.outputs) if metric else ("loss",)
        with _about_validation():
            self._examples = training_examples(
                model, list(data) if isinstance(data, Iterator) else data
            )
            self._random_state = RandomState(self._examples.loader)
            with self._random_state.borrowed():
                self._examples.first(1)

    def score(self, infer: Any, step: int) -> Scores:
        """Score the data, with fixed random numbers that leave training's undisturbed."""
        with self._random_state.borrowed():
            return self._score(infer)

    def _score(self, predictor: Predictor) -> Scores:
        totals: list[float] = []  # of each step's label weights
        inputs, outputs, losses = defaultdict(list), defaultdict(list), []

        def steps() -> Iterator[Streams]:
            with _about_validation():
                batches = self._examples.batches(predictor.rows)
                for batch in (part for each in batches for part in in_steps(each, predictor.rows)):
                    totals.append(float(label_weights(self._model, batch).sum(dtype=np.float64)))
                    for name in batch if self._metric else ():
                        inputs[name].append(batch[name])
                    yield weighted(self._model, batch)

        for _, found in predictor.run(steps(), self._examples.count):
            losses.append(float(found["loss"].sum(dtype=np.float64)))
            for name in found.keys() - {"loss"}:
                outputs[name].append(found[name])
        loss = float(np.dot(losses, totals)) / sum(totals) if sum(totals) else math.nan
        if not self._metric:
            return Scores({"loss": loss})
        whole = ({k: np.concatenate(v) for k, v in parts.items()} for parts in (outputs, inputs))
        own = self._metric(*whole)
        figures = dict(own) if isinstance(own, Mapping) else {"metric": own}
        if not figures or "step" in figures or not all(map(is_number, figures.values())):
            raise UserError(f"metric must return a number, or a dict of them, not {own!r:.60}")
        return Scores({**figures, "loss": figures.get("loss", loss)})


@contextmanager
def _about_validation() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"validation: {error}") from None
