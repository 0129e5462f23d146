"""Comparisons, boolean operations and selection."""

from __future__ import annotations

import torch

from .. import dtypes
from .._engine.op import Gradient, Kernel, compute
from ..tensor import Tensor
from ._rules import broadcast, check_floats, check_operands, check_same_dtype
from .arithmetic import cast


def _as_bool(t: Tensor) -> Tensor:
    check_operands(t)
    return t if t.dtype is dtypes.bool else cast(t, dtypes.bool)


def _predicate(kind: str, kernel: Kernel, *tensors: Tensor) -> Tensor:
    check_same_dtype(kind, *tensors)
    return compute(kind, kernel, tensors, broadcast(kind, tensors, dtypes.bool))


def equal(lhs: Tensor, rhs: Tensor) -> Tensor:
    return _predicate("equal", torch.eq, lhs, rhs)


def greater(input: Tensor, other: Tensor) -> Tensor:
    return _predicate("greater", torch.gt, input, other)


def logical_and(lhs: Tensor, rhs: Tensor) -> Tensor:
    return _predicate("logical_and", torch.logical_and, _as_bool(lhs), _as_bool(rhs))


def logical_or(lhs: Tensor, rhs: Tensor) -> Tensor:
    return _predicate("logical_or", torch.logical_or, _as_bool(lhs), _as_bool(rhs))


def logical_not(t: Tensor) -> Tensor:
    return _predicate("logical_not", torch.logical_not, _as_bool(t))


def isnan(t: Tensor) -> Tensor:
    check_floats("isnan", t)
    return _predicate("isnan", torch.isnan, t)


def isinf(t: Tensor) -> Tensor:
    check_floats("isinf", t)
    return _predicate("isinf", torch.isinf, t)


def isfinite(t: Tensor) -> Tensor:
    check_floats("isfinite", t)
    return _predicate("isfinite", torch.isfinite, t)


def where(condition: Tensor, lhs: Tensor, rhs: Tensor) -> Tensor:
    """The gradients multiply by the mask, so an infinite one becomes NaN where it is masked."""
    check_same_dtype("where", lhs, rhs)
    mask = _as_bool(condition)
    inputs = [mask, lhs, rhs]
    gradients = [
        None,
        Gradient(lambda grad, chosen: grad * chosen, (mask,), exact=True),
        Gradient(lambda grad, chosen: grad * ~chosen, (mask,), exact=True),
    ]
    spec = broadcast("where", inputs, lhs.dtype)
    shape = spec.shape

    def choose(chosen: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        if chosen.numel() == 1:
            return (a if chosen else b).expand(shape)
        return torch.where(chosen, a, b)

    return compute("where", choose, inputs, spec, gradients, exact=True)
