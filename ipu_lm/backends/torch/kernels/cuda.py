"""Attention over packed rows on a GPU, in a form that its flash kernel can take."""

from __future__ import annotations

import functools
import logging
from typing import Any, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from graphs.operations import repeat_heads
from ipu_lm.backends.torch.kernels.attention import example_starts, in_one_type, is_self_attention
from ipu_lm.backends.torch.kernels.rows import dropout_rate

logger = logging.getLogger(__name__)


def note_examples(segment_ids: Tensor, on_host: np.ndarray) -> None:
    """Find a micro-batch's examples in the host's copy of its ids, so that no layer need wait."""
    if (starts := example_starts(on_host)) is not None:
        copy = torch.tensor(starts, dtype=torch.int32, pin_memory=segment_ids.is_cuda)
        examples = copy.to(segment_ids.device, non_blocking=True), int(np.diff(starts).max())
        vars(segment_ids)["examples"] = {segment_ids._version: examples}


def packed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segment_ids: Tensor,
    *,
    causal: bool = False,
    dropout: nn.Module | None = None,
) -> Any:
    """The kernel of `graphs.packed_attention`. A mask rules the flash kernel out, so it is last."""
    rate = dropout_rate(dropout)
    if rate is None or not is_self_attention(query, key, value, segment_ids):
        return NotImplemented
    query, key, value = in_one_type(query, key, value)
    key, value = (repeat_heads(each, query.shape[1]) for each in (key, value))
    tensors = query, key, value
    starts, longest = vars(segment_ids).get("examples", {}).get(segment_ids._version, (None, 0))
    if starts is not None and len(starts) == len(query) + 1:  # Each row is one example.
        return functional.scaled_dot_product_attention(query, key, value, None, rate, causal)
    is_square = query.shape == value.shape
    if starts is not None and is_square and _has_flash(query.device, query.dtype, query.shape[3]):
        return _flash(tensors, starts, longest, rate, causal)
    return _masked(tensors, segment_ids, rate, causal)


def _masked(tensors: Sequence[Tensor], segment_ids: Tensor, rate: float, causal: bool) -> Tensor:
    together = segment_ids.abs()[:, None, :, None] == segment_ids[:, None, None, :]
    query, key, value = tensors
    mask = together.tril() if causal else together
    return functional.scaled_dot_product_attention(query, key, value, mask, rate)


def _flash(
    tensors: Sequence[Tensor], starts: Tensor, longest: int, rate: float, causal: bool
) -> Tensor:
    """torch's private operator for examples of unequal length, as `[tokens, heads, size]`."""
    tokens = (each.transpose(1, 2).flatten(0, 1) for each in tensors)
    options = starts, starts, longest, longest, rate, causal, False
    context = torch.ops.aten._flash_attention_forward(*tokens, *options)[0]
    return context.unflatten(0, (len(tensors[0]), -1)).transpose(1, 2)


@functools.lru_cache(maxsize=None)
def _has_flash(device: torch.device, dtype: torch.dtype, size: int) -> bool:
    """Whether the operator exists for these heads, and agrees in its result and its gradients."""
    ids = torch.tensor([[1] * 5 + [2] * 11, [1] * 16], device=device)
    starts = torch.tensor([0, 5, 16, 32], dtype=torch.int32, device=device)
    values = torch.arange(3 * 2 * 2 * 16 * size, device=device).sin().view(3, 2, 2, 16, size)
    keep = torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t)  # from checkpointing
    try:
        with torch.enable_grad(), keep:
            values = values.to(dtype).requires_grad_()
            for causal in False, True:
                parts = values.unbind()
                both = _flash(parts, starts, 16, 0.0, causal), _masked(parts, ids, 0.0, causal)
                found = ((t, *torch.autograd.grad(t, values, parts[0].detach())) for t in both)
                torch.testing.assert_close(*found, rtol=0.05, atol=0.05)
    except (AssertionError, AttributeError, RuntimeError) as error:
        logger.debug("Packed attention uses a mask, since the flash kernel failed: %s", error)
        return False
    return True
