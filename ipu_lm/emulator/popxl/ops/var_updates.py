"""The building blocks of optimisers. A number is compiled in; a tensor can vary."""

from __future__ import annotations

import math
from typing import Any

import torch

from ...unsupported import missing_names
from .._engine.op import Kernel, compute, update
from ..dtypes import float16
from ..errors import refusal
from ..tensor import Tensor
from ._rules import (
    Factor,
    axis_of,
    check_floats,
    check_indices,
    check_same_dtype,
    check_same_shape,
    check_summands,
    with_factors,
)
from .indexing import checked
from .scaled_add import weighted_sum as _weighted_sum


def _to_half(number: float) -> float:
    return torch.tensor(number).half().item()


def _accumulate(kind: str, formula: Kernel, t: Tensor, X: Tensor, f: Factor) -> Tensor:
    check_summands(kind, t, X)
    return update(kind, *with_factors(kind, formula, [t, X], [f]))


def accumulate_(t: Tensor, X: Tensor, f: Factor | None = None) -> Tensor:
    """t += f * X"""

    def formula(total: torch.Tensor, x: torch.Tensor, k: float) -> torch.Tensor:
        # What ops.init makes is one zero, repeated. The first term then needs no copy.
        fresh = total.numel() > 1 and not any(total.stride()) and not total.view(-1)[0]
        return x if fresh and k == 1 and x.dtype == total.dtype else total.add(x, alpha=k)

    return _accumulate("accumulate_", formula, t, X, 1.0 if f is None else f)


def accumulate_square_(t: Tensor, X: Tensor, f: Factor = 1.0) -> Tensor:
    """t += f * X**2"""
    return _accumulate("accumulate_square_", lambda a, x, k: a.add(x * x, alpha=k), t, X, f)


def accumulate_mean_(t: Tensor, X: Tensor, step: Factor) -> Tensor:
    """Turn a mean of `step` terms into one that includes X."""

    def formula(mean: torch.Tensor, x: torch.Tensor, count: float) -> torch.Tensor:
        return _weighted_sum(mean, x, count / (count + 1), 1 / (count + 1))

    check_floats("accumulate_mean_", t)
    return _accumulate("accumulate_mean_", formula, t, X, step)


def accumulate_moving_average_(t: Tensor, X: Tensor, f: Factor) -> Tensor:
    """t = f * t + (1 - f) * X"""
    is_half = t.dtype is float16

    def formula(average: torch.Tensor, x: torch.Tensor, k: float) -> torch.Tensor:
        if is_half:  # The SDK narrows the sample and both factors first.
            return _weighted_sum(average, x.half().float(), _to_half(k), _to_half(1 - k))
        return _weighted_sum(average, x, k, 1 - k)

    return _accumulate("accumulate_moving_average_", formula, t, X, f)


def accumulate_moving_average_square_(t: Tensor, X: Tensor, f: Factor) -> Tensor:
    """t = f * t + (1 - f) * X**2"""
    kind = "accumulate_moving_average_square_"
    return _accumulate(kind, lambda a, x, k: _weighted_sum(a, x * x, k, 1 - k), t, X, f)


def accumulator_scale_(t: Tensor, f: Factor) -> Tensor:
    """t *= f. Only a compiled-in zero also clears NaN and infinity."""
    if not isinstance(f, Tensor) and f == 0:
        return update("accumulator_zero_", torch.zeros_like, [t])
    check_floats("accumulator_scale_", t)
    return update("accumulator_scale_", *with_factors("accumulator_scale_", torch.mul, [t], [f]))


def accumulator_zero_(t: Tensor) -> Tensor:
    return accumulator_scale_(t, 0.0)


def sparse_accumulate_(
    t: Tensor,
    X: Tensor,
    indices: Tensor,
    axis: int = 0,
    f: Factor | None = None,
    W: Tensor | None = None,
) -> Tensor:
    """Add f * X to the slices of t that a gather would take. W only suggests a layout."""
    kind = "sparse_accumulate_"
    check_floats(kind, t, X, *([] if W is None else [W]))
    check_indices(kind, indices)
    dim = axis_of(t, axis)
    before, after = t.shape[:dim], t.shape[dim + 1 :]
    if X.shape != (*before, *indices.shape, *after):
        raise refusal(f"{X} is not shaped like a gather of {t} at {indices}.")

    def formula(table: torch.Tensor, x: torch.Tensor, at: torch.Tensor, k: float) -> torch.Tensor:
        rows = checked(at.reshape(-1), table.shape[dim])
        return table.index_add(dim, rows, x.reshape(*before, -1, *after), alpha=k)

    return update(kind, *with_factors(kind, formula, [t, X, indices], [1.0 if f is None else f]))


