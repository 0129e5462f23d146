"""The AdamW update, as one pass over memory where torch has a fused kernel."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.torch_version import TorchVersion

from ipu_lm.program.optimizer import Optimizer

_FUSED_ON_CPU = TorchVersion(torch.__version__) >= (2, 4)


def apply_adamw(
    optimizer: Optimizer,
    weight: Tensor,
    gradient: Tensor,
    moments: tuple[Tensor, Tensor],
    *,
    earlier_updates: int,
    learning_rate: float,
    gradient_divisor: float,
) -> None:
    """Update the weight and moments in place. The gradient is used up."""
    fusion: dict[str, Any]
    if weight.is_cuda or _FUSED_ON_CPU:
        fusion = {"fused": True, "grad_scale": weight.new_full((), gradient_divisor)}
    else:
        fusion = {"foreach": False}
        gradient.div_(gradient_divisor)
    adamw(
        [weight],
        [gradient],
        [moments[0]],
        [moments[1]],
        [],
        [weight.new_full((), earlier_updates)],
        amsgrad=False,
        beta1=optimizer.beta1,
        beta2=optimizer.beta2,
        lr=learning_rate,
        weight_decay=optimizer.decay_for(weight.shape),
        eps=optimizer.epsilon,
        maximize=False,
        **fusion,
    )
