"""The AdamW update, as one pass over memory where torch has a fused kernel."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, Iterable, NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.torch_version import TorchVersion

from ipu_lm.program.optimizer import Optimizer

_FUSED_ON_CPU = TorchVersion(torch.__version__) >= "2.4"


class Trained(NamedTuple):
    """A parameter's tensors."""

    weight: Tensor
    gradient: Tensor
    first_moment: Tensor
    second_moment: Tensor


def apply_adamw(
    optimizer: Optimizer,
    parameters: Iterable[Trained],
    *,
    earlier_updates: int,
    learning_rate: float,
    gradient_divisor: float,
) -> None:
    """Update the weights and moments in place, many in each call. The gradients are used up."""
    by_decay = defaultdict(list)
    for parameter in parameters:
        by_decay[optimizer.decay_for(parameter.weight.shape)].append(parameter)
    for decay, group in by_decay.items():
        weights, gradients, first_moments, second_moments = map(list, zip(*group))
        like = weights[0]
        fusion: dict[str, Any]
        if like.is_cuda or _FUSED_ON_CPU:
            # Without `found_inf`, torch 2.0 silently ignores `grad_scale`.
            scale = like.new_full((), gradient_divisor)
            fusion = {"fused": True, "grad_scale": scale, "found_inf": like.new_zeros(())}
        else:
            fusion = {"foreach": False}
            for gradient in gradients:
                gradient.div_(gradient_divisor)
        adamw(
            weights,
            gradients,
            first_moments,
            second_moments,
            [],
            list(like.new_full((len(group),), earlier_updates).unbind()),
            amsgrad=False,
            beta1=optimizer.beta1,
            beta2=optimizer.beta2,
            lr=learning_rate,
            weight_decay=decay,
            eps=optimizer.epsilon,
            maximize=False,
            **fusion,
        )
