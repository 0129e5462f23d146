"""Normalisation. Axis 0 holds the rows and axis 1 the channels, whatever the rank."""

from __future__ import annotations

import torch

from .._engine.op import Compute, Gradient
from ..errors import refusal
from ..tensor import Tensor, TensorSpec
from ._rules import check_floats, check_same_dtype

_MEAN, _INVERSE_DEVIATION = 1, 2  # The outputs that only the gradient uses.


def group_norm(
    t: Tensor, weight: Tensor, bias: Tensor, num_groups: int, eps: float = 1e-05
) -> Tensor:
    check_same_dtype("group_norm", t, weight, bias)
    check_floats("group_norm", t)
    if t.rank < 2 or not weight.shape == bias.shape == t.shape[1:2] or t.shape[1] % num_groups:
        raise refusal(
            f"Cannot normalise {t} in {num_groups} group(s) with {weight} and {bias}: "
            "the channels are axis 1, so reshape to [rows, channels]."
        )
    options = t.ir._options
    grouped = (t.shape[0] * num_groups, -1)
    by_channel = (-1, *[1] * (t.rank - 2))
    other_axes = [0, *range(2, t.rank)]

    def whiten(x: torch.Tensor, mean: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        return (x.reshape(grouped) - mean[:, None]).mul_(scale[:, None])

    def forward(x: torch.Tensor, w: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, ...]:
        rows = x.reshape(grouped)
        if options.enableStableNorm:
            white, mean, scale = torch.native_layer_norm(rows, rows.shape[1:], None, None, eps)
            mean, scale = mean.view(-1), scale.view(-1)
        else:
            mean = rows.mean(1)
            scale = ((rows.square().mean(1) - mean.square()).clamp(min=0) + eps).rsqrt()
            white = whiten(x, mean, scale)
        output = torch.addcmul(b.reshape(by_channel), white.reshape(x.shape), w.reshape(by_channel))
        return output, mean, scale

    def input_gradient(
        grad: torch.Tensor,
        w: torch.Tensor,
        x: torch.Tensor,
        mean: torch.Tensor,
        scale: torch.Tensor,
    ) -> torch.Tensor:
        pull, rows = (grad * w.reshape(by_channel)).reshape(grouped), x.reshape(grouped)
        statistics = (each.contiguous()[:, None] for each in (mean, scale))
        result, _, _ = torch.ops.aten.native_layer_norm_backward(
            pull, rows, rows.shape[1:], *statistics, None, None, [True, False, False]
        )
        return result.view(x.shape)

    def weight_gradient(grad: torch.Tensor, *saved: torch.Tensor) -> torch.Tensor:
        return (grad * whiten(*saved).reshape(grad.shape)).sum(other_axes)

    op = Compute("group_norm", [t, weight, bias])
    op.kernel = forward
    op.gradients = [
        Gradient(input_gradient, (weight, t, _MEAN, _INVERSE_DEVIATION)),
        Gradient(weight_gradient, (t, _MEAN, _INVERSE_DEVIATION)),
        Gradient(lambda grad: grad.sum(other_axes)),
    ]
    output = op.add_output(t.spec)
    for name in ("group_norm_mean", "group_norm_inv_std_dev"):
        op.add_output(TensorSpec(grouped[:1], t.dtype), name)
    return output


def layer_norm(t: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-05) -> Tensor:
    return group_norm(t, weight, bias, 1, eps)
