"""The negative log-likelihood, which takes probabilities with the classes last."""

from __future__ import annotations

from typing import Literal, NamedTuple

import torch

from .. import dtypes
from .._engine.op import Compute, Gradient, compute
from ..errors import refusal
from ..tensor import Tensor, TensorSpec, constant
from ._rules import check_floats, check_indices
from .indexing import checked

REDUCTION_TYPE = Literal["mean", "sum", "none"]
_EPSILON = 1e-7
_SMALLEST_NORMAL_HALF = 6.104e-05


class _Labels(NamedTuple):
    """How labels select and weigh the terms of a loss."""

    classes: int
    ignore_index: int | None
    reduction: str

    def weights(self, labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return an index for the last axis, and each term's weight in the same shape."""
        kept = torch.ones_like(labels, dtype=torch.bool)
        if self.ignore_index is not None:
            kept = labels != self.ignore_index
        count = max(int(kept.sum()), 1) if self.reduction == "mean" else 1
        return checked(labels * kept, self.classes)[..., None], (kept / count)[..., None]

    def loss(self, log_probs: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        terms = torch.where(weights > 0, -log_probs * weights, 0)[..., 0]
        return terms if self.reduction == "none" else terms.sum()


def _prepare(
    probs: Tensor, labels: Tensor, ignore_index: int | None, reduction: str
) -> tuple[_Labels, TensorSpec]:
    check_floats("nll_loss", probs)
    check_indices("nll_loss", labels)
    if reduction not in ("mean", "sum", "none"):
        raise refusal(f"reduction is 'mean', 'sum' or 'none', not {reduction!r}.", ValueError)
    if not probs.rank or labels.nelms * probs.shape[-1] != probs.nelms:
        raise refusal(f"{labels} must match all but the last axis of {probs}.")
    spec = TensorSpec(labels.shape if reduction == "none" else (), probs.dtype)
    return _Labels(probs.shape[-1], ignore_index, reduction), spec


def nll_loss(
    probs: Tensor,
    labels: Tensor,
    ignore_index: int | None = None,
    reduction: str = "mean",
    log_prob: bool = False,
) -> Tensor:
    """Probabilities are floored, and a mean over no labels is zero."""
    rule, spec = _prepare(probs, labels, ignore_index, reduction)
    if labels.shape != probs.shape[:-1]:
        raise refusal(f"{labels} must match all but the last axis of {probs}.")
    floor = _SMALLEST_NORMAL_HALF if probs.dtype is dtypes.float16 else _EPSILON

    def forward(p: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        index, weights = rule.weights(targets)
        picked = p.gather(-1, index)
        return rule.loss(picked if log_prob else picked.clamp(min=floor).log(), weights)

    def gradient(grad: torch.Tensor, p: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        index, weights = rule.weights(targets)
        slope = -weights if log_prob else -weights / p.gather(-1, index).clamp(min=floor)
        return p.new_zeros(p.shape).scatter_(-1, index, slope * grad[..., None])

    gradients = [Gradient(gradient, (probs, labels)), None]
    return compute("nll_loss", forward, [probs, labels], spec, gradients)


def nll_loss_with_softmax_grad(
    probs: Tensor,
    labels: Tensor,
    loss_grad: float | Tensor = 1,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> tuple[Tensor, Tensor]:
    """Return the loss, and its gradient by the logits that `probs` is the softmax of.

    Unlike `nll_loss`, this flattens the labels, so only their number has to match.
    """
    rule, spec = _prepare(probs, labels, ignore_index, reduction)
    scale = loss_grad if isinstance(loss_grad, Tensor) else constant(loss_grad, dtypes.float32)
    check_floats("nll_loss_with_softmax_grad", scale)
    if scale.nelms != 1 and scale.shape != spec.shape:
        raise refusal(f"{scale} does not match a loss of the shape {spec.shape}.")

    def kernel(p: torch.Tensor, targets: torch.Tensor, g: torch.Tensor) -> tuple[torch.Tensor, ...]:
        index, weights = rule.weights(targets.reshape(p.shape[:-1]))
        picked = p.gather(-1, index)
        factor = g.reshape(() if g.numel() == 1 else index.shape)
        loss = rule.loss((picked + _EPSILON).log(), weights).reshape(spec.shape)
        return loss, p.scatter(-1, index, picked - 1) * (weights * factor)

    op = Compute("nll_loss_with_softmax_grad", [probs, labels, scale])
    op.kernel = kernel
    return op.add_output(spec, "loss"), op.add_output(probs.spec, "dx")
