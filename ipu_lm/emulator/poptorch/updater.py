"""The optimiser on the device: PopART's arithmetic, state tensors and scalar streams."""

from __future__ import annotations

import math
from typing import Any, Dict

import torch

from .errors import logger, refusal
from .hyperparameters import Group, OptimizerSpec
from .optim import trust_ratio
from .precision import Rounding
from .scalars import derive_scalars, has_velocity

Tensors = Dict[str, torch.Tensor]


class Updater:
    """Updates `weights`, a table that it shares with the executable.

    `group_of` gives each trained weight's group, or None for the optimiser's defaults.
    """

    def __init__(
        self,
        spec: OptimizerSpec,
        weights: Tensors,
        group_of: dict[str, int | None],
        loss_dtype: torch.dtype,
        divisor: int,
        rounding: Rounding,
    ) -> None:
        self.spec = spec
        self._weights, self._group_of = weights, group_of
        self._divisor, self._round = divisor, rounding
        self._loss_scale_key = f"lossScaling_FLOAT{'16' if loss_dtype == torch.float16 else ''}"
        self._loss_dtype = loss_dtype
        self._state = self._zero_state()
        # Variable scalars wait in host buffers, and reach the device only on `send_scalars`.
        self._buffers: dict[str, float] = {}
        self._scalars: dict[str, float] = {}
        self.replace(spec)

    @property
    def loss_scale(self) -> float:
        return self._scalars[self._loss_scale_key]

    def replace(self, spec: OptimizerSpec) -> None:
        """Take new values for the variable hyperparameters."""
        self.spec.check_replacement(spec)
        self.spec = spec
        scalars = {self._loss_scale_key: spec.defaults["loss_scaling"]}
        for name in self._group_of:
            derived = derive_scalars(spec.algorithm.name, self._group(name), self._divisor)
            scalars.update((self._key(kind, name), scalar) for kind, scalar in derived.items())
        self._buffers = {key: value for key, (value, constant) in scalars.items() if not constant}
        self._scalars = {key: value for key, (value, _) in scalars.items()}

    def send_scalars(self) -> None:
        self._scalars.update(self._buffers)

    def _group(self, name: str) -> Group:
        index = self._group_of[name]
        return self.spec.defaults if index is None else self.spec.groups[index]

    def _key(self, kind: str, name: str) -> str:
        owner = "default___" if self._group_of[name] is None else f"specific___{name}"
        return f"{kind}___{owner}"

    def _scalar(self, kind: str, name: str) -> float:
        return self._scalars[self._key(kind, name)]

    # State in and out

    def _zero_state(self) -> Tensors:
        algorithm, state = self.spec.algorithm, {}
        for name in self._group_of:
            for order, dtype in self._accumulators(self._group(name)).items():
                state[f"Accl{order}___{name}"] = torch.zeros(self._weights[name].shape, dtype=dtype)
            if algorithm.bias_correction:
                state[f"Step___{name}"] = torch.zeros(())
        return state

    def _accumulators(self, group: Group) -> dict[int, torch.dtype]:
        name, dtypes = self.spec.algorithm.name, self.spec.algorithm.moment_types
        wanted = [True, True]
        if name == "SGD":
            wanted = [has_velocity(group)]
        elif name == "RMSprop":
            wanted = [True, bool(group["centered"].value), has_velocity(group)]
        orders = enumerate((*dtypes, torch.float32), 1)
        return {order: dtype for (order, dtype), kept in zip(orders, wanted) if kept}

    def read_state(self) -> dict[str, Tensors]:
        dtypes = {self._loss_scale_key: self._loss_dtype}
        return {
            "ipu_state": {key: tensor.clone() for key, tensor in self._state.items()},
            "ipu_param": {
                key: torch.tensor(value, dtype=dtypes.get(key, torch.float32))
                for key, value in self._buffers.items()
            },
        }

    def write_state(self, state: dict[str, Any]) -> None:
        given, scalars = state["ipu_state"], state["ipu_param"]
        missing = sorted(self._state.keys() - given.keys())
        unknown = sorted(given.keys() - self._state.keys())
        if missing and unknown:
            raise refusal(
                f"ipu_state has {unknown[0]}, which this model lacks, but no {missing[0]}."
            )
        if missing:
            logger.warning("ipu_state lacks %s, so they keep their values.", missing)
        for key in self._state.keys() & given.keys():
            _check_layout(key, given[key], self._state[key])
            self._state[key] = given[key].detach().clone()
        self._buffers.update((k, float(scalars[k])) for k in self._buffers.keys() & scalars.keys())

    # One update

    def apply(self, gradients: Tensors) -> None:
        """Update from gradients that are summed over the step and still carry the loss scale."""
        if self.spec.algorithm.name == "SGD":
            self._apply_sgd(gradients)
        elif self.spec.algorithm.name == "RMSprop":
            for name, gradient in gradients.items():
                self._apply_rmsprop(name, gradient)
        else:
            unscaled = {name: self._unscale(name, scaled) for name, scaled in gradients.items()}
            for name, gradient in self._clip(unscaled).items():
                self._apply_adam(name, gradient)

    def _clip(self, tensors: Tensors) -> Tensors:
        """Return the tensors in float32, with a global norm of at most max_grad_norm."""
        limit = self.spec.algorithm.max_grad_norm
        wide = {name: tensor.float() for name, tensor in tensors.items()}
        if math.isinf(limit) or not tensors:
            return wide
        # The squared norm has the gradients' type, so in float16 it can overflow.
        dtype = next(iter(tensors.values())).dtype
        squares = torch.stack([tensor.square().sum() for tensor in wide.values()])
        norm = squares.sum().to(dtype).float().sqrt()
        factor = limit / norm.clamp(min=limit)
        return {name: tensor * factor for name, tensor in wide.items()}

    def _keep(self, key: str, value: torch.Tensor) -> torch.Tensor:
        self._state[key] = self._round(value, self._state[key].dtype)
        return self._state[key].float()

    def _average(self, key: str, decay: float, sample: torch.Tensor) -> torch.Tensor:
        return self._keep(key, decay * self._state[key].float() + (1 - decay) * sample)

    def _weight(self, name: str) -> torch.Tensor:
        return self._weights[name].float()

    def _set_weight(self, name: str, value: torch.Tensor) -> None:
        self._weights[name] = self._round(value, self._weights[name].dtype)

    def _unscale(self, name: str, gradient: torch.Tensor) -> torch.Tensor:
        algorithm = self.spec.algorithm
        half = torch.float16
        widened = algorithm.accum_type == half and half not in algorithm.moment_types
        unscaled = gradient.float() * self._scalar("adamGradientScaling", name)
        if algorithm.name == "Adam":
            unscaled += self._scalar("weightDecay", name) * self._weight(name)
        return unscaled if widened else self._round(unscaled, gradient.dtype)

    def _apply_adam(self, name: str, gradient: torch.Tensor) -> None:
        algorithm, weight = self.spec.algorithm, self._weight(name)
        if algorithm.bias_correction:
            self._state[f"Step___{name}"] += 1
        moments = []
        for order, sample in ((1, gradient), (2, gradient.square())):
            beta = self._scalar(f"adamBeta{order}", name)
            moment = self._average(f"Accl{order}___{name}", beta, sample)
            if algorithm.bias_correction:
                moment = moment / (1 - beta ** float(self._state[f"Step___{name}"]))
            moments.append(moment)
        update = moments[0] / (moments[1].sqrt() + self._scalar("adamEps", name))
        if algorithm.name != "Adam":
            update += self._scalar("weightDecay", name) * weight
        rate = self._scalar("learningRate", name)
        if algorithm.name == "LAMB":
            rate *= trust_ratio(weight, update, self._scalar("maxWeightNorm", name))
        self._set_weight(name, weight - rate * update)

    def _apply_rmsprop(self, name: str, scaled: torch.Tensor) -> None:
        group, weight = self._group(name), self._weight(name)
        gradient = scaled.float() * self._scalar("adaptiveGradientScaling", name)
        gradient += self._scalar("weightDecay", name) * weight
        alpha = self._scalar("adaptiveAlpha", name)
        variance = self._average(f"Accl1___{name}", alpha, gradient.square())
        if group["centered"].value:
            variance = variance - self._average(f"Accl2___{name}", alpha, gradient).square()
        update = gradient / (variance.sqrt() + self._scalar("adaptiveEps", name))
        if has_velocity(group):
            key, momentum = f"Accl3___{name}", self._scalar("adaptiveMomentum", name)
            update = self._keep(key, momentum * self._state[key] + update)
        self._set_weight(name, weight - self._scalar("learningRate", name) * update)

    def _apply_sgd(self, gradients: Tensors) -> None:
        # PopART clips what the final step reads: for SGD that is still multiplied by the loss
        # scale, and with momentum it is the velocity.
        directions = {
            name: self._velocity(name, gradient) if has_velocity(self._group(name)) else gradient
            for name, gradient in gradients.items()
        }
        for name, direction in self._clip(directions).items():
            weight = self._weight(name)
            if has_velocity(self._group(name)):
                rate = self._scalar("scaledLearningRate2", name)
            else:
                rate = self._scalar("scaledLearningRate0", name)
                weight = weight * self._in_weights_type("weightDecayScaleFactor0", name)
            self._set_weight(name, weight - rate * direction)

    def _in_weights_type(self, key: str, name: str) -> float:
        """PopART holds SGD's momentum and decay factor in the type of the weight."""
        return float(torch.tensor(self._scalar(key, name)).to(self._weights[name].dtype))

    def _velocity(self, name: str, gradient: torch.Tensor) -> torch.Tensor:
        key, momentum = f"Accl1___{name}", self._in_weights_type("scaledMomentum2", name)
        push = self._scalar("dampeningScaleFactor2", name) * gradient.float()
        push += self._scalar("scaledWeightDecay1", name) * self._weight(name)
        velocity = self._keep(key, momentum * self._state[key].float() + push)
        return push + momentum * velocity if self._group(name)["nesterov"].value else velocity


def _check_layout(key: str, given: torch.Tensor, wanted: torch.Tensor) -> None:
    if (given.shape, given.dtype) != (wanted.shape, wanted.dtype) or not given.is_contiguous():
        raise refusal(
            f"ipu_state[{key!r}] must be a contiguous {wanted.dtype} tensor of shape "
            f"{tuple(wanted.shape)}, not {given.dtype} of shape {tuple(given.shape)} with strides "
            f"{given.stride()}. The SDK copies its bytes without looking."
        )
