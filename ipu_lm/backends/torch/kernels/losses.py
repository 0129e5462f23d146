"""The loss over a vocabulary, a few labelled positions at a time, on a CPU or a GPU."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from graphs.operations import POSITIONS_AT_ONCE
from ipu_lm.backends.torch.kernels.library import is_transformed

_MORE_ON_A_GPU = 8


def linear_cross_entropy(
    hidden: Tensor, head: nn.Module, labels: Tensor, ignore_index: int = -100
) -> Any:
    """The kernel of `graphs.linear_cross_entropy`."""
    if hidden.shape[:-1] != labels.shape or is_transformed():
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
        return functional.cross_entropy(head(rows).float(), classes, reduction="none")

    def score_chunk(rows: Tensor, classes: Tensor) -> Tensor:
        if not recomputes:
            return score(rows, classes)
        if not needs_real_gradient and rows.requires_grad:
            return _ScoreFrozen.apply(rows, classes, score)
        return checkpoint(score, rows, classes, use_reentrant=False)

    losses = torch.cat(list(map(score_chunk, labelled.split(size), flat[places].split(size))))
    return losses.new_zeros(len(flat)).index_copy(0, places, losses).view(labels.shape)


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
