"""Decompositions of indexing, padding, pooling, resizing and transposed convolution."""

from __future__ import annotations

import itertools
import math
from typing import Any, Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ipu_lm.backends.decompositions.table import DECOMPOSITIONS, Unsupported, decomposes

aten = torch.ops.aten

# Indexing. An IPU looks up whole rows quickly, and single elements slowly.


def _along(axis: int, rank: int, size: int) -> Tensor:
    """0, 1, 2 and so on along one axis."""
    return torch.arange(size).reshape(-1, *[1] * (rank - axis % rank - 1))


@decomposes("split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes")
def _split(input: Tensor, sizes: Any, dim: int = 0) -> list[Tensor]:
    """Split by slicing, so that a piece which nothing uses costs nothing."""
    places = torch.arange(input.shape[dim]).split(sizes)
    ends = list(itertools.accumulate(map(len, places)))
    return [input.narrow(dim, start, end - start) for start, end in zip([0, *ends], ends)]


@decomposes("unbind")
def _unbind(input: Tensor, dim: int = 0) -> list[Tensor]:
    return [input.select(dim, index) for index in range(input.shape[dim])]


@decomposes("one_hot")
def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    if num_classes < 0:
        raise Unsupported("without num_classes")
    return (tensor[..., None] == torch.arange(num_classes)).long()


@decomposes("repeat")
def _repeat(input: Tensor, repeats: Sequence[int]) -> Tensor:
    input = input.reshape(*[1] * (len(repeats) - input.dim()), *input.shape)
    for axis, count in enumerate(repeats):
        if count != 1 and input.shape[axis] != 1:
            input = torch.cat([input] * count, axis)
    return input.expand([n if size == 1 else size for size, n in zip(input.shape, repeats)])


