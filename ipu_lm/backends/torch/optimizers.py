"""The update rules, as one pass over memory where torch has a fused kernel."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Callable, Iterable, NamedTuple, Sequence

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.adamw import adamw
from torch.torch_version import TorchVersion

from ipu_lm.program.optimizer import Optimizer

_FUSED_ON_CPU = TorchVersion(torch.__version__) >= "2.4"
# After so many updates the bias correction is exactly 1, which is how to turn it off in torch.
_COUNTLESS_UPDATES = 10**12


class Trained(NamedTuple):
    """A parameter's tensors, or this replica's shard of each, and the shape of the whole."""

    weight: Tensor
    gradient: Tensor
    moments: Sequence[Tensor]
    shape: Sequence[int]


@dataclass(frozen=True)
class Updater:
    """One step's update."""

    optimizer: Optimizer
    earlier_updates: int
    learning_rate: float
    gradient_divisor: float
    sum_over_shards: Callable[[Tensor], None] = lambda values: None  # in place

    def apply(self, parameters: Iterable[Trained]) -> None:
        """Update the weights and moments in place. The gradients are used up."""
        by_decay, rescaled = defaultdict(list), []
        for parameter in parameters:
            decay = self.optimizer.decay_for(parameter.shape)
            if self.optimizer.name == "sgd":
                self._sgd(parameter, decay)
            elif self.optimizer.rescales(parameter.shape):
                rescaled.append((parameter.weight, self._lamb_step(parameter, decay)))
            elif parameter.weight.numel():
                by_decay[decay].append(parameter)
        if rescaled:
            self._take_rescaled(rescaled)
        for decay, group in by_decay.items():
            self._adam(group, decay)

    @property
    def _counted_updates(self) -> int:
        return self.earlier_updates if self.optimizer.bias_correction else _COUNTLESS_UPDATES

    def _sgd(self, parameter: Trained, decay: float) -> None:
        weight, gradient, moments, _ = parameter
        step = gradient.div_(self.gradient_divisor).add_(weight, alpha=decay)
        for velocity in moments:
            step = velocity.mul_(self.optimizer.momentum).add_(step)
        weight.sub_(step, alpha=self.learning_rate)

    def _lamb_step(self, parameter: Trained, decay: float) -> Tensor:
        weight, gradient, (first, second), _ = parameter
        rule, count = self.optimizer, self._counted_updates + 1
        gradient.div_(self.gradient_divisor)
        first.lerp_(gradient, 1 - rule.beta1)
        second.mul_(rule.beta2).addcmul_(gradient, gradient, value=1 - rule.beta2)
        root = torch.div(second, 1 - rule.beta2**count, out=gradient).sqrt_().add_(rule.epsilon)
        torch.div(first, root, out=root).div_(1 - rule.beta1**count)
        return root.add_(weight, alpha=decay)

    def _take_rescaled(self, steps: Sequence[tuple[Tensor, Tensor]]) -> None:
        """Scale each weight's step by LAMB's ratio of norms, which are those of whole tensors."""
        squares = torch.stack([torch.dot(t.view(-1), t.view(-1)) for pair in steps for t in pair])
        self.sum_over_shards(squares)
        for (weight, step), (weight_norm, step_norm) in zip(steps, squares.sqrt().view(-1, 2)):
            trust = torch.where((weight_norm > 0) & (step_norm > 0), weight_norm / step_norm, 1.0)
            weight.addcmul_(step, trust, value=-self.learning_rate)

    def _adam(self, group: Sequence[Trained], decay: float) -> None:
        """Apply Adam or AdamW to a group of parameters in one call."""
        rule, like = self.optimizer, group[0].weight
        fusion: dict[str, Any]
        if like.is_cuda or _FUSED_ON_CPU:
            # Without `found_inf`, torch 2.0 silently ignores `grad_scale`.
            scale = like.new_full((), self.gradient_divisor)
            fusion = {"fused": True, "grad_scale": scale, "found_inf": like.new_zeros(())}
        else:
            fusion = {"foreach": False}
            for parameter in group:
                parameter.gradient.div_(self.gradient_divisor)
        (adam if rule.decays_gradient else adamw)(
            [parameter.weight for parameter in group],
            [parameter.gradient for parameter in group],
            [parameter.moments[0] for parameter in group],
            [parameter.moments[1] for parameter in group],
            [],
            list(like.new_full((len(group),), self._counted_updates).unbind()),
            amsgrad=False,
            beta1=rule.beta1,
            beta2=rule.beta2,
            lr=self.learning_rate,
            weight_decay=decay,
            eps=rule.epsilon,
            maximize=False,
            **fusion,
        )
