"""`a * X + b * Y` as one operation, which has no gradient."""

from __future__ import annotations

import torch

from .._engine.op import Kernel, compute, update
from ..errors import refusal
from ..tensor import Tensor
from ._rules import Factor, check_summands, with_factors


def weighted_sum(x: torch.Tensor, y: torch.Tensor, a: float, b: float) -> torch.Tensor:
    return x.add(y, alpha=b) if a == 1 else (x * a).add_(y, alpha=b)


def _prepare(X: Tensor, Y: Tensor, a: Factor, b: Factor) -> tuple[Kernel, list[Tensor]]:
    check_summands("scaled_add", X, Y)
    if isinstance(a, Tensor) != isinstance(b, Tensor) and (isinstance(a, Tensor) or a != 1):
        raise refusal("scaled_add takes two numbers, two tensors, or a tensor b alone.")
    return with_factors("scaled_add", weighted_sum, [X, Y], [a, b])


def scaled_add(X: Tensor, Y: Tensor, a: Factor = 1.0, b: Factor = 1.0) -> Tensor:
    return compute("scaled_add", *_prepare(X, Y, a, b), X.spec)


def scaled_add_(X: Tensor, Y: Tensor, a: Factor = 1.0, b: Factor = 1.0) -> Tensor:
    return update("scaled_add_", *_prepare(X, Y, a, b))
