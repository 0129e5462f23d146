"""The Program's update rule as one of `poptorch.optim`, and its state in and out."""

from __future__ import annotations

import math
from typing import Any, Iterator, Mapping

import torch
from torch import Tensor, nn

from ipu_lm.core.state import LazyTensors
from ipu_lm.program.optimizer import MOMENTS, Optimizer
from ipu_lm.program.program import Program

# PopART names a state tensor PREFIX___PARAMETER.
_MOMENT_PREFIXES = dict(zip(MOMENTS, ("Accl1", "Accl2")))
_COUNT_PREFIX = "Step"
_ANY_RATE = 1e-3  # each call to the device sets its own
_HALF_STEP = 2.0**-11  # between the float16 numbers just below 1
_LARGEST_NORM = 65500.0  # LAMB caps a weight's norm, at most at about the largest float16


def make_optimizer(poptorch: Any, model: nn.Module, program: Program, precision: str) -> Any:
    """Make PopTorch's optimiser. Only its clipping norm is compiled in; the rest can vary."""
    rule = program.optimizer
    assert rule is not None
    scale = program.backward_scale(precision, program.loss_scaling)
    groups = _parameter_groups(model, rule)
    common = {
        "lr": _ANY_RATE,
        "weight_decay": 0.0,
        "loss_scaling": scale,
        "accum_type": _accumulator_type(program, precision),
    }
    if rule.name == "sgd":
        return poptorch.optim.SGD(
            groups,
            # Passing even 0 would make momentum a variable, with a velocity to hold.
            momentum=rule.momentum or None,
            use_combined_accum=False,
            velocity_accum_type=torch.float32,
            # For SGD, PopART clips before it removes the loss scale.
            max_grad_norm=rule.gradient_clipping * scale or None,
            **common,
        )
    common.update(
        betas=(rule.beta1, rule.beta2),
        eps=rule.epsilon,
        first_order_momentum_accum_type=torch.float32,
        second_order_momentum_accum_type=torch.float32,
    )
    if rule.name == "lamb":
        return poptorch.optim.LAMB(
            groups, bias_correction=rule.bias_correction, max_weight_norm=_LARGEST_NORM, **common
        )
    common["max_grad_norm"] = rule.gradient_clipping or None
    return (poptorch.optim.Adam if rule.name == "adam" else poptorch.optim.AdamW)(groups, **common)


def set_rate(optimizer: Any, rule: Optimizer, precision: str, rate: float, draw: float) -> None:
    """Set the next call's learning rate. `draw` is a random number from 0 to 1.

    For SGD without momentum, PopART holds `1 - rate * decay` in the weights' type, and in float16
    that is usually 1. So the decay is rounded at random, without bias, to one that float16 holds.
    """
    rounded = rule.name == "sgd" and not rule.momentum and precision == "float16" and rate > 0
    for group in optimizer.param_groups:
        group["lr"] = rate
        if rounded:
            steps = rate * rule.decay_for(group["params"][0].shape) / _HALF_STEP
            group["weight_decay"] = math.floor(steps + draw) * _HALF_STEP / rate


def _parameter_groups(model: nn.Module, rule: Optimizer) -> list[dict[str, Any]]:
    groups: dict[bool, dict[str, Any]] = {}
    for parameter in model.parameters():
        if parameter.requires_grad:
            group = {"params": [], "weight_decay": rule.decay_for(parameter.shape)}
            if rule.name == "lamb" and not rule.rescales(parameter.shape):
                group["max_weight_norm"] = 0.0  # which PopART takes for a trust ratio of 1
            groups.setdefault(parameter.ndim > 1, group)["params"].append(parameter)
    return list(groups.values())


def _accumulator_type(program: Program, precision: str) -> torch.dtype:
    """Return the gradients' type: float32, or the weights' if one micro-batch needs no sum.

    PopART widens a gradient before removing the loss scale only if it is told that this is float16.
    """
    return getattr(torch, precision) if program.batch.micro_batches == 1 else torch.float32


class MomentNames:
    """Translates between a State's moments and the `ipu_state` in an optimiser's state dict."""

    def __init__(
        self, graph: nn.Module, program: Program, precision: str, names: Mapping[str, str]
    ) -> None:
        """Match a State's moments with PopTorch's names for them.

        `names` maps the graph's names of parameters to those that PopTorch sees.
        """
        self._names = names
        trainable = {n: t.shape for n, t in graph.named_parameters() if t.requires_grad}
        self.shapes = {
            f"{moment}/{name}": shape
            for name, shape in trainable.items()
            for moment in program.moments
        }
        # The device keeps SGD's velocity multiplied by the loss scale.
        is_sgd = program.optimizer is not None and program.optimizer.name == "sgd"
        self._scale = program.backward_scale(precision, program.loss_scaling) if is_sgd else 1.0

    def from_device(self, ipu_state: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Read the moments from PopTorch's state. A parameter with no state there gets zeros."""
        found = dict(self._pairs(ipu_state))
        return LazyTensors(
            self.shapes,
            lambda key: (
                ipu_state[found[key]] / self._scale
                if key in found
                else torch.zeros(self.shapes[key])
            ),
        )

    def to_device(
        self, ipu_state: Mapping[str, Tensor], moments: Mapping[str, Tensor], updates: int
    ) -> dict[str, Tensor]:
        """Return PopTorch's state with these moments and this count of updates.

        The SDK copies bytes without looking, so each tensor is made like the device's own.
        """
        written = dict(ipu_state)
        for name, tensor in ipu_state.items():
            if name.startswith(f"{_COUNT_PREFIX}___"):
                written[name] = torch.full_like(tensor, updates)
        for key, name in self._pairs(ipu_state) if moments else ():
            written[name] = torch.empty_like(ipu_state[name]).copy_(moments[key] * self._scale)
        return written

    def _pairs(self, ipu_state: Mapping[str, Tensor]) -> Iterator[tuple[str, str]]:
        """Each moment that the device holds: the State's key for it, and the device's name."""
        keys = {self._device_name(key): key for key in self.shapes}
        for name in ipu_state:
            if name in keys:
                yield keys[name], name
            elif name.startswith("Accl"):
                raise RuntimeError(f"the SDK holds optimiser state {name}, which fits no parameter")

    def _device_name(self, key: str) -> str:
        moment, _, parameter = key.partition("/")
        return f"{_MOMENT_PREFIXES[moment]}___{self._names[parameter]}"