def copy_var_update_(t: Tensor, X: Tensor) -> Tensor:
    check_same_dtype("copy_var_update_", t, X)
    if t.nelms != X.nelms:
        raise refusal(f"Cannot copy {X} into {t}.")
    return update("copy_var_update_", lambda old, new: new.reshape(old.shape), [t, X])


def _updater(
    kind: str,
    moments: tuple[Tensor, Tensor],
    weight: Tensor | None,
    time_step: Tensor | None,
    weight_decay: Factor | None,
    betas: tuple[Factor | None, Factor | None],
    epsilon: Factor,
) -> Tensor:
    decays = isinstance(weight_decay, Tensor) or bool(weight_decay)
    if decays and weight is None:
        raise refusal("Weight decay needs the weight.", ValueError)
    tensors = [*moments, *([weight] if decays and weight is not None else [])]
    check_floats(kind, *tensors)
    check_same_shape(kind, *tensors)
    spec = tensors[2 if decays else 0].spec
    if time_step is not None:
        if betas[0] is None or betas[1] is None:
            raise refusal("Bias correction needs beta1 and beta2.", ValueError)
        tensors.append(update(f"{kind} (time_step += 1)", lambda step: step + 1, [time_step]))
    corrected, half_mean = time_step is not None, moments[0].dtype is float16

    def formula(m: torch.Tensor, v: torch.Tensor, *rest: Any) -> torch.Tensor:
        *others, decay, beta1, beta2, eps = rest
        step = others[-1].item() if corrected else math.inf
        scale = v if kind == "adamax_updater" else (v / (1 - beta2**step)).sqrt_()
        if half_mean:  # The SDK corrects the first moment in that moment's own type.
            mean = (m / _to_half(1 - beta1**step)).half().float()
        else:
            mean = m / (1 - beta1**step)
        term = mean.div_(scale + eps)
        return term.add_(others[0], alpha=decay) if decays else term

    given = (weight_decay, *(betas if corrected else (None, None)), epsilon)
    factors = [0.0 if factor is None else factor for factor in given]
    return compute(kind, *with_factors(kind, formula, tensors, factors), spec)


def adam_updater(
    acc_first_order: Tensor,
    acc_second_order: Tensor,
    weight: Tensor | None = None,
    time_step: Tensor | None = None,
    weight_decay: Factor | None = None,
    beta1: Factor | None = None,
    beta2: Factor | None = None,
    epsilon: Factor = 1e-07,
) -> Tensor:
    """Return m / (sqrt(v) + epsilon) + weight_decay * weight, changing neither.

    A `time_step` turns on bias correction, and is first incremented in place.
    """
    moments, betas = (acc_first_order, acc_second_order), (beta1, beta2)
    return _updater("adam_updater", moments, weight, time_step, weight_decay, betas, epsilon)


lamb_updater = adam_updater  # LAMB differs only later, in adam_var_update.


def adamax_updater(
    acc_first_order: Tensor,
    acc_second_order: Tensor,
    weight: Tensor | None = None,
    time_step: Tensor | None = None,
    weight_decay: Factor | None = None,
    beta1: Factor = 0.9,
    epsilon: Factor = 1e-07,
) -> Tensor:
    if time_step is None:
        raise refusal("AdaMax needs a time_step.", ValueError)
    moments = (acc_first_order, acc_second_order)
    return _updater("adamax_updater", moments, weight, time_step, weight_decay, (beta1, 0), epsilon)


def adam_var_update(
    t: Tensor,
    x: Tensor,
    r1: Tensor,
    r2: Tensor,
    learning_rate: Factor | None = None,
    max_weight_norm: Factor | None = None,
) -> Tensor:
    """t -= rate * trust ratio * x, in place. r1 and r2 are the squared norms of t and x."""
    check_floats("adam_var_update", t, x, r1, r2)
    check_same_shape("adam_var_update", t, x)
    if learning_rate is None or max_weight_norm is None or max_weight_norm == 0:
        raise refusal("adam_var_update needs a learning_rate and a max_weight_norm other than 0.")

    def formula(w: torch.Tensor, step: torch.Tensor, *numbers: float) -> torch.Tensor:
        w_squared, step_squared, rate, limit = numbers
        if w_squared and step_squared and limit:
            rate *= min(math.sqrt(w_squared), limit) / math.sqrt(step_squared)
        return w.add(step, alpha=-rate)

    factors = [r1, r2, learning_rate, max_weight_norm]
    return update("adam_var_update", *with_factors("adam_var_update", formula, [t, x], factors))


__getattr__ = missing_names("popxl.ops.var_updates")
