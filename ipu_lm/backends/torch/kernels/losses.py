"""The loss over a vocabulary, a few labelled positions at a time, on a CPU or a GPU."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from graphs.operations import POSITIONS_AT_ONCE
from ipu_lm.backends.torch.kernels import library
from ipu_lm.backends.torch.kernels.gradients import differentiate, kernel_backward

_MORE_ON_A_GPU = 8


def linear_cross_entropy(
    hidden: Tensor, head: nn.Module, labels: Tensor, ignore_index: int = -100
) -> Any:
    """The kernel of `graphs.linear_cross_entropy`."""
    if hidden.shape[:-1] != labels.shape or library.is_transformed():
        return NotImplemented
    flat = labels.reshape(-1).long()
    places = (flat != ignore_index).nonzero().squeeze(1)
    labelled = hidden.reshape(len(flat), -1).index_select(0, places)
    size = POSITIONS_AT_ONCE * (1 if hidden.is_cpu else _MORE_ON_A_GPU)
    recomputes = torch.is_grad_enabled() and len(places) > size
    # Float16 needs the loss scale, which only the real backward pass has. The head is asked on no
    # rows whether it trains anything, since it may read a weight that isn't its own.
    needs_real_gradient = recomputes and (
        hidden.dtype == torch.float16 or head(labelled[:0].detach()).requires_grad
    )

    def score(rows: Tensor, classes: Tensor) -> Tensor:
        return cross_entropy(head(rows), classes)

    def score_chunk(rows: Tensor, classes: Tensor) -> Tensor:
        if not recomputes:
            return score(rows, classes)
        if not needs_real_gradient and rows.requires_grad:
            return _ScoreFrozen.apply(rows, classes, score)
        return checkpoint(score, rows, classes, use_reentrant=False)

    losses = torch.cat(list(map(score_chunk, labelled.split(size), flat[places].split(size))))
    return losses.new_zeros(len(flat)).index_copy(0, places, losses).view(labels.shape)


def cross_entropy(logits: Tensor, classes: Tensor) -> Tensor:
    """The float32 loss of each row of logits."""
    with torch._C.DisableTorchFunction():
        if logits.ndim == 2 and library.can_take(logits) and library.load():
            lowest, highest = classes.aminmax()
            if lowest >= 0 and highest < logits.shape[1] and len(classes) == len(logits):
                return _CrossEntropy.apply(logits.contiguous(), classes.contiguous())
    return _define(logits, classes)


def _define(logits: Tensor, classes: Tensor) -> Tensor:
    return functional.cross_entropy(logits.float(), classes, reduction="none")


class _CrossEntropy(torch.autograd.Function):
    """Calls losses.c."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, classes: Tensor) -> Tensor:
        ctx.save_for_backward(logits, classes)
        losses = logits.new_empty(len(logits), dtype=torch.float32)
        library.call("cross_entropy", logits, classes, losses, None, torch.get_num_threads())
        return losses

    @staticmethod
    @kernel_backward
    def backward(ctx: Any, saved: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            return tuple(differentiate(_define, saved, gradient))
        result, threads = torch.empty_like(saved[0]), torch.get_num_threads()
        library.call("cross_entropy", *saved, gradient.contiguous(), result, threads)
        return result, None


class _ScoreFrozen(torch.autograd.Function):
    """Finds each loss's gradient while its logits are at hand, since no weight needs them later."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, classes: Tensor, score: Any) -> Tensor:
        with torch.enable_grad():
            rows = rows.detach().requires_grad_()
            losses = score(rows, classes)
        ctx.save_for_backward(*torch.autograd.grad(losses, rows, torch.ones_like(losses)))
        return losses.detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.saved_tensors[0] * gradient.unsqueeze(1), None, None
