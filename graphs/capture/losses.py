"""Takes a recorded mean loss apart, so that it stays the mean of a step however that is split."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, Sequence

import numpy as np
import torch
from torch import Tensor

from graphs.capture.recording import CaptureError, Node

# The functions that take `reduction`, and give one value for each element of their target.
LOSS_FUNCTIONS = (
    "cross_entropy",
    "nll_loss",
    "mse_loss",
    "l1_loss",
    "smooth_l1_loss",
    "huber_loss",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
)
_UNCHANGED = ("_to_copy", "clone", "alias", "reshape", "squeeze", "unsqueeze")


@dataclass(frozen=True)
class Labels:
    """What a mean divides by: the sum of `weights`, or the number of `classes` not ignored.

    With neither, it is the number of values. The tensors are Nodes until they are replayed.
    """

    size: int  # of the values
    weights: Any = None
    classes: Any = None
    ignore_index: int = -100
    class_weights: Any = None

    def per_row(self, rows: int) -> Tensor | int:
        weights = self.weights
        if self.classes is not None:
            weights = (self.classes != self.ignore_index).float()
            if self.class_weights is not None:
                weights = weights * self.class_weights[self.classes.clamp(min=0)]
        return self.size // rows if weights is None else weights.float().reshape(rows, -1).sum(1)


@dataclass(frozen=True)
class Mean:
    """One term of a loss: `factor` times the mean of `values` over its labels."""

    factor: float
    values: Any
    labels: Labels


def split_means(loss: Node, rows: int, factor: float = 1.0) -> list[Mean]:
    """Write a scalar as a sum of means. Their values may be new nodes."""
    args: tuple[Any, ...] = (*loss.args, None, None)
    name, first, second = loss.name, args[0], args[1]
    number = _number(second)
    if name in _UNCHANGED:
        return split_means(first, rows, factor)
    if name == "neg":
        return split_means(first, rows, -factor)
    if name in ("add", "sub"):
        sign = loss.kwargs.get("alpha", 1) * (1 if name == "add" else -1)
        terms = [
            (term, scale) for term, scale in ((first, 1), (second, sign)) if _number(term) != 0
        ]
        if all(_number(term) is None for term, _ in terms):
            return [m for term, scale in terms for m in split_means(term, rows, factor * scale)]
    if name == "mul" and _number(first) is not None:
        first, number = second, _number(first)
    if name in ("mul", "div") and number and first.name != "sum":
        return split_means(first, rows, factor * number if name == "mul" else factor / number)
    if (mean := _mean(loss, factor)) and mean.labels.size % rows == 0:
        return [mean]
    raise CaptureError(
        loss.place,
        f"the loss comes from `{name}`, and not from means over rows or labels, so it cannot be "
        "split into micro-batches; give `loss` a function that returns one value for each row",
    )


def _mean(loss: Node, factor: float) -> Mean | None:
    if loss.name == "mean":
        return Mean(factor, loss.args[0], Labels(math.prod(loss.args[0].shape)))
    if loss.name == "div" and all(getattr(part, "name", "") == "sum" for part in loss.args):
        values, weights = (part.args[0] for part in loss.args)
        if not weights.depends & {"parameter", "random"}:
            return Mean(factor, values, Labels(math.prod(values.shape), weights))
    if loss.name not in LOSS_FUNCTIONS or loss.kwargs.get("reduction") != "mean":
        return None
    scores, target = loss.args
    shape, labels = target.shape, Labels(math.prod(target.shape))
    if "ignore_index" in loss.kwargs and target.dtype.is_floating_point:  # probabilities
        shape = (scores.shape[0], *scores.shape[2:])
        labels = Labels(math.prod(shape))
    elif "ignore_index" in loss.kwargs and not target.depends & {"parameter", "random"}:
        ignored, class_weights = loss.kwargs["ignore_index"], loss.kwargs.get("weight")
        labels = Labels(labels.size, None, target, ignored, class_weights)
    if scores.dtype != torch.float32:
        scores = scores.like("call", torch.ops.aten._to_copy.default, scores)
        scores.kwargs["dtype"] = scores.dtype = torch.float32
    kwargs = {**loss.kwargs, "reduction": "none"}
    values = dataclasses.replace(
        loss, args=(scores, target), kwargs=kwargs, shape=shape, dtype=torch.float32
    )
    return Mean(factor, values, labels)


def _number(value: Any) -> float | None:
    if isinstance(value, Node):
        return float(value.value) if value.kind == "constant" and value.shape == () else None
    return value


def row_losses(means: Sequence[Mean], rows: int) -> Tensor:
    """Each row's own mean of each term, as `[rows]` or `[rows, terms]`."""
    losses = []
    for mean in means:
        count = mean.labels.per_row(rows)
        if isinstance(count, Tensor):
            count = torch.where(count > 0, count, torch.ones_like(count))
        total = mean.values.float().reshape(rows, -1).sum(1)
        losses.append(total / count * (mean.factor * len(means)))
    return losses[0] if len(losses) == 1 else torch.stack(losses, 1)


def row_weights(counts: np.ndarray) -> np.ndarray:
    """The weights that make the mean of `row_losses` the step's loss, from each term's counts."""
    totals = counts.sum(0, dtype=np.float64)
    weights = (counts * (totals.mean() / np.where(totals > 0, totals, 1))).astype(np.float32)
    return weights[:, 0] if weights.shape[1] == 1 else weights
