"""Operations that address elements by indices known only at run time."""

from __future__ import annotations

from typing import Any, Iterable, Sequence

import torch

from .. import dtypes
from .._engine.op import Gradient, Kernel, compute, update
from .._engine.values import Fault
from ..errors import refusal
from ..tensor import Constant, Tensor, TensorSpec, constant
from . import layout
from ._rules import axis_of, check_indices, check_operands, check_same_dtype
from .logic import where


def checked(indices: torch.Tensor, size: int) -> torch.Tensor:
    outside = (indices < 0) | (indices >= size)
    if outside.any():
        raise Fault(f"The index {int(indices[outside][0])} is outside 0 to {size - 1}.")
    return indices


def gather(
    t: Tensor,
    indices: Tensor,
    axis: int = 0,
    available_memory_proportion: float | None = None,
    zero_OOR: bool = False,
) -> Tensor:
    """Like `numpy.take`, except that negative indices are out of range."""
    check_operands(t)
    check_indices("gather", indices)
    dim = axis_of(t, axis)
    before, size, after = t.shape[:dim], t.shape[dim], t.shape[dim + 1 :]
    shape = (*before, *indices.shape, *after)

    def rows(index: torch.Tensor) -> torch.Tensor:
        flat = index.reshape(-1)
        # With zero_OOR, stray indices go to one extra row of zeros.
        return flat.where((flat >= 0) & (flat < size), size) if zero_OOR else checked(flat, size)

    def take(table: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
        if zero_OOR:
            table = torch.cat([table, table.new_zeros(*before, 1, *after)], dim)
        return table.index_select(dim, rows(index)).view(shape)

    def sum_repeats(grad: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
        """One sum for each row that was taken, then zeros. Only these need rounding."""
        _, slots = rows(index).unique(return_inverse=True)
        flat = grad.reshape(*before, -1, *after)
        return flat.new_zeros(flat.shape).index_add_(dim, slots, flat).view(shape)

    def spread(sums: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
        taken = rows(index).unique()
        table = sums.new_zeros(*before, size + zero_OOR, *after)
        table.index_copy_(dim, taken, sums.view(*before, -1, *after).narrow(dim, 0, len(taken)))
        return table.narrow(dim, 0, size)

    return compute(
        "gather",
        take,
        [t, indices],
        TensorSpec(shape, t.dtype),
        [Gradient(spread, (indices,), exact=True, prepare=sum_repeats), None],
        exact=True,
        tuning=available_memory_proportion,
    )


tied_gather = gather  # The two differ in tile layout only.


def scatter(
    t: Tensor,
    indices: Tensor,
    values: Tensor,
    axis: int = 0,
    available_memory_proportion: float | None = None,
) -> Tensor:
    check_same_dtype("scatter", t, values)
    check_indices("scatter", indices)
    dim = axis_of(t, axis)
    if indices.shape != values.shape or indices.rank != t.rank:
        raise refusal(f"Cannot scatter {values} into {t} at {indices}.")
    gradients = [
        Gradient(lambda grad, index: grad.scatter(dim, index, 0), (indices,)),
        None,
        Gradient(lambda grad, index: grad.gather(dim, index), (indices,)),
    ]
    return compute(
        "scatter",
        lambda x, index, source: x.scatter(dim, checked(index, x.shape[dim]), source),
        [t, indices, values],
        t.spec,
        gradients,
        exact=True,
        tuning=available_memory_proportion,
    )


def onehot(t: Tensor, num_classes: Tensor, values: Tensor, axis: int) -> Tensor:
    """`values` holds the off value, then the on value."""
    check_indices("onehot", t)
    check_operands(num_classes, values)
    if not isinstance(num_classes, Constant) or num_classes.nelms != 1 or values.shape != (2,):
        raise refusal("onehot needs a constant number of classes, and two values.")
    if not -1 <= axis <= t.rank:
        raise refusal(f"onehot cannot put the classes on axis {axis} of {t}.")
    classes, dim = int(num_classes._data.item()), axis % (t.rank + 1)

    def is_on(index: torch.Tensor) -> torch.Tensor:
        return (checked(index, classes)[..., None] == torch.arange(classes)).movedim(-1, dim)

    def gradient(grad: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
        return torch.stack([grad[~is_on(index)].sum(), grad[is_on(index)].sum()])

    return compute(
        "onehot",
        lambda index, pair: torch.where(is_on(index), pair[1], pair[0]),
        [t, values],
        TensorSpec((*t.shape[:dim], classes, *t.shape[dim:]), values.dtype),
        [None, Gradient(gradient, (t,))],
        exact=True,
    )


def _window(
    t: Tensor, index: Tensor, axes: Sequence[int], sizes: Sequence[int]
) -> tuple[Kernel, tuple[int, ...]]:
    """Return a function that views the window of a value at an index, and the window's shape."""
    check_operands(t)
    check_indices("A dynamic slice", index)
    if not index.nelms == len(axes) == len(sizes):
        raise refusal(f"{index}, the axes {axes} and the sizes {sizes} must be equally long.")
    lengths = {axis_of(t, axis): size for axis, size in zip(axes, sizes)}

    def window(x: torch.Tensor, starts: torch.Tensor) -> torch.Tensor:
        for (dim, length), start in zip(lengths.items(), starts.reshape(-1)):
            x = x.narrow(dim, int(checked(start, x.shape[dim] - length + 1)), length)
        return x

    return window, tuple(lengths.get(dim, size) for dim, size in enumerate(t.shape))


def _overwriter(window: Kernel) -> Kernel:
    def overwrite(x: torch.Tensor, starts: torch.Tensor, patch: torch.Tensor) -> torch.Tensor:
        result = x.clone(memory_format=torch.contiguous_format)
        target = window(result, starts)
        target.copy_(patch.reshape(target.shape))
        return result

    return overwrite


def dynamic_slice(
    t: Tensor, index: Tensor, axes: Sequence[int], sizes: Sequence[int], no_overlap: bool
) -> Tensor:
    window, shape = _window(t, index, axes, sizes)
    overwrite = _overwriter(window)
    gradient = Gradient(lambda grad, at: overwrite(grad.new_zeros(t.shape), at, grad), (index,))
    spec = TensorSpec(shape, t.dtype)
    return compute(
        "dynamic_slice", window, [t, index], spec, [gradient, None], exact=True, tuning=no_overlap
    )


def _patch_window(
    t: Tensor, index: Tensor, patch: Tensor, axes: Sequence[int], sizes: Sequence[int]
) -> Kernel:
    check_same_dtype("dynamic_update", t, patch)
    window, shape = _window(t, index, axes, sizes)
    if [size for size in patch.shape if size != 1] != [size for size in shape if size != 1]:
        raise refusal(f"{patch} does not fill a window of {shape}.")
    return window


def dynamic_update(
    t: Tensor,
    index: Tensor,
    t_update: Tensor,
    axes: Sequence[int],
    sizes: Sequence[int],
    no_overlap: bool,
) -> Tensor:
    window = _patch_window(t, index, t_update, axes, sizes)
    overwrite = _overwriter(window)
    gradients = [
        Gradient(lambda grad, at: overwrite(grad, at, grad.new_zeros(t_update.shape)), (index,)),
        None,
        Gradient(lambda grad, at: window(grad, at).reshape(t_update.shape), (index,)),
    ]
    inputs = [t, index, t_update]
    return compute(
        "dynamic_update", overwrite, inputs, t.spec, gradients, exact=True, tuning=no_overlap
    )


def dynamic_update_(
    t: Tensor,
    index: Tensor,
    t_update: Tensor,
    axes: Sequence[int],
    sizes: Sequence[int],
    no_overlap: bool,
) -> Tensor:
    window = _patch_window(t, index, t_update, axes, sizes)
    return update("dynamic_update_", _overwriter(window), [t, index, t_update])


def subscript(t: Tensor, key: Any) -> Tensor:
    """Implement `t[key]`. A boolean key zeroes elements, where NumPy's selects them."""
    parts = key if isinstance(key, tuple) else (key,)
    if not isinstance(key, bool) and all(isinstance(part, (int, slice)) for part in parts):
        return _basic_subscript(t, parts)
    if isinstance(key, Iterable) and not isinstance(key, str):
        if any(part is None or part is Ellipsis or isinstance(part, slice) for part in parts):
            raise refusal("An index cannot hold None or ..., or mix arrays and slices.", TypeError)
        key = constant(key)
    if isinstance(key, Tensor) and key.dtype.is_int:
        return gather(t, key)
    if isinstance(key, Tensor) and key.dtype is dtypes.bool:
        return where(key, t, constant(0, t.dtype))
    raise refusal(f"Index with integers, slices or tensors of integers, not {key!r}.", TypeError)


def _basic_subscript(t: Tensor, parts: Sequence[int | slice]) -> Tensor:
    # As in the SDK, -1 becomes the empty slice -1:0, which then cannot be squeezed.
    spans = [slice(part, part + 1) if isinstance(part, int) else part for part in parts]
    steps = [1 if span.step is None else span.step for span in spans]
    directions = [max(-1, min(1, step)) for step in steps]
    result = layout.slice(t, [s.start for s in spans], [s.stop for s in spans], directions)
    if any(abs(step) != 1 for step in steps):
        result = layout.subsample(result, [abs(step) for step in steps])
    dropped = [axis for axis, part in enumerate(parts) if isinstance(part, int)]
    return layout.squeeze(result, dropped) if dropped else result
