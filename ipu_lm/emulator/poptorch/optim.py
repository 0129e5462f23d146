"""`poptorch.optim`: optimisers that describe an update for the IPU, and carry its state.

An argument that is passed becomes a variable attribute, which `setOptimizer` may change later.
One that is left out is compiled in as a constant.
"""

from __future__ import annotations

from typing import Any, Callable, Iterable

import torch

from .errors import located, module_getattr, not_emulated, require

__getattr__ = module_getattr("poptorch.optim")

_ADAM_TYPES = ("accum_type", "first_order_momentum_accum_type", "second_order_momentum_accum_type")
# The arguments that torch does not have, with their defaults.
IPU_DEFAULTS: dict[str, Any] = {
    **dict.fromkeys((*_ADAM_TYPES, "velocity_accum_type"), torch.float32),
    "loss_scaling": 1.0,
    "max_grad_norm": float("inf"),
    "bias_correction": True,
    "use_combined_accum": False,
    "use_tf_variant": False,
}


class VariableAttributes:
    """Which hyperparameters may change after the model is compiled."""

    def __init__(self, variable_attributes: list[str], allowed_attributes: list[str]) -> None:
        self._variable_attributes = set(variable_attributes)
        self._allowed_attributes = allowed_attributes

    def isConstant(self, attr: str) -> bool:
        return attr not in self._variable_attributes

    def markAsConstant(self, attr: str) -> None:
        self._variable_attributes.discard(self._known(attr))

    def markAsVariable(self, attr: str) -> None:
        self._variable_attributes.add(self._known(attr))

    def _known(self, attr: str) -> str:
        require(
            attr in self._allowed_attributes, f"{attr} is not one of {self._allowed_attributes}."
        )
        return attr


class Optimizer:
    """Adds the device's state, as `ipu_state` and `ipu_param`, to a torch optimiser's."""

    def __init__(self) -> None:
        self._device_state: dict[str, Any] = {"ipu_state": None, "ipu_param": None}
        # Set by the model that trains with this optimiser.
        self._fetch_device_state: Callable[[], None] | None = None
        self.ipu_state_is_dirty = False
        self.host_state_is_dirty = False

    def _construct(self: Any, torch_init: Callable[..., None], arguments: dict[str, Any]) -> None:
        """Share out a subclass's constructor arguments between torch and the IPU."""
        given = {name: v for name, v in arguments.items() if v is not None and name != "self"}
        Optimizer.__init__(self)
        torch_init(self, **{name: v for name, v in given.items() if name not in IPU_DEFAULTS})
        for name in arguments.keys() & IPU_DEFAULTS.keys():
            value = given.get(name, IPU_DEFAULTS[name])
            if name.endswith("accum_type"):
                require(value in (torch.float16, torch.float32), f"{name} cannot be {value}.")
            setattr(self, name, value)
        self.variable_attrs = VariableAttributes(list(given), [*self.defaults, "loss_scaling"])

    def has_state(self) -> bool:
        return all(part is not None for part in self._device_state.values())

    def get_state_dict(self: Any) -> dict[str, Any]:
        return {**self._device_state, **torch.optim.Optimizer.state_dict(self)}

    def set_state_dict(self, state: dict[str, Any]) -> None:
        if not state or not self._device_state.keys() <= state.keys():
            raise RuntimeError(
                located("This is no poptorch.optim state: it needs ipu_state and ipu_param.")
            )
        self._device_state = {key: state[key] for key in self._device_state}
        self.ipu_state_is_dirty, self.host_state_is_dirty = True, False

    def state_dict(self) -> dict[str, Any]:
        if self._fetch_device_state:
            self._fetch_device_state()
        return self.get_state_dict()

    def load_state_dict(self: Any, state: dict[str, Any]) -> None:
        torch.optim.Optimizer.load_state_dict(self, state)
        self.set_state_dict(state)

    def __getstate__(self) -> dict[str, Any]:
        # A rate scheduler leaves a wrapped `step` here, which cannot be pickled.
        public = {k: v for k, v in vars(self).items() if not k.startswith("_") and k != "step"}
        return {
            **public,
            "_device_state": self._device_state,
            "_fetch_device_state": None,
            "ipu_state_is_dirty": self.has_state(),
            "host_state_is_dirty": False,
        }


