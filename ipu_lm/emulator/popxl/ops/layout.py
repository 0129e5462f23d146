"""Operations that move elements without changing them.

Those whose name ends in an underscore share their input's memory. Among them, PopXL
defines a gradient only for `concat_`.
"""

from __future__ import annotations

import builtins
import itertools
import math
from typing import Any, Iterable, Optional, Sequence, Union

import torch

from .. import dtypes
from .._engine.op import Compute, Gradient, Kernel, compute, view
from .._engine.values import carrier, from_host, undefined_array
from ..errors import refusal
from ..tensor import Tensor, TensorSpec, static_shape
from ._rules import PASS_THROUGH, axis_of, check_operands

Bounds = Union[int, Sequence[Optional[int]], None]


def _rearrange(
    kind: str, kernel: Kernel, inputs: Sequence[Tensor], shape: Sequence[int], *undo: Kernel
) -> Tensor:
    """Add a copy, or a view if `kind` ends in an underscore. `undo` maps gradients back."""
    spec = TensorSpec(tuple(shape), inputs[0].dtype)
    gradients = [Gradient(back, exact=True) for back in undo]
    if kind.endswith("_"):
        return view(kind, kernel, inputs, spec, gradients if kind == "concat_" else None)
    return compute(kind, kernel, inputs, spec, gradients, exact=True)


def init(
    shape: Iterable[int],
    dtype: dtypes.dtype,
    name: str | None = None,
    init_type: str = "zero",
    meta_shape: Iterable[int] | None = None,
) -> Tensor:
    """Make a writable tensor. With "undef" it starts as NaN, or as the largest integer."""
    if init_type not in ("zero", "undef"):
        raise refusal(f"init_type is 'zero' or 'undef', not {init_type!r}.", ValueError)
    sizes = static_shape(shape)

    def fill() -> torch.Tensor:
        if init_type == "zero":
            return torch.zeros((), dtype=carrier(dtype)).expand(sizes)
        return from_host(undefined_array((), dtype)).expand(sizes)

    spec = TensorSpec(sizes, dtype, tuple(meta_shape or ()))
    return compute("init", fill, [], spec, exact=True, name=name)


def identity(t: Tensor, output_name: str | None = None) -> Tensor:
    check_operands(t)
    return compute("identity", _same, [t], t.spec, [PASS_THROUGH], exact=True, name=output_name)


rename = identity


def _same(x: torch.Tensor) -> torch.Tensor:
    return x


def detach(t: Tensor) -> Tensor:
    check_operands(t)
    return compute("detach", _same, [t], t.spec, [None], exact=True)


def detach_(t: Tensor) -> Tensor:
    check_operands(t)
    return view("detach_", _same, [t], t.spec, [None])


def _reshape(kind: str, t: Tensor, shape: Sequence[int]) -> Tensor:
    check_operands(t)
    if not isinstance(shape, (tuple, list)):
        raise refusal(f"{kind} takes the shape as one tuple or list, not {shape!r}.", TypeError)
    if any(size == 0 or size < -1 for size in shape) or shape.count(-1) > 1:
        raise refusal(f"{kind} takes positive sizes and at most one -1, not {shape}.", ValueError)
    rest = t.nelms // abs(math.prod(shape))
    new = static_shape(rest if size == -1 else size for size in shape)
    if math.prod(new) != t.nelms:
        raise refusal(f"Cannot reshape {t} to {tuple(shape)}.")
    return _rearrange(kind, lambda x: x.reshape(new), [t], new, lambda grad: grad.reshape(t.shape))


def reshape(t: Tensor, shape: Sequence[int]) -> Tensor:
    return _reshape("reshape", t, shape)


def reshape_(t: Tensor, shape: Sequence[int]) -> Tensor:
    return _reshape("reshape_", t, shape)


def flatten(t: Tensor) -> Tensor:
    return reshape(t, (-1,))


def flatten_(t: Tensor) -> Tensor:
    return reshape_(t, (-1,))


