"""Attention on a CPU, which computes only the keys that each query sees."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from graphs.operations import repeat_heads
from ipu_lm.backends.torch.kernels import library
from ipu_lm.backends.torch.kernels.gradients import differentiate, kernel_backward
from ipu_lm.backends.torch.kernels.library import call, can_take, draw_seed
from ipu_lm.backends.torch.kernels.rows import MaskSource, dropout_rate


def example_starts(ids: np.ndarray) -> np.ndarray | None:
    """Where each example starts in the flattened rows, and where the last one ends.

    It is None if an example has gaps or hidden tokens.
    """
    if ids.min() < 0:
        return None
    begins = np.ones(ids.shape, bool)
    begins[:, 1:] = ids[:, 1:] != ids[:, :-1]
    starts = np.flatnonzero(begins)
    if len(set(zip(starts // ids.shape[1], ids.flat[starts]))) < len(starts):
        return None
    return np.append(starts, ids.size)


def in_one_type(*tensors: Tensor) -> list[Tensor]:
    """The narrowest, as for queries that float32 rotary frequencies have widened."""
    dtype = min(tensors, key=Tensor.element_size).dtype
    return [each.to(dtype) for each in tensors]


def is_self_attention(query: Tensor, key: Tensor, value: Tensor, segment_ids: Tensor) -> bool:
    """Whether `packed_attention` has plain arguments, which fit together with no broadcasting."""
    if library.is_transformed():
        return False
    rows_and_length = query.shape[::2]
    return _fit(query, key, value) and rows_and_length == key.shape[::2] == segment_ids.shape


def _fit(query: Tensor, key: Tensor, value: Tensor) -> bool:
    if not query.ndim == key.ndim == value.ndim == 4 or key.shape[:3] != value.shape[:3]:
        return False
    return query.shape[::3] == key.shape[::3] and query.shape[1] % key.shape[1] == 0


def packed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segment_ids: Tensor,
    *,
    causal: bool = False,
    dropout: nn.Module | None = None,
) -> Any:
    """The kernel of `graphs.packed_attention`."""
    tensors, rate = in_one_type(query, key, value), dropout_rate(dropout)
    if rate is None or not query.is_cpu or not is_self_attention(query, key, value, segment_ids):
        return NotImplemented
    if (starts := example_starts(segment_ids.numpy())) is None:
        return NotImplemented
    if not library.load() or not can_take(*tensors):
        return _attend_to_each(tensors, np.diff(starts).tolist(), causal, rate)
    rows, length = segment_ids.shape
    first, end = (np.repeat(each, np.diff(starts)) for each in (starts[:-1], starts[1:]))
    if causal:
        end = np.arange(1, rows * length + 1)
    intervals = np.stack([first % length, (end - 1) % length + 1], -1).reshape(rows, length, 2)
    return _attend(tensors, intervals, query.shape[-1] ** -0.5, rate)


def _attend_to_each(
    tensors: Sequence[Tensor], lengths: list[int], causal: bool, rate: float
) -> Tensor:
    """One example at a time in torch, for when the C kernel can't be had."""
    rows, heads, length, size = tensors[0].shape
    masks, contexts = MaskSource(rate) if rate else None, []
    by_head = (repeat_heads(each, heads).transpose(0, 1).flatten(1, 2) for each in tensors)
    for query, key, value in zip(*(each.split(lengths, 1) for each in by_head)):
        if masks is None:
            parts = query[None], key[None], value[None]
            contexts.append(functional.scaled_dot_product_attention(*parts, is_causal=causal)[0])
            continue
        scores = (query * size**-0.5) @ key.mT
        if causal:
            scores = scores + scores.new_full(scores.shape[1:], -math.inf).triu(1)
        contexts.append((scores.softmax(-1) * masks.draw(scores.shape)) @ value * masks.scale)
    return torch.cat(contexts, 1).unflatten(1, (rows, length)).transpose(0, 1)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """The kernel of torch's function, for padding, packed, causal and sliding-window masks."""
    tensors = query, key, value
    if not can_take(*tensors) or not _fit(*tensors) or not 0 <= dropout_p <= 1:
        return NotImplemented
    rows, heads, queries, size = query.shape
    scale, keys = size**-0.5 if scale is None else float(scale), key.shape[2]
    if scale <= 0 or (key.shape[1] != heads and not enable_gqa):
        return NotImplemented
    intervals: np.ndarray | None
    if attn_mask is None:
        ends = np.arange(1, queries + 1).clip(max=keys) if is_causal else np.full(queries, keys)
        intervals = np.stack([0 * ends, ends], -1)
    else:
        intervals = None if is_causal else _intervals_of(attn_mask, query, keys)
    if intervals is None:
        return NotImplemented
    rate = float(dropout_p)
    context = _attend(tensors, np.broadcast_to(intervals, (rows, queries, 2)), scale, rate)
    # Callers may view the result, so it lies in memory as torch's own would.
    grouped: dict[str, Any] = {"enable_gqa": True} if enable_gqa else {}
    is_fused = torch._fused_sdp_choice(*tensors, attn_mask, rate, is_causal, **grouped)
    return context if is_fused else context.contiguous()


