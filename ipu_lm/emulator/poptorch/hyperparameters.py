"""Reads an optimiser object into plain data. Its Python `step` never runs on an IPU."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass
from typing import Any, Dict, NamedTuple

import torch

from . import optim
from .errors import located, not_emulated, refusal, require


class Hyperparameter(NamedTuple):
    value: float
    constant: bool


Group = Dict[str, Hyperparameter]


class Algorithm(NamedTuple):
    """What is compiled in, whatever is marked variable."""

    name: str
    bias_correction: bool
    max_grad_norm: float
    accum_type: torch.dtype
    moment_types: tuple[torch.dtype, ...]


@dataclass
class OptimizerSpec:
    algorithm: Algorithm
    # For weights that are in no group: PopART trains those too.
    defaults: Group
    groups: list[Group]

    def compiled_in(self) -> dict[str, Any]:
        """Return everything that a later optimiser has to repeat, by name."""
        fixed = {**self.algorithm._asdict(), "number of groups": len(self.groups)}
        for label, group in [("the defaults", self.defaults), *enumerate(self.groups)]:
            where = label if isinstance(label, str) else f"group {label}"
            for name, (value, constant) in group.items():
                fixed[f"{name} of {where}"] = value if constant else "variable"
        return fixed

    def check_replacement(self, new: OptimizerSpec) -> None:
        wanted = new.compiled_in()
        for name, value in self.compiled_in().items():
            if wanted.get(name) != value:
                raise refusal(
                    f"The optimiser's {name} was compiled as {value} and cannot become "
                    f"{wanted.get(name)}. A hyperparameter can change only if it was passed to "
                    "the constructor, or marked with variable_attrs.markAsVariable beforehand."
                )


_ADAM = ("lr", "betas", "eps", "weight_decay")
_GROUP_KEYS = {
    "SGD": ("lr", "momentum", "dampening", "weight_decay", "nesterov"),
    "RMSprop": ("lr", "alpha", "eps", "weight_decay", "momentum", "centered"),
    "Adam": _ADAM,
    "AdamW": _ADAM,
    "LAMB": (*_ADAM, "max_weight_norm"),
}


def read_optimizer(optimizer: Any) -> OptimizerSpec:
    def setting(name: str) -> Any:
        return getattr(optimizer, name, optim.IPU_DEFAULTS[name])

    name = _algorithm_name(optimizer)
    for variant in ("use_combined_accum", "use_tf_variant"):
        if setting(variant):
            raise not_emulated(f"{name} with {variant}")
    if len({group.get("centered") for group in optimizer.param_groups}) > 1:
        raise AssertionError(located("RMSprop must be centered in every group, or in none."))
    if math.isnan(setting("max_grad_norm")):
        raise refusal("max_grad_norm cannot be NaN.")
    moments = ["velocity"] if name == "SGD" else ["first_order_momentum", "second_order_momentum"]
    algorithm = Algorithm(
        name,
        # PopTorch 3.4 takes bias_correction=False for AdamW, and then corrects all the same.
        bias_correction=setting("bias_correction") if name == "LAMB" else "Adam" in name,
        max_grad_norm=math.inf if name in ("LAMB", "RMSprop") else setting("max_grad_norm"),
        accum_type=setting("accum_type"),
        moment_types=tuple(setting(f"{moment}_accum_type") for moment in moments),
    )
    defaults, *groups = (
        _read_group({**values, "loss_scaling": setting("loss_scaling")}, name, optimizer)
        for values in (optimizer.defaults, *optimizer.param_groups)
    )
    return OptimizerSpec(algorithm, defaults, groups)


def _algorithm_name(optimizer: Any) -> str:
    # AdamW comes first because a current torch derives it from Adam.
    kinds = (torch.optim.AdamW, torch.optim.Adam, torch.optim.SGD, torch.optim.RMSprop, optim.LAMB)
    for kind in kinds:
        if isinstance(optimizer, kind):
            return kind.__name__
    raise AssertionError(
        located(f"An IPU runs SGD, Adam, AdamW, RMSprop or LAMB, not {type(optimizer).__name__}.")
    )


def _read_group(values: dict[str, Any], algorithm: str, optimizer: Any) -> Group:
    if values.get("amsgrad"):
        raise ValueError(located("An IPU cannot run Adam with amsgrad."))
    if values.get("maximize"):
        raise refusal("PopTorch would ignore maximize=True and minimise. Negate the loss.")
    marks = getattr(optimizer, "variable_attrs", None)
    group = {}
    for key in (*_GROUP_KEYS[algorithm], "loss_scaling"):
        value = values.get(key)
        constant = marks.isConstant(key) if marks else _torch_constant(key, value, algorithm)
        constant = constant or key == "centered"
        if key == "betas":
            require(isinstance(value, tuple) and len(value) == 2, "betas must be a tuple of two.")
        parts = dict(zip(("beta1", "beta2"), values[key])) if key == "betas" else {key: value}
        for name, number in parts.items():
            require(isinstance(number, numbers.Real), f"{name} must be a number, not {number!r}.")
            group[name] = Hyperparameter(float(number), constant)  # type: ignore[arg-type]
    return group


def _torch_constant(key: str, value: Any, algorithm: str) -> bool:
    """For a torch optimiser, PopTorch takes a value left at its default to be constant."""
    if key in ("alpha", "betas", "nesterov"):
        return True
    defaults = {"momentum": 0, "dampening": 0, "eps": 1e-8, "loss_scaling": 1}
    defaults["weight_decay"] = 1e-2 if algorithm == "AdamW" else 0
    return key in defaults and value == defaults[key]
