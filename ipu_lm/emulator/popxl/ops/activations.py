"""Activation functions."""

from __future__ import annotations

import torch
import torch.nn.functional as F

from .._engine.op import Gradient
from ..tensor import Tensor
from ._rules import OUTPUT, axis_of, check_floats, float_map, float_map_


def _gelu_by_tanh(x: torch.Tensor) -> torch.Tensor:
    return F.gelu(x, approximate="tanh")


def _gelu_gradient(t: Tensor, approximate: str) -> Gradient:
    def gradient(grad: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        # In torch 2.0, oneDNN's kernel misreads operands that are laid out differently.
        return torch.ops.aten.gelu_backward(
            grad.contiguous(), x.contiguous(), approximate=approximate
        )

    return Gradient(gradient, (t,))


def gelu(t: Tensor) -> Tensor:
    """The tanh approximation, unlike torch's default."""
    return float_map("gelu", _gelu_by_tanh, t, _gelu_gradient(t, "tanh"))


def gelu_(t: Tensor) -> Tensor:
    return float_map_("gelu_", _gelu_by_tanh, t)


def geluerf(t: Tensor) -> Tensor:
    return float_map("geluerf", F.gelu, t, _gelu_gradient(t, "none"))


def geluerf_(t: Tensor) -> Tensor:
    return float_map_("geluerf_", F.gelu, t)


def relu(t: Tensor) -> Tensor:
    return float_map("relu", torch.relu, t, Gradient(lambda grad, y: grad * (y > 0), (OUTPUT,)))


def relu_(t: Tensor) -> Tensor:
    return float_map_("relu_", torch.relu, t)


def swish(t: Tensor) -> Tensor:
    def gradient(grad: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        gate = x.sigmoid()
        return grad * gate * (1 + x * (1 - gate))

    return float_map("swish", F.silu, t, Gradient(gradient, (t,)))


def swish_(t: Tensor) -> Tensor:
    return float_map_("swish_", F.silu, t)


def tanh(t: Tensor) -> Tensor:
    return float_map("tanh", torch.tanh, t, Gradient(lambda grad, y: grad * (1 - y * y), (OUTPUT,)))


def softmax(t: Tensor, axis: int) -> Tensor:
    """Normalise over all the axes from `axis` onwards, taken together."""
    check_floats("softmax", t)
    first = axis_of(t, axis)

    def gradient(grad: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        rows = torch._softmax_backward_data(grad.flatten(first), y.flatten(first), -1, y.dtype)
        return rows.view(y.shape)

    return float_map(
        "softmax",
        lambda x: x.flatten(first).softmax(-1).view(x.shape),
        t,
        Gradient(gradient, (OUTPUT,)),
    )
