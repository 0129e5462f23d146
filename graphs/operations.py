"""Operations that a back end may run as one kernel. Each is defined here in plain torch."""

from __future__ import annotations

import functools
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Callable, Iterator, Mapping, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

Operation = TypeVar("Operation", bound=Callable[..., Any])
# A kernel takes its operation's arguments, and returns NotImplemented for a case that it leaves.
Kernels = Mapping[Callable[..., Any], Callable[..., Any]]

_kernels: ContextVar[Kernels | None] = ContextVar("kernels", default=None)
# The positions whose logits a CPU has at once. With fewer, reading the weight takes the time.
POSITIONS_AT_ONCE = 256
# Low enough that its exponential is exactly zero, and finite in float16.
_HIDDEN_SCORE = -1e4


@contextmanager
def using(kernels: Kernels) -> Iterator[None]:
    """Run the operations that are called inside the block with these kernels."""
    token = _kernels.set(kernels)
    try:
        yield
    finally:
        _kernels.reset(token)


def kernel_of(operation: Callable[..., Any]) -> Callable[..., Any] | None:
    return (_kernels.get() or {}).get(operation)


def _operation(definition: Operation) -> Operation:
    @functools.wraps(definition)
    def operation(*args: Any, **kwargs: Any) -> Any:
        kernel = kernel_of(operation)
        result = kernel(*args, **kwargs) if kernel else NotImplemented
        return definition(*args, **kwargs) if result is NotImplemented else result

    return cast(Operation, operation)


@_operation
def packed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segment_ids: Tensor,
    *,
    causal: bool = False,
    dropout: nn.Module | None = None,
) -> Tensor:
    """Self-attention among the tokens that share a segment id, for `[rows, heads, length, size]`.

    Keys and values may have fewer heads, each of which then serves a group of the query's. Padding
    attends to padding, so even a filler row has a finite softmax. A token with a negated id is
    hidden: it attends to its segment, which needs a token that isn't, and none attends to it.
    """
    _, heads, length, size = query.shape
    key, value = repeat_heads(key, heads), repeat_heads(value, heads)
    scores = (query * size**-0.5) @ key.transpose(-1, -2)
    apart = segment_ids.abs().reshape(-1, 1, length, 1) != segment_ids.reshape(-1, 1, 1, length)
    if causal:
        positions = torch.arange(length, device=query.device)
        apart = apart | (positions.unsqueeze(1) < positions)
    # Added, since choosing among every head's scores is slow on an IPU.
    mask = scores.new_zeros(()).masked_fill(apart, _HIDDEN_SCORE)
    weights = (scores + mask).softmax(-1)
    return (weights if dropout is None else dropout(weights)) @ value


def repeat_heads(tensor: Tensor, heads: int) -> Tensor:
    """Give grouped keys or values one head for each of the query's."""
    if heads % tensor.shape[1]:
        raise ValueError(f"{heads} query heads cannot share {tensor.shape[1]} key or value heads")
    if tensor.shape[1] == heads:
        return tensor
    return tensor.unsqueeze(2).expand(-1, -1, heads // tensor.shape[1], -1, -1).flatten(1, 2)


@_operation
def add_norm(
    values: Tensor, residual: Tensor, norm: nn.Module, dropout: nn.Module | None = None
) -> Tensor:
    """A residual connection and the norm that follows it: `norm(residual + dropout(values))`."""
    return norm(residual + (values if dropout is None else dropout(values)))


@_operation
def linear_cross_entropy(
    hidden: Tensor, head: nn.Module, labels: Tensor, ignore_index: int = -100
) -> Tensor:
    """The float32 loss of each label under the logits `head(hidden)`, or 0 where it is ignored.

    `head` must treat each position alone, since a kernel calls it on a few labelled ones at a time.
    """
    logits = head(hidden).float()
    flat = logits.reshape(-1, logits.shape[-1]), labels.reshape(-1).long()
    losses = functional.cross_entropy(*flat, ignore_index=ignore_index, reduction="none")
    return losses.reshape(labels.shape)
