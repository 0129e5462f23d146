"""Operations that IPUs lack or differentiate in another way, written in simpler torch operations.

Each function takes the arguments of the aten operation of its name, and returns NotImplemented for
a call that is simple enough already. It is recorded, so whatever it computes from constants alone
is computed once, on the host. `.double()` here means float32 even in half precision.
"""

from __future__ import annotations

import itertools
import math
from typing import Any, Callable, Sequence, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

aten = torch.ops.aten
Function = TypeVar("Function", bound=Callable[..., Any])

_NO_REDUCTION, _MEAN = 0, 1


class Unsupported(Exception):
    """Raised for arguments that cannot be lowered. Its message follows the operation's name."""


# For these, torch's own decomposition has the right gradient and makes a sane IPU program.
BY_TORCH = (
    *("addcdiv", "addcmul", "binary_cross_entropy", "glu", "hardsigmoid", "hardswish"),
    *("huber_loss", "leaky_relu", "mish", "native_batch_norm", "_prelu_kernel"),
    *("_native_batch_norm_legit_no_training", "threshold"),
)
# By the operation's name. None stands for torch's own.
DECOMPOSITIONS: dict[str, Callable[..., Any] | None] = dict.fromkeys(BY_TORCH)


def _decomposes(*names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        DECOMPOSITIONS.update(dict.fromkeys(names, function))
        return function

    return register


# Elementwise functions

DECOMPOSITIONS.update(
    rsub=lambda input, other, alpha=1: other + (-input if alpha == 1 else input * -alpha),
    lerp=lambda start, end, weight: start + weight * (end - start),
    log2=lambda input: input.log() / math.log(2),
    log10=lambda input: input.log() / math.log(10),
    expm1=lambda input: (input / 2).tanh() * (input.exp() + 1),
    trunc=lambda input: input.sign() * input.abs().floor(),
    logical_xor=lambda input, other: input.bool() != other.bool(),
    bitwise_xor=lambda input, other: (input | other) & ~(input & other),
    log_sigmoid_forward=lambda input: (-_softplus(-input), input),
    celu=lambda input, alpha=1.0: _elu(input, alpha, 1, 1 / alpha),
    clamp_min=lambda input, min: _clamp(input, min),
    clamp_max=lambda input, max: _clamp(input, None, max),
    maximum=lambda input, other: _extreme(input > other, input, other),
    minimum=lambda input, other: _extreme(input < other, input, other),
    tril=lambda input, diagonal=0: _triangle(torch.tril, input, diagonal),
    triu=lambda input, diagonal=0: _triangle(torch.triu, input, diagonal),
)


@_decomposes("clamp")
def _clamp(input: Tensor, min: Any = None, max: Any = None) -> Tensor:
    raised = input if min is None else torch.where(input < min, min, input)
    return raised if max is None else torch.where(raised > max, max, raised)


@_decomposes("hardtanh")
def _hardtanh(input: Tensor, min_val: float = -1, max_val: float = 1) -> Tensor:
    """Unlike `clamp`, this has no gradient at its bounds."""
    return input.masked_fill(input <= min_val, min_val).masked_fill(input >= max_val, max_val)


def _extreme(first_wins: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """As in torch, a tie gives each operand half of the gradient."""
    chosen = torch.where(first_wins, first, second)
    if not chosen.requires_grad:
        return chosen
    return torch.where(first == second, first * 0.5 + second * 0.5, chosen)


def _triangle(keep: Callable[..., Tensor], input: Tensor, diagonal: int) -> Tensor:
    return input.masked_fill(~keep(torch.ones(input.shape[-2:], dtype=torch.bool), diagonal), 0)


@_decomposes("log1p")
def _log1p(input: Tensor) -> Tensor:
    """The second term restores what rounding takes from the sum."""
    wide = input.double()
    total = wide + 1
    return (total.log() + ((wide - (total - 1)) / total).detach()).to(input.dtype)


@_decomposes("softplus")
def _softplus(input: Tensor, beta: float = 1, threshold: float = math.inf) -> Tensor:
    """exp never sees a positive number. Unlike `abs`, `where` keeps the gradient right at 0."""
    scaled = input * beta
    positive = torch.where(scaled > 0, scaled, 0.0)
    smooth = (positive + (scaled - positive - positive).exp().log1p()) / beta
    return smooth if threshold == math.inf else torch.where(scaled > threshold, input, smooth)


@_decomposes("elu")
def _elu(input: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    negative = (input.clamp(max=0) * input_scale).expm1() * alpha
    return torch.where(input > 0, input, negative) * scale


@_decomposes("round")
def _round(input: Tensor) -> Tensor:
    """Halves go to the even neighbour."""
    below = input.floor()
    rest = input - below
    return torch.where((rest > 0.5) | ((rest == 0.5) & (below.fmod(2) != 0)), below + 1, below)


@_decomposes("nan_to_num")
def _nan_to_num(input: Tensor, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Tensor:
    limits = torch.finfo(input.dtype)
    input = input.masked_fill(input.isnan(), nan or 0.0)
    input = input.masked_fill(input == math.inf, limits.max if posinf is None else posinf)
    return input.masked_fill(input == -math.inf, limits.min if neginf is None else neginf)


# Random numbers. None of these reads its tensor's data.

DECOMPOSITIONS.update(
    rand_like=lambda input, **options: torch.rand(input.shape),
    randn_like=lambda input, **options: torch.randn(input.shape),
    uniform=lambda input, low=0.0, high=1.0: torch.rand(input.shape) * (high - low) + low,
    normal_functional=lambda input, mean=0.0, std=1.0: torch.randn(input.shape) * std + mean,
    bernoulli=lambda input, p=None: (torch.rand(input.shape) < (input if p is None else p)).to(
        input.dtype
    ),
)


# Reductions, norms and losses

DECOMPOSITIONS.update(
    amin=lambda input, dim=(), keepdim=False: -(-input).amax(dim, keepdim),
    argmin=lambda input, dim=None, keepdim=False: (-input).argmax(dim, keepdim),
    any=lambda input, dim=None, keepdim=False: input.bool().sum(dim, keepdim) > 0,
    all=lambda input, dim=None, keepdim=False: (~input.bool()).sum(dim, keepdim) == 0,
    std=lambda *args, **kwargs: _root(_variance_and_mean(*args, **kwargs)[0], 2),
    var=lambda *args, **kwargs: _variance_and_mean(*args, **kwargs)[0],
    mv=lambda matrix, vector: (matrix @ vector[:, None])[:, 0],
    dot=lambda first, second: (first * second).sum(),
)


@_decomposes("amax")
def _amax(input: Tensor, dim: Any = (), keepdim: bool = False) -> Any:
    """torch shares the gradient among ties, where an IPU gives each the whole of it."""
    if not input.requires_grad:
        return NotImplemented
    largest = input == input.detach().amax(dim, keepdim=True)
    return torch.where(largest, input, 0.0).sum(dim, keepdim) / largest.sum(dim, keepdim)


@_decomposes("max")
def _max(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """Along an axis, the gradient goes to the first of the largest."""
    if dim is None:
        return input.amax()
    index = input.argmax(dim, keepdim=True)
    values = input.gather(dim, index) if input.requires_grad else input.amax(dim, keepdim=True)
    return (values, index) if keepdim else (values.squeeze(dim), index.squeeze(dim))


@_decomposes("min")
def _min(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return input.amin()
    values, index = (-input).max(dim, keepdim)
    return -values, index


@_decomposes("var_mean")
def _variance_and_mean(
    input: Tensor, dim: Any = None, *, correction: float | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    mean = input.mean(dim, keepdim=True)
    count = input.numel() // mean.numel() - (1 if correction is None else correction)
    variance = (input - mean).square().sum(dim, keepdim) / count
    return variance, mean.reshape(variance.shape)


def _root(total: Tensor, order: float) -> Tensor:
    """As in torch's norms, the gradient at 0 is 0."""
    zero = total == 0
    return total.masked_fill(zero, 1).pow(1 / order).masked_fill(zero, 0)


@_decomposes("linalg_vector_norm", "norm")
def _norm(
    input: Tensor, order: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    order, input = 2 if order is None else order, input.to(dtype or input.dtype)
    if order == math.inf:
        return input.abs().amax(dim or (), keepdim)
    if order < 1:
        raise Unsupported("of an order below 1")
    return _root((input if order == 2 else input.abs()).pow(order).sum(dim, keepdim), order)


@_decomposes("cosine_similarity")
def _cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    first, second = (functional.normalize(t, 2, dim, eps) for t in torch.broadcast_tensors(x1, x2))
    return (first * second).sum(dim)


@_decomposes("_weight_norm_interface")
def _weight_norm(direction: Tensor, length: Tensor, dim: int = 0) -> tuple[Tensor, Tensor]:
    others = [axis for axis in range(direction.dim()) if axis != dim]
    norm = direction.square().sum(others, keepdim=True).sqrt()
    return direction * (length / norm), norm


@_decomposes("logsumexp")
def _logsumexp(input: Tensor, dim: Any, keepdim: bool = False) -> Tensor:
    largest = input.detach().amax(dim, keepdim=True)
    largest = largest.masked_fill(largest.isinf(), 0)
    logarithm = (input.double() - largest).exp().sum(dim, keepdim).log()
    return (logarithm + largest.reshape(logarithm.shape)).to(input.dtype)


@_decomposes("_log_softmax")
def _log_softmax(input: Tensor, dim: int, half_to_float: bool) -> Tensor:
    shifted = input.double() - input.detach().amax(dim, keepdim=True)
    return (shifted - shifted.exp().sum(dim, keepdim=True).log()).to(input.dtype)


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    if reduction == _NO_REDUCTION:
        return losses
    return losses.mean() if reduction == _MEAN else losses.sum()


@_decomposes("nll_loss_forward", "nll_loss2d_forward")
def _nll_loss(input: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int) -> Any:
    if input.dim() == 2 and weight is None and reduction == _NO_REDUCTION:
        return NotImplemented
    classes_last = input.movedim(min(1, input.dim() - 1), -1)
    rows, labels = classes_last.reshape(-1, classes_last.shape[-1]), target.reshape(-1)
    losses = functional.nll_loss(rows, labels, ignore_index=ignored, reduction="none")
    weights = (labels != ignored).to(input.dtype)
    if weight is not None:
        weights = weights * weight.index_select(0, labels.masked_fill(labels == ignored, 0))
        losses = losses * weights
    if reduction == _MEAN:
        return losses.sum() / weights.sum(), weights.sum()
    return _reduced(losses.reshape(target.shape), reduction), weights.sum()


@_decomposes("mse_loss")
def _mse_loss(input: Tensor, target: Tensor, reduction: int = _MEAN) -> Tensor:
    return _reduced((input - target).square(), reduction)


@_decomposes("smooth_l1_loss")
def _smooth_l1_loss(input: Tensor, target: Tensor, reduction: int = _MEAN, beta: float = 1) -> Any:
    if beta == 0:
        return _reduced((input - target).abs(), reduction)
    return aten.huber_loss(input, target, reduction, beta) / beta


@_decomposes("binary_cross_entropy_with_logits")
def _binary_cross_entropy_with_logits(
    input: Tensor, target: Tensor, weight: Any = None, positive: Any = None, reduction: int = _MEAN
) -> Tensor:
    logits = input.double()
    for_positives = _softplus(-logits)
    if positive is not None:
        for_positives = for_positives * (1 + (positive - 1) * target)
    losses = (for_positives + (1 - target) * logits).to(input.dtype)
    return _reduced(losses if weight is None else losses * weight, reduction)


@_decomposes("baddbmm")
def _baddbmm(input: Tensor, left: Tensor, right: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
    product = left.bmm(right) if alpha == 1 else left.bmm(right) * alpha
    return product.add(input, alpha=beta) if beta else product


@_decomposes("scaled_dot_product_attention")
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """A query that may attend to nothing gives zeros, as in current versions of torch."""
    if enable_gqa:
        key, value = (t.repeat_interleave(query.shape[-3] // t.shape[-3], -3) for t in (key, value))
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.transpose(-2, -1)
    lowest, blind = torch.finfo(scores.dtype).min, None
    if is_causal:
        scores = scores + scores.new_full(scores.shape[-2:], lowest).triu(1)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        blind = ~attn_mask.any(-1, keepdim=True)
        scores = scores + torch.where(attn_mask, 0.0, lowest)
    elif attn_mask is not None:
        blind = (attn_mask == -math.inf).all(-1, keepdim=True)
        scores = scores + attn_mask.masked_fill(blind, 0)
    mixed = functional.dropout(scores.softmax(-1), dropout_p) @ value
    return mixed if blind is None else mixed.masked_fill(blind, 0)


# Indexing. An IPU looks up whole rows quickly, and single elements slowly.


def _along(axis: int, rank: int, size: int) -> Tensor:
    """0, 1, 2 and so on along one axis."""
    return torch.arange(size).reshape(-1, *[1] * (rank - axis % rank - 1))


@_decomposes("split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes")
def _split(input: Tensor, sizes: Any, dim: int = 0) -> list[Tensor]:
    """As slices, so that a piece which nothing uses costs nothing."""
    places = torch.arange(input.shape[dim]).split(sizes)
    ends = list(itertools.accumulate(map(len, places)))
    return [input.narrow(dim, start, end - start) for start, end in zip([0, *ends], ends)]


@_decomposes("unbind")
def _unbind(input: Tensor, dim: int = 0) -> list[Tensor]:
    return [input.select(dim, index) for index in range(input.shape[dim])]


@_decomposes("one_hot")
def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    if num_classes < 0:
        raise Unsupported("without num_classes")
    return (tensor[..., None] == torch.arange(num_classes)).long()


@_decomposes("repeat")
def _repeat(input: Tensor, repeats: Sequence[int]) -> Tensor:
    input = input.reshape(*[1] * (len(repeats) - input.dim()), *input.shape)
    for axis, count in enumerate(repeats):
        if count != 1 and input.shape[axis] != 1:
            input = torch.cat([input] * count, axis)
    return input.expand([n if size == 1 else size for size, n in zip(input.shape, repeats)])


@_decomposes("roll")
def _roll(input: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    if not dims:
        return _roll(input.flatten(), shifts, [0]).reshape(input.shape)
    for shift, axis in zip(shifts, dims):
        moved = shift % input.shape[axis]
        input = torch.cat(input.split([input.shape[axis] - moved, moved], axis)[::-1], axis)
    return input


@_decomposes("slice_scatter")
def _slice_scatter(
    input: Tensor, source: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Tensor:
    size = input.shape[dim]
    start, end, _ = slice(start, end).indices(size)
    if step != 1:
        return _index_copy(input, dim, torch.arange(start, end, step), source)
    end = max(start, end)
    return torch.cat([input.narrow(dim, 0, start), source, input.narrow(dim, end, size - end)], dim)


@_decomposes("select_scatter")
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


@_decomposes("index", "_unsafe_index")
def _index(input: Tensor, indices: Sequence[Any]) -> Tensor:
    axes, rows, place = _indexed_rows(input, indices)
    last = place + len(axes) - 1
    merged = input.movedim(axes, list(range(place, last + 1))).flatten(place, last)
    taken = merged.index_select(place, rows.flatten())
    return taken.reshape((*merged.shape[:place], *rows.shape, *merged.shape[place + 1 :]))


@_decomposes("index_put", "_index_put_impl")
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


@_decomposes("index_copy")
def _index_copy(input: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """Each place takes the last source that names it, or else keeps its own."""
    size = input.shape[dim]
    places, sources = torch.arange(size)[:, None], torch.arange(index.numel())
    chosen = torch.where(places == index, size + sources, places).amax(1)
    return torch.cat([input, source], dim).index_select(dim, chosen)


@_decomposes("index_add")
def _index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float = 1) -> Tensor:
    hits = (index.reshape(-1, 1) == torch.arange(input.shape[dim])).float()
    added = (source.movedim(dim, -1).float() @ hits).movedim(-1, dim)
    return torch.add(input, added.to(input.dtype), alpha=alpha)


def _hits(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """Whether each of a scatter's indices, along `dim`, names each place, along `dim + 1`."""
    if index.movedim(dim, 0).shape[1:] != input.movedim(dim, 0).shape[1:]:
        raise Unsupported("with an index that covers only part of the other axes")
    return index.unsqueeze(dim + 1) == _along(dim, input.dim(), input.shape[dim])


@_decomposes("scatter")
def _scatter(input: Tensor, dim: int, index: Tensor, source: Any) -> Tensor:
    dim %= input.dim()
    hits = _hits(input, dim, index)
    if not isinstance(source, Tensor):
        return input.masked_fill(hits.any(dim), source)
    last = torch.where(hits, _along(dim, hits.dim(), index.shape[dim]), 0).amax(dim)
    return torch.where(hits.any(dim), source.gather(dim, last), input)


@_decomposes("scatter_add")
def _scatter_add(input: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    dim %= input.dim()
    used = source[tuple(slice(size) for size in index.shape)].unsqueeze(dim + 1)
    return input + torch.where(_hits(input, dim, index), used, 0).sum(dim)


# Padding, pooling and resizing


@_decomposes("constant_pad_nd")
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


@_decomposes("unfold")
def _windows(input: Tensor, axis: int, size: int, step: int, dilation: int = 1) -> Tensor:
    axis %= input.dim()
    starts = torch.arange(0, input.shape[axis] - dilation * (size - 1), step)
    places = starts[:, None] + dilation * torch.arange(size)
    taken = input.index_select(axis, places.flatten())
    return taken.unflatten(axis, places.shape).movedim(axis + 1, -1)


def _patches(input: Tensor, kernel: Any, stride: Any, dilation: Any) -> Tensor:
    """`[..., rows, columns, kernel's elements]`, from the last two axes."""
    for axis, *window in zip((input.dim() - 2, input.dim() - 1), kernel, stride, dilation):
        input = _windows(input, axis, *window)
    return input.flatten(-2)


@_decomposes("im2col")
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


@_decomposes("max_pool2d_with_indices")
def _max_pool(
    input: Tensor,
    kernel: Any,
    stride: Any = (),
    padding: Any = (0,),
    dilation: Any = (1,),
    ceil_mode: bool = False,
) -> Any:
    """An IPU's own gives every tie the whole gradient, and ties fill any flat part of an image."""
    kernel, stride, padding, dilation = map(_pair, (kernel, stride or kernel, padding, dilation))
    if not (input.requires_grad or ceil_mode or max(dilation) > 1 or input.dim() == 3):
        return NotImplemented
    ones = torch.ones(1, *input.shape[-2:])
    result = functional.max_pool2d(ones, kernel, stride, padding, dilation, ceil_mode)
    reach = [(size - 1) * gap + 1 for size, gap in zip(kernel, dilation)]
    padded = _pad_for_pool(input, result, reach, stride, padding, -math.inf)
    return (_patches(padded, kernel, stride, dilation).max(-1)[0],)


@_decomposes("avg_pool2d")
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


@_decomposes("convolution")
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
    """PopXL's transposed convolution has no gradient, so spread the input out and convolve."""
    if not transposed:
        return NotImplemented
    field, pad = list(range(2, input.dim())), []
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