def squeeze(t: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    check_operands(t)
    ones = [axis for axis, size in enumerate(t.shape) if size == 1]
    dropped = ones if axes is None else [axis + t.rank if axis < 0 else axis for axis in axes]
    if len(set(dropped) & set(ones)) != len(dropped):
        raise refusal(f"Cannot squeeze the axes {axes} of {t}.", ValueError)
    return reshape(t, [size for axis, size in enumerate(t.shape) if axis not in dropped])


def _transpose(kind: str, t: Tensor, permutation: Iterable[int] | None) -> Tensor:
    check_operands(t)
    order = list(range(t.rank))[::-1] if permutation is None else list(permutation)
    if sorted(order) != list(range(t.rank)):
        raise refusal(f"{order} is not an order of the axes of {t}, counted from 0.", ValueError)
    inverse = [order.index(axis) for axis in range(t.rank)]
    shape = [t.shape[axis] for axis in order]
    return _rearrange(kind, lambda x: x.permute(order), [t], shape, lambda g: g.permute(inverse))


def transpose(t: Tensor, permutation: Iterable[int] | None = None) -> Tensor:
    return _transpose("transpose", t, permutation)


def transpose_(t: Tensor, permutation: Iterable[int] | None = None) -> Tensor:
    return _transpose("transpose_", t, permutation)


def _take_ranges(kind: str, t: Tensor, ranges: Sequence[range]) -> Tensor:
    flipped = [axis for axis, taken in enumerate(ranges) if taken.step < 0]
    rising = [taken[::-1] if taken.step < 0 else taken for taken in ranges]
    key = tuple(builtins.slice(r[0], r[-1] + 1, r.step) if r else builtins.slice(0) for r in rising)

    def undo(grad: torch.Tensor) -> torch.Tensor:
        whole = grad.new_zeros(t.shape)
        whole[key] = grad.flip(flipped) if flipped else grad
        return whole

    def take(x: torch.Tensor) -> torch.Tensor:
        return x[key].flip(flipped) if flipped else x[key]

    return _rearrange(kind, take, [t], [len(taken) for taken in ranges], undo)


def _slice(kind: str, t: Tensor, *arguments: Bounds) -> Tensor:
    check_operands(t)
    if all(argument is None for argument in arguments[:3]):
        return t
    lists: list[Any] = [[given] if isinstance(given, int) else given for given in arguments]
    counts = {len(given) for given in lists if given is not None}
    if len(counts) > 1:
        raise refusal("start, stop, step and axis must have the same length.", ValueError)
    count = counts.pop()
    starts, stops, steps = (given or [None] * count for given in lists[:3])
    ranges = [range(size) for size in t.shape]
    for start, stop, step, axis in zip(starts, stops, steps, lists[3] or range(count)):
        if step not in (None, 1, -1):
            raise refusal(f"{kind} takes steps of 1 and -1 only: use ops.subsample.")
        ranges[axis_of(t, axis)] = ranges[axis_of(t, axis)][start:stop:step]
    return _take_ranges(kind, t, ranges)


def slice(
    t: Tensor, start: Bounds = None, stop: Bounds = None, step: Bounds = None, axis: Bounds = None
) -> Tensor:
    return _slice("slice", t, start, stop, step, axis)


def slice_(
    t: Tensor, start: Bounds = None, stop: Bounds = None, step: Bounds = None, axis: Bounds = None
) -> Tensor:
    return _slice("slice_", t, start, stop, step, axis)


def subsample(t: Tensor, strides: int | Sequence[int]) -> Tensor:
    check_operands(t)
    steps = [strides] if isinstance(strides, int) else strides
    if len(steps) > t.rank or any(step < 1 for step in steps):
        raise refusal(f"Cannot subsample {t} with the strides {strides}.", ValueError)
    pairs = itertools.zip_longest(t.shape, steps, fillvalue=1)
    return _take_ranges("subsample", t, [range(0, size, step) for size, step in pairs])


def split(t: Tensor, splits: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """An integer counts the pieces, where torch's gives their size."""
    check_operands(t)
    dim = axis_of(t, axis)
    length = t.shape[dim]
    sizes = [length // splits] * splits if isinstance(splits, int) else list(static_shape(splits))
    if sum(sizes) != length:
        raise refusal(f"Cannot split axis {axis} of {t} into {splits}.", ValueError)
    op = Compute("split", [t])
    op.kernel, op.exact = lambda x: x.split(sizes, dim), True
    op.gradients = [Gradient(lambda *grads: torch.cat(grads, dim), exact=True)]
    op.graded_outputs = len(sizes)
    shapes = [(*t.shape[:dim], size, *t.shape[dim + 1 :]) for size in sizes]
    return [op.add_output(TensorSpec(shape, t.dtype)) for shape in shapes]


def _concat(kind: str, ts: Sequence[Tensor], axis: int) -> Tensor:
    check_operands(*ts)
    if len({t.dtype for t in ts}) != 1:
        raise refusal(f"{kind} needs tensors of one dtype, not {ts}.", TypeError)
    dim = axis_of(ts[0], axis)
    if len({(t.rank, t.shape[:dim], t.shape[dim + 1 :]) for t in ts}) > 1:
        raise refusal(f"Cannot join {ts} along axis {axis}.")

    def piece(start: int, size: int) -> Kernel:
        return lambda grad: grad.narrow(dim, start, size)

    sizes = [t.shape[dim] for t in ts]
    undo = map(piece, itertools.accumulate([0, *sizes]), sizes)
    shape = (*ts[0].shape[:dim], sum(sizes), *ts[0].shape[dim + 1 :])
    return _rearrange(kind, lambda *xs: torch.cat(xs, dim), ts, shape, *undo)


def concat(ts: Iterable[Tensor], axis: int = 0) -> Tensor:
    return _concat("concat", list(ts), axis)


def concat_(ts: Iterable[Tensor], axis: int = 0) -> Tensor:
    return _concat("concat_", list(ts), axis)