def _intervals_of(mask: Tensor, query: Tensor, keys: int) -> np.ndarray | None:
    """The keys that each query sees, or None if the mask is more than an interval for each."""
    if not 2 <= mask.ndim <= 4 or mask.requires_grad or mask.dtype not in (torch.bool, query.dtype):
        return None
    mask = mask[(None,) * (4 - mask.ndim)]
    allowed = (1, len(query)), (1,), (1, query.shape[2]), (keys,)
    if any(size not in sizes for size, sizes in zip(mask.shape, allowed)):
        return None
    if mask.stride(2) == 0:
        mask = mask[:, :, :1]
    sees = mask if mask.dtype == torch.bool else mask == 0
    intervals = torch.empty(len(mask), mask.shape[2], 2, dtype=torch.int64)
    if not call("find_intervals", sees.contiguous().view(-1, keys), intervals):
        return None
    if sees is not mask:  # An added mask that hides every key hides none.
        hides = mask <= torch.finfo(mask.dtype).min
        if not (sees | hides).all() or not intervals[..., 1].all():
            return None
    return intervals.numpy()


class _Pattern(NamedTuple):
    """Which keys each query sees, as attention.c takes it, and how their scores are weighed."""

    intervals: Tensor
    groups: Tensor
    scale: float
    dropout: float
    seed: int


def _attend(tensors: Sequence[Tensor], intervals: np.ndarray, scale: float, rate: float) -> Tensor:
    groups = _groups(intervals, tensors[1].shape[2])
    arrays = (torch.tensor(each, dtype=torch.int64).contiguous() for each in (intervals, groups))
    pattern = _Pattern(next(arrays), next(arrays), scale, rate, draw_seed(rate))
    return _Attention.apply(*tensors, pattern)


def _groups(intervals: np.ndarray, keys: int) -> np.ndarray:
    """Cut each row wherever the queries on either side share no key."""
    first, end = intervals[..., 0], intervals[..., 1]
    reached = np.maximum.accumulate(end, 1)
    needed = np.minimum.accumulate(np.where(end > 0, first, keys)[:, ::-1], 1)[:, ::-1]
    before = np.pad(reached[:, :-1], ((0, 0), (1, 0)))
    begins = (before > 0) & (before <= needed) & (end > 0)
    begins[:, 0] = True
    rows, first_queries = np.nonzero(begins)
    first_keys = before[rows, first_queries]
    is_last = np.append(first_queries[1:] == 0, True)
    end_queries = np.where(is_last, end.shape[1], np.roll(first_queries, -1))
    end_keys = np.where(is_last, keys, np.roll(first_keys, -1))
    return np.stack([rows, first_queries, end_queries, first_keys, end_keys], 1)


class _Attention(torch.autograd.Function):
    """Calls attention.c."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, pattern: _Pattern) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.pattern = pattern
        context = _empty_heads(value, query.shape[1:3], query.stride(1) < query.stride(2))
        _run((query, key, value), pattern, context)
        return context

    @staticmethod
    @kernel_backward
    def backward(ctx: Any, saved: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, pattern = saved, ctx.pattern
        if torch.is_grad_enabled():
            return *differentiate(lambda *each: _define(each, pattern), inputs, gradient), None
        heads, shared = gradient.shape[1], inputs[1].shape[1]
        results = [_empty_heads(t, (heads, t.shape[2]), t.stride(1) < t.stride(2)) for t in inputs]
        _run(inputs, pattern, gradient, results)
        if shared != heads:
            results[1:] = (each.unflatten(1, (shared, -1)).sum(2) for each in results[1:])
        return *results, None


def _empty_heads(like: Tensor, heads_and_length: Sequence[int], by_token: bool) -> Tensor:
    """A tensor whose heads, if `by_token`, lie side by side as a linear layer made them."""
    (heads, length), size = heads_and_length, like.shape[3]
    strides = (size, heads * size) if by_token else (length * size, size)
    shape = len(like), heads, length, size
    return like.new_empty_strided(shape, (heads * length * size, *strides, 1))


def _run(
    inputs: Sequence[Tensor],
    pattern: _Pattern,
    context: Tensor,
    gradients: Sequence[Tensor | None] = (None, None, None),
) -> None:
    *inputs, context = (t if t.stride(3) == 1 else t.contiguous() for t in (*inputs, context))
    keys = int((pattern.groups[:, 4] - pattern.groups[:, 3]).max())
    floats = call("attention_scratch", keys, max(each.shape[3] for each in inputs))
    scratch = torch.zeros(torch.get_num_threads(), floats, dtype=torch.float32)
    call("attention", *inputs, *pattern, scratch, context, *gradients)


def _define(inputs: Sequence[Tensor], pattern: _Pattern) -> Tensor:
    """The same attention in torch, with the same dropout."""
    query, key, value = (repeat_heads(each, inputs[0].shape[1]) for each in inputs)
    keys = key.shape[2]
    # With equal scores and the identity for values, the kernel shows which weights it keeps.
    kept = torch.empty(*query.shape[:3], keys, dtype=torch.float32)
    identity = torch.eye(keys, dtype=torch.float32).expand(*key.shape[:3], keys)
    _run((torch.zeros_like(query), torch.zeros_like(key), identity), pattern, kept)
    first, end = pattern.intervals[:, None, :, None].unbind(-1)
    hidden = (torch.arange(keys) < first) | (torch.arange(keys) >= end)
    scores = (query @ key.mT * pattern.scale).masked_fill(hidden, torch.finfo(query.dtype).min)
    return (scores.softmax(-1) * (kept * (end - first)).to(query.dtype)) @ value