class SGD(Optimizer, torch.optim.SGD):
    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        momentum: float | None = None,
        dampening: float | None = None,
        weight_decay: float | None = None,
        nesterov: bool | None = None,
        maximize: bool | None = None,
        foreach: bool | None = None,
        differentiable: bool | None = None,
        loss_scaling: float | None = None,
        velocity_scaling: float | None = None,
        use_combined_accum: bool | None = None,
        accum_type: torch.dtype | None = None,
        velocity_accum_type: torch.dtype | None = None,
        max_grad_norm: float | None = None,
    ) -> None:
        if velocity_scaling is not None:
            raise not_emulated("SGD's velocity_scaling")
        self._construct(torch.optim.SGD.__init__, locals())


class Adam(Optimizer, torch.optim.Adam):
    def __init__(
        self,
        params: Iterable[Any],
        lr: float | None = None,
        betas: tuple[float, float] | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        amsgrad: bool | None = None,
        foreach: bool | None = None,
        maximize: bool | None = None,
        capturable: bool | None = None,
        differentiable: bool | None = None,
        fused: bool | None = None,
        loss_scaling: float | None = None,
        accum_type: torch.dtype | None = None,
        first_order_momentum_accum_type: torch.dtype | None = None,
        second_order_momentum_accum_type: torch.dtype | None = None,
        max_grad_norm: float | None = None,
    ) -> None:
        self._construct(torch.optim.Adam.__init__, locals())


class AdamW(Optimizer, torch.optim.AdamW):
    def __init__(
        self,
        params: Iterable[Any],
        lr: float | None = None,
        betas: tuple[float, float] | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        amsgrad: bool | None = None,
        maximize: bool | None = None,
        foreach: bool | None = None,
        capturable: bool | None = None,
        differentiable: bool | None = None,
        fused: bool | None = None,
        loss_scaling: float | None = None,
        bias_correction: bool | None = None,
        accum_type: torch.dtype | None = None,
        first_order_momentum_accum_type: torch.dtype | None = None,
        second_order_momentum_accum_type: torch.dtype | None = None,
        max_grad_norm: float | None = None,
    ) -> None:
        self._construct(torch.optim.AdamW.__init__, locals())


class RMSprop(Optimizer, torch.optim.RMSprop):
    def __init__(
        self,
        params: Iterable[Any],
        lr: float | None = None,
        alpha: float | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        momentum: float | None = None,
        centered: bool | None = None,
        foreach: bool | None = None,
        maximize: bool | None = None,
        differentiable: bool | None = None,
        loss_scaling: float | None = None,
        accum_type: torch.dtype | None = None,
        first_order_momentum_accum_type: torch.dtype | None = None,
        second_order_momentum_accum_type: torch.dtype | None = None,
        use_tf_variant: bool | None = None,
    ) -> None:
        self._construct(torch.optim.RMSprop.__init__, locals())


class LAMB(Optimizer, torch.optim.Optimizer):
    """Adam with each weight's step scaled by its norm over the update's norm."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | None = None,
        betas: tuple[float, float] | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        bias_correction: bool | None = None,
        loss_scaling: float | None = None,
        max_weight_norm: float | None = None,
        accum_type: torch.dtype | None = None,
        first_order_momentum_accum_type: torch.dtype | None = None,
        second_order_momentum_accum_type: torch.dtype | None = None,
    ) -> None:
        self._construct(LAMB._init_groups, locals())
        self.max_weight_norm = self.defaults["max_weight_norm"]

    def _init_groups(self, params: Iterable[Any], **given: Any) -> None:
        defaults = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 1e-2}
        defaults["max_weight_norm"] = 65500.0
        torch.optim.Optimizer.__init__(self, params, {**defaults, **given})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Update the weights on the host."""
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._step_weight(weight, group)
        return loss

    def _step_weight(self, weight: Any, group: dict[str, Any]) -> None:
        state, moments = self.state[weight], []
        state["step"] = state.get("step", 0) + 1
        for power, (key, beta) in enumerate(zip(("exp_avg", "exp_avg_sq"), group["betas"]), 1):
            state[key] = beta * state.get(key, 0.0) + (1 - beta) * weight.grad**power
            corrected = self.bias_correction  # type: ignore[attr-defined]
            moments.append(state[key] / (1 - beta ** state["step"] if corrected else 1))
        update = moments[0] / (moments[1].sqrt() + group["eps"]) + group["weight_decay"] * weight
        weight -= group["lr"] * trust_ratio(weight, update, self.max_weight_norm) * update


def trust_ratio(weight: torch.Tensor, update: torch.Tensor, max_weight_norm: float) -> float:
    weight_norm, update_norm = min(float(weight.norm()), max_weight_norm), float(update.norm())
    return weight_norm / update_norm if weight_norm and update_norm else 1.0
