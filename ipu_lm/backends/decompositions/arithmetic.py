"""Decompositions of elementwise functions, random numbers, reductions, losses and attention."""

from __future__ import annotations

import math
from typing import Any, Callable

import torch
from torch import Tensor
from torch.nn import functional

from ipu_lm.backends.decompositions.table import DECOMPOSITIONS, Unsupported, decomposes

aten = torch.ops.aten

_NO_REDUCTION, _MEAN = 0, 1

# Elementwise functions


@decomposes("clamp")
def _clamp(input: Tensor, min: Any = None, max: Any = None) -> Tensor:
    raised = input if min is None else torch.where(input < min, min, input)
    return raised if max is None else torch.where(raised > max, max, raised)


@decomposes("hardtanh")
def _hardtanh(input: Tensor, min_val: float = -1, max_val: float = 1) -> Tensor:
    """Clamp with no gradient at the bounds, unlike `clamp`."""
    return input.masked_fill(input <= min_val, min_val).masked_fill(input >= max_val, max_val)


def _extreme(first_wins: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """Take the larger or smaller operand. As in torch, a tie gives each half of the gradient."""
    chosen = torch.where(first_wins, first, second)
    if not chosen.requires_grad:
        return chosen
    return torch.where(first == second, first * 0.5 + second * 0.5, chosen)


def _triangle(keep: Callable[..., Tensor], input: Tensor, diagonal: int) -> Tensor:
    return input.masked_fill(~keep(torch.ones(input.shape[-2:], dtype=torch.bool), diagonal), 0)


@decomposes("log1p")
def _log1p(input: Tensor) -> Tensor:
    """Compute log(1 + x), with a second term that restores what rounding takes from the sum."""
    wide = input.double()
    total = wide + 1
    return (total.log() + ((wide - (total - 1)) / total).detach()).to(input.dtype)


@decomposes("softplus")
def _softplus(input: Tensor, beta: float = 1, threshold: float = math.inf) -> Tensor:
    """Compute softplus without overflow.

    exp never sees a positive number. Unlike `abs`, `where` keeps the gradient right at 0.
    """
    scaled = input * beta
    positive = torch.where(scaled > 0, scaled, 0.0)
    smooth = (positive + (scaled - positive - positive).exp().log1p()) / beta
    return smooth if threshold == math.inf else torch.where(scaled > threshold, input, smooth)


@decomposes("elu")
def _elu(input: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    negative = (input.clamp(max=0) * input_scale).expm1() * alpha
    return torch.where(input > 0, input, negative) * scale


@decomposes("round")
def _round(input: Tensor) -> Tensor:
    """Round to the nearest integer, and halves to the even one."""
    below = input.floor()
    rest = input - below
    return torch.where((rest > 0.5) | ((rest == 0.5) & (below.fmod(2) != 0)), below + 1, below)


@decomposes("nan_to_num")
def _nan_to_num(input: Tensor, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Tensor:
    limits = torch.finfo(input.dtype)
    input = input.masked_fill(input.isnan(), nan or 0.0)
    input = input.masked_fill(input == math.inf, limits.max if posinf is None else posinf)
    return input.masked_fill(input == -math.inf, limits.min if neginf is None else neginf)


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


@decomposes("amax")
def _amax(input: Tensor, dim: Any = (), keepdim: bool = False) -> Any:
    """Take the maximum, sharing the gradient among ties. An IPU gives each tie all of it."""
    if not input.requires_grad:
        return NotImplemented
    largest = input == input.detach().amax(dim, keepdim=True)
    return torch.where(largest, input, 0.0).sum(dim, keepdim) / largest.sum(dim, keepdim)


@decomposes("max")
def _max(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """Take the maximum. Along an axis, the gradient goes to the first of the largest."""
    if dim is None:
        return input.amax()
    index = input.argmax(dim, keepdim=True)
    values = input.gather(dim, index) if input.requires_grad else input.amax(dim, keepdim=True)
    return (values, index) if keepdim else (values.squeeze(dim), index.squeeze(dim))


@decomposes("min")
def _min(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return input.amin()
    values, index = (-input).max(dim, keepdim)
    return -values, index


@decomposes("cumsum")
def _cumsum(input: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
    """Shift and add, with a shift that doubles.

    Both SDKs would round integers to float32, and PopXL's builds a square matrix element by
    element, whose zeros turn an infinite term into NaN.
    """
    dtype = dtype or (input.dtype if input.is_floating_point() else torch.int64)
    sums = torch.atleast_1d(input.to(dtype))
    sums = sums.double() if dtype.is_floating_point else sums
    size = sums.shape[dim]
    for shift in (2**power for power in range((size - 1).bit_length())):
        done, rest = sums.split([shift, size - shift], dim)
        sums = torch.cat([done, rest + sums.narrow(dim, 0, size - shift)], dim)
    return sums.to(dtype).reshape(input.shape)


@decomposes("var_mean")
def _variance_and_mean(
    input: Tensor, dim: Any = None, *, correction: float | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    mean = input.mean(dim, keepdim=True)
    count = input.numel() // mean.numel() - (1 if correction is None else correction)
    variance = (input - mean).square().sum(dim, keepdim) / count
    return variance, mean.reshape(variance.shape)


def _root(total: Tensor, order: float) -> Tensor:
    """Take a root whose gradient at 0 is 0, as in torch's norms."""
    zero = total == 0
    return total.masked_fill(zero, 1).pow(1 / order).masked_fill(zero, 0)


@decomposes("linalg_vector_norm", "norm")
def _norm(
    input: Tensor, order: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    order, input = 2 if order is None else order, input.to(dtype or input.dtype)
    if order == math.inf:
        return input.abs().amax(dim or (), keepdim)
    if order < 1:
        raise Unsupported("of an order below 1")
    return _root((input if order == 2 else input.abs()).pow(order).sum(dim, keepdim), order)


@decomposes("cosine_similarity")
def _cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    first, second = (functional.normalize(t, 2, dim, eps) for t in torch.broadcast_tensors(x1, x2))
    return (first * second).sum(dim)


@decomposes("_weight_norm_interface")
def _weight_norm(direction: Tensor, length: Tensor, dim: int = 0) -> tuple[Tensor, Tensor]:
    others = [axis for axis in range(direction.dim()) if axis != dim]
    norm = direction.square().sum(others, keepdim=True).sqrt()
    return direction * (length / norm), norm


@decomposes("logsumexp")
def _logsumexp(input: Tensor, dim: Any, keepdim: bool = False) -> Tensor:
    largest = input.detach().amax(dim, keepdim=True)
    largest = largest.masked_fill(largest.isinf(), 0)
    logarithm = (input.double() - largest).exp().sum(dim, keepdim).log()
    return (logarithm + largest.reshape(logarithm.shape)).to(input.dtype)


@decomposes("_log_softmax")
def _log_softmax(input: Tensor, dim: int, half_to_float: bool) -> Tensor:
    shifted = input.double() - input.detach().amax(dim, keepdim=True)
    return (shifted - shifted.exp().sum(dim, keepdim=True).log()).to(input.dtype)


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    if reduction == _NO_REDUCTION:
        return losses
    return losses.mean() if reduction == _MEAN else losses.sum()


@decomposes("nll_loss_forward", "nll_loss2d_forward")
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


@decomposes("mse_loss")
def _mse_loss(input: Tensor, target: Tensor, reduction: int = _MEAN) -> Tensor:
    return _reduced((input - target).square(), reduction)


@decomposes("smooth_l1_loss")
def _smooth_l1_loss(input: Tensor, target: Tensor, reduction: int = _MEAN, beta: float = 1) -> Any:
    if beta == 0:
        return _reduced((input - target).abs(), reduction)
    return aten.huber_loss(input, target, reduction, beta) / beta


@decomposes("binary_cross_entropy_with_logits")
def _binary_cross_entropy_with_logits(
    input: Tensor, target: Tensor, weight: Any = None, positive: Any = None, reduction: int = _MEAN
) -> Tensor:
    logits = input.double()
    for_positives = _softplus(-logits)
    if positive is not None:
        for_positives = for_positives * (1 + (positive - 1) * target)
    losses = (for_positives + (1 - target) * logits).to(input.dtype)
    return _reduced(losses if weight is None else losses * weight, reduction)


@decomposes("baddbmm")
def _baddbmm(input: Tensor, left: Tensor, right: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
    product = left.bmm(right) if alpha == 1 else left.bmm(right) * alpha
    return product.add(input, alpha=beta) if beta else product


@decomposes("scaled_dot_product_attention")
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
    """Write attention out. A query that may attend to nothing gives zeros, as in current torch."""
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
