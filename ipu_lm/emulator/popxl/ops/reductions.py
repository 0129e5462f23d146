"""Operations that combine the elements along axes."""

from __future__ import annotations

import math
from typing import Iterable, Union

import torch

from .. import dtypes
from .._engine.op import Compute, Gradient, Kernel, compute
from ..errors import refusal
from ..tensor import Tensor, TensorSpec
from ._rules import OUTPUT, axis_of, check_floats, check_operands

Axes = Union[int, Iterable[int], None]


def _reduce(
    kind: str,
    t: Tensor,
    axis: Axes,
    keepdims: bool,
    combine: Kernel,
    slope: Kernel | None = None,
    saved: tuple[Tensor | int, ...] = (),
) -> Tensor:
    """Add a reduction.

    `combine` reduces the last axis. `slope` gives the derivative by each element, from the
    `saved` tensors laid out the same way; without it, the derivative is one.
    """
    check_operands(t)
    listed = range(t.rank) if axis is None else [axis] if isinstance(axis, int) else axis
    dims = sorted({axis_of(t, each) for each in listed})
    kept = [dim for dim in range(t.rank) if dim not in dims]
    order = kept + dims
    outer = [t.shape[dim] for dim in kept]
    with_ones = [1 if dim in dims else size for dim, size in enumerate(t.shape)]
    shape = tuple(with_ones if keepdims else outer)

    def rows(x: torch.Tensor) -> torch.Tensor:
        return (x.permute(order) if x.shape == t.shape else x).reshape(*outer, -1)

    def gradient(grad: torch.Tensor, *values: torch.Tensor) -> torch.Tensor:
        if slope is None:
            return grad.reshape(with_ones).expand(t.shape)
        flat = (rows(grad) * slope(*map(rows, values))).expand(*outer, t.nelms // math.prod(outer))
        permuted = flat.reshape([t.shape[dim] for dim in order])
        return permuted.permute([order.index(dim) for dim in range(t.rank)])

    spec = TensorSpec(shape, t.dtype)
    gradients = [Gradient(gradient, saved, exact=slope is None)]
    return compute(kind, lambda x: combine(rows(x)).reshape(shape), [t], spec, gradients)


def sum(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    check_operands(t)
    if t.dtype is dtypes.bool:
        raise refusal(f"sum needs numbers, not {t}: cast it.")
    return _reduce("sum", t, axis, keepdims, lambda x: x.sum(-1))


def mean(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The sum has the operand's type, so in float16 it can overflow before it is divided."""

    def average(x: torch.Tensor) -> torch.Tensor:
        return x.sum(-1).to(t.dtype.as_torch()).to(x.dtype) / x.shape[-1]

    check_floats("mean", t)
    result = _reduce("mean", t, axis, keepdims, average, lambda: share)
    share = result.nelms / t.nelms
    return result


def max(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Tied elements each get the whole gradient, where torch shares it out."""
    return _reduce("max", t, axis, keepdims, lambda x: x.amax(-1), torch.eq, (t, OUTPUT))


def min(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return _reduce("min", t, axis, keepdims, lambda x: x.amin(-1), torch.eq, (t, OUTPUT))


def prod(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    def product_of_others(x: torch.Tensor) -> torch.Tensor:
        def product_before(y: torch.Tensor) -> torch.Tensor:
            return torch.cat([torch.ones_like(y[..., :1]), y[..., :-1]], -1).cumprod(-1)

        return product_before(x) * product_before(x.flip(-1)).flip(-1)

    return _reduce("prod", t, axis, keepdims, lambda x: x.prod(-1), product_of_others, (t,))


def sumsquare(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return _reduce("sumsquare", t, axis, keepdims, lambda x: (x * x).sum(-1), lambda x: 2 * x, (t,))


def l1(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return _reduce("l1", t, axis, keepdims, lambda x: x.abs().sum(-1), torch.sign, (t,))


def l2(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    check_floats("l2", t)
    return _reduce("l2", t, axis, keepdims, lambda x: x.norm(dim=-1), torch.div, (t, OUTPUT))


def logsum(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    check_floats("logsum", t)
    return _reduce(
        "logsum", t, axis, keepdims, lambda x: x.sum(-1).log(), lambda y: (-y).exp(), (OUTPUT,)
    )


def logsumexp(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    def slope(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return (x - y).exp()

    check_floats("logsumexp", t)
    return _reduce("logsumexp", t, axis, keepdims, lambda x: x.logsumexp(-1), slope, (t, OUTPUT))


def lamb_square(t: Tensor) -> Tensor:
    """The sum of squares, always as float32."""
    check_floats("lamb_square", t)
    return compute("lamb_square", lambda x: (x * x).sum(), [t], TensorSpec((), dtypes.float32))


def cumsum(t: Tensor, dim: int = 0) -> Tensor:
    """A product with a triangular matrix: only of floats, and NaN before an infinite element."""
    check_floats("cumsum", t)
    axis = axis_of(t, dim)
    upper = torch.ones(t.shape[axis], t.shape[axis]).triu()

    def times(matrix: torch.Tensor) -> Kernel:
        return lambda x: (x.movedim(axis, -1) @ matrix).movedim(-1, axis)

    return compute("cumsum", times(upper), [t], t.spec, [Gradient(times(upper.T))])


def _position(kind: str, find: Kernel, t: Tensor, dim: int, keepdim: bool) -> Tensor:
    check_operands(t)
    axis = axis_of(t, dim)
    spec = TensorSpec((*t.shape[:axis], *[1] * keepdim, *t.shape[axis + 1 :]), dtypes.int32)
    return compute(kind, lambda x: find(x, axis, keepdim), [t], spec, [None], exact=True)


def argmax(t: Tensor, dim: int = 0, keepdim: bool = False) -> Tensor:
    return _position("argmax", torch.argmax, t, dim, keepdim)


def argmin(t: Tensor, dim: int = 0, keepdim: bool = False) -> Tensor:
    return _position("argmin", torch.argmin, t, dim, keepdim)


def topk(
    t: Tensor,
    k: int,
    axis: int,
    largest: bool,
    sorted: bool,
    available_memory_proportion: float | None = None,
) -> tuple[Tensor, Tensor]:
    check_operands(t)
    dim = axis_of(t, axis)
    if k > t.shape[dim]:
        raise refusal(f"Axis {axis} of {t} has fewer than {k} elements.")
    op = Compute("topk", [t])
    op.kernel, op.exact = lambda x: x.topk(k, dim, largest, sorted), True
    op.tuning = available_memory_proportion
    op.gradients = [Gradient(lambda g, at: g.new_zeros(t.shape).scatter_(dim, at, g), (1,))]
    shape = (*t.shape[:dim], k, *t.shape[dim + 1 :])
    return op.add_output(TensorSpec(shape, t.dtype)), op.add_output(TensorSpec(shape, dtypes.int32))