@decomposes("roll")
def _roll(input: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    if not dims:
        return _roll(input.flatten(), shifts, [0]).reshape(input.shape)
    for shift, axis in zip(shifts, dims):
        moved = shift % input.shape[axis]
        input = torch.cat(input.split([input.shape[axis] - moved, moved], axis)[::-1], axis)
    return input


@decomposes("slice_scatter")
def _slice_scatter(
    input: Tensor, source: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Tensor:
    size = input.shape[dim]
    start, end, _ = slice(start, end).indices(size)
    if step != 1:
        return _index_copy(input, dim, torch.arange(start, end, step), source)
    end = max(start, end)
    return torch.cat([input.narrow(dim, 0, start), source, input.narrow(dim, end, size - end)], dim)


@decomposes("select_scatter")
def _select_scatter(input: Tensor, source: Tensor, dim: int, index: int) -> Tensor:
    index %= input.shape[dim]
    return _slice_scatter(input, source.unsqueeze(dim), dim, index, index + 1)


def _indexed_rows(input: Tensor, indices: Sequence[Any]) -> tuple[list[int], Tensor, int]:
    """Read an advanced index.

    Returns the axes that it indexes, the rows that it picks once those are merged into one, and
    where the rows' shape stands among the other axes of the result.
    """
    by_axis: list[Any] = []
    for index in indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        by_axis += index.nonzero().unbind(1) if is_mask else [index]
    axes = [axis for axis, index in enumerate(by_axis) if index is not None]
    rows = None
    for axis in axes:
        index, size = by_axis[axis], input.shape[axis]
        index = torch.where(index < 0, index + size, index)
        rows = index if rows is None else rows * size + index
    assert rows is not None
    return axes, rows, axes[0] if axes[-1] - axes[0] < len(axes) else 0


@decomposes("index", "_unsafe_index")
def _index(input: Tensor, indices: Sequence[Any]) -> Tensor:
    axes, rows, place = _indexed_rows(input, indices)
    last = place + len(axes) - 1
    merged = input.movedim(axes, list(range(place, last + 1))).flatten(place, last)
    taken = merged.index_select(place, rows.flatten())
    return taken.reshape((*merged.shape[:place], *rows.shape, *merged.shape[place + 1 :]))


@decomposes("index_put", "_index_put_impl")
def _index_put(
    input: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool = False, *_: Any
) -> Tensor:
    mask = indices[-1]
    if mask.dtype == torch.bool and all(index is None for index in indices[:-1]):
        later = input.dim() - mask.dim() - (len(indices) - 1)
        if math.prod(values.shape[: max(0, values.dim() - later)]) == 1:
            values = values.reshape(values.shape[max(0, values.dim() - later) :])
            mask = mask.reshape(*mask.shape, *[1] * later)
            return torch.where(mask, input + values if accumulate else values, input)
    axes, rows, place = _indexed_rows(input, indices)
    together = list(range(place, place + len(axes)))
    moved = input.movedim(axes, together)
    merged = moved.flatten(place, together[-1])
    before, after = merged.shape[:place], merged.shape[place + 1 :]
    values = values.expand((*before, *rows.shape, *after)).reshape(*before, rows.numel(), *after)
    written = (_index_add if accumulate else _index_copy)(merged, place, rows.flatten(), values)
    return written.reshape(moved.shape).movedim(together, axes)


@decomposes("index_copy")
def _index_copy(input: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """Copy by index. Each place takes the last source that names it, or else keeps its own."""
    size = input.shape[dim]
    places, sources = torch.arange(size)[:, None], torch.arange(index.numel())
    chosen = torch.where(places == index, size + sources, places).amax(1)
    return torch.cat([input, source], dim).index_select(dim, chosen)


@decomposes("index_add")
def _index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float = 1) -> Tensor:
    hits = (index.reshape(-1, 1) == torch.arange(input.shape[dim])).float()
    added = (source.movedim(dim, -1).float() @ hits).movedim(-1, dim)
    return torch.add(input, added.to(input.dtype), alpha=alpha)


def _hits(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """Whether each of a scatter's indices, along `dim`, names each place, along `dim + 1`."""
    if index.movedim(dim, 0).shape[1:] != input.movedim(dim, 0).shape[1:]:
        raise Unsupported("with an index that covers only part of the other axes")
    return index.unsqueeze(dim + 1) == _along(dim, input.dim(), input.shape[dim])


@decomposes("scatter")
def _scatter(input: Tensor, dim: int, index: Tensor, source: Any) -> Tensor:
    dim %= input.dim()
    hits = _hits(input, dim, index)
    if not isinstance(source, Tensor):
        return input.masked_fill(hits.any(dim), source)
    last = torch.where(hits, _along(dim, hits.dim(), index.shape[dim]), 0).amax(dim)
    return torch.where(hits.any(dim), source.gather(dim, last), input)


@decomposes("scatter_add")
def _scatter_add(input: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    dim %= input.dim()
    used = source[tuple(slice(size) for size in index.shape)].unsqueeze(dim + 1)
    return input + torch.where(_hits(input, dim, index), used, 0).sum(dim)


# Padding, pooling and resizing


@decomposes("constant_pad_nd")
def _pad(input: Tensor, pad: Sequence[int], value: float = 0) -> Tensor:
    for axis, before, after in zip(reversed(range(input.dim())), pad[::2], pad[1::2]):
        start = max(0, -before)
        pieces = [input.narrow(axis, start, input.shape[axis] - start + min(0, after))]
        for place, size in (0, before), (2, after):
            if size > 0:
                shape = (*input.shape[:axis], size, *input.shape[axis + 1 :])
                pieces.insert(place, input.new_full(shape, value))
        input = torch.cat(pieces, axis)
    return input


def _pad_with_own(mode: str) -> Callable[..., Tensor]:
    def pad(input: Tensor, padding: Sequence[int]) -> Tensor:
        for axis, *ends in zip(reversed(range(input.dim())), padding[::2], padding[1::2]):
            places = torch.arange(input.shape[axis], dtype=torch.float32)[None]
            input = input.index_select(axis, functional.pad(places, ends, mode)[0].long())
        return input

    return pad


def _resized(operation: Any, axes: int) -> Callable[..., Tensor]:
    """An operation that takes weighted means along each of the last axes in turn, as products."""

    def resize(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        field = input.shape[-axes:]
        for axis in range(-axes, 0):
            size = field[axis]
            impulses = _along(0, axes + 1, size) == _along(axis, axes, size)
            responses = operation(impulses.float().expand(1, size, *field), *args, **kwargs)
            matrix = responses[0].movedim(axis, 1).reshape(size, responses.shape[axis], -1)[..., 0]
            input = (input.movedim(axis, -1) @ matrix.to(input.dtype)).movedim(-1, axis)
        return input

    return resize


for _axes in 1, 2, 3:
    DECOMPOSITIONS[f"reflection_pad{_axes}d"] = _pad_with_own("reflect")
    DECOMPOSITIONS[f"replication_pad{_axes}d"] = _pad_with_own("replicate")
for _name in (
    *("_adaptive_avg_pool2d", "_adaptive_avg_pool3d", "upsample_nearest1d", "upsample_nearest2d"),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_bicubic2d"),
):
    DECOMPOSITIONS[_name] = _resized(getattr(aten, _name), int(_name[-2]))


@decomposes("unfold")
def _windows(input: Tensor, axis: int, size: int, step: int, dilation: int = 1) -> Tensor:
    axis %= input.dim()
    starts = torch.arange(0, input.shape[axis] - dilation * (size - 1), step)
    places = starts[:, None] + dilation * torch.arange(size)
    taken = input.index_select(axis, places.flatten())
    return taken.unflatten(axis, places.shape).movedim(axis + 1, -1)


def _patches(input: Tensor, kernel: Any, stride: Any, dilation: Any) -> Tensor:
    """Cut the last two axes into patches, as `[..., rows, columns, kernel's elements]`."""
    for axis, *window in zip((input.dim() - 2, input.dim() - 1), kernel, stride, dilation):
        input = _windows(input, axis, *window)
    return input.flatten(-2)


@decomposes("im2col")
def _im2col(input: Tensor, kernel: Any, dilation: Any, padding: Any, stride: Any) -> Tensor:
    padded = _pad(input, [padding[1], padding[1], padding[0], padding[0]])
    return _patches(padded, kernel, stride, dilation).flatten(-3, -2).mT.flatten(-3, -2)


def _pair(sizes: Sequence[int]) -> list[int]:
    return [sizes[0], sizes[-1]]


def _pad_for_pool(
    input: Tensor, result: Tensor, reach: Any, stride: Any, padding: Any, value: float
) -> Tensor:
    """Pad or cut the last two axes to just what the windows of `result` cover."""
    pad = []
    for axis in -1, -2:
        covered = (result.shape[axis] - 1) * stride[axis] + reach[axis]
        pad += [padding[axis], covered - padding[axis] - input.shape[axis]]
    return _pad(input, pad, value)


@decomposes("max_pool2d_with_indices")
def _max_pool(
    input: Tensor,
    kernel: Any,
    stride: Any = (),
    padding: Any = (0,),
    dilation: Any = (1,),
    ceil_mode: bool = False,
) -> Any:
    """Max-pool with torch's gradient for ties.

    An IPU's own gives every tie the whole gradient, and ties fill any flat part of an image.
    """
    kernel, stride, padding, dilation = map(_pair, (kernel, stride or kernel, padding, dilation))
    if not (input.requires_grad or ceil_mode or max(dilation) > 1 or input.dim() == 3):
        return NotImplemented
    ones = torch.ones(1, *input.shape[-2:])
    result = functional.max_pool2d(ones, kernel, stride, padding, dilation, ceil_mode)
    reach = [(size - 1) * gap + 1 for size, gap in zip(kernel, dilation)]
    padded = _pad_for_pool(input, result, reach, stride, padding, -math.inf)
    return (_patches(padded, kernel, stride, dilation).max(-1)[0],)


@decomposes("avg_pool2d")
def _average_pool(
    input: Tensor, kernel: Any, stride: Any = (), padding: Any = (0,), *options: Any
) -> Any:
    """Pool without padding, and then correct each window's divisor."""
    kernel, stride, padding = map(_pair, (kernel, stride or kernel, padding))
    if not (options or any(padding) or input.dim() == 3):
        return NotImplemented
    ones = torch.ones(1, 1, *input.shape[-2:])
    wanted = aten.avg_pool2d(ones, kernel, stride, padding, *options)[0, 0]

    def pool(images: Tensor) -> Tensor:
        padded = _pad_for_pool(images, wanted, kernel, stride, padding, 0)
        return functional.avg_pool2d(padded, kernel, stride)

    pooled = pool(input.reshape(-1, *input.shape[-3:])) * (wanted / pool(ones))
    return pooled.reshape(*input.shape[:-2], *wanted.shape)


@decomposes("convolution")
def _convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Any:
    """Write a transposed convolution as a plain one, since PopXL's has no gradient."""
    if not transposed:
        return NotImplemented
    field = list(range(2, input.dim()))
    pad: list[int] = []
    for axis, step, cut, gap, extra in zip(field, stride, padding, dilation, output_padding):
        spaced = _pad(input.movedim(axis, -1)[..., None], [0, step - 1])
        input = spaced.flatten(-2).movedim(-1, axis)
        margin = gap * (weight.shape[axis] - 1) - cut
        pad = [margin, margin + extra - (step - 1), *pad]
    kernel = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(field)
    ones, zeros = [1] * len(field), [0] * len(field)
    return aten.convolution(
        _pad(input, pad), kernel, bias, ones, zeros, dilation, False, zeros, groups
    )
