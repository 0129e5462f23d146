"""Elementwise arithmetic. Nothing is promoted: operands must already share a dtype."""

from __future__ import annotations

import functools
import math
from typing import Sequence

import numpy as np
import torch

from .. import dtypes
from .._engine.op import Gradient, Kernel, compute, update
from .._engine.values import Fault, carrier
from ..errors import refusal
from ..tensor import Tensor, TensorLike, TensorSpec, constant
from ._rules import (
    OUTPUT,
    PASS_THROUGH,
    broadcast,
    check_operands,
    check_same_dtype,
    float_map,
    float_map_,
)

_ZERO = Gradient(torch.zeros_like)


def _numeric_spec(kind: str, *tensors: Tensor) -> TensorSpec:
    check_same_dtype(kind, *tensors)
    if tensors[0].dtype is dtypes.bool:
        raise refusal(f"{kind} needs numbers, not {tensors[0]}: cast it.")
    return broadcast(kind, tensors, tensors[0].dtype)


def _numeric(
    kind: str, kernel: Kernel, tensors: Sequence[Tensor], gradients: Sequence[Gradient | None]
) -> Tensor:
    return compute(kind, kernel, tensors, _numeric_spec(kind, *tensors), gradients)


def add(lhs: Tensor, rhs: Tensor) -> Tensor:
    return _numeric("add", torch.add, [lhs, rhs], [PASS_THROUGH, PASS_THROUGH])


def add_(lhs: Tensor, rhs: Tensor) -> Tensor:
    if _numeric_spec("add_", lhs, rhs).shape != lhs.shape:
        raise refusal(f"The sum of {lhs} and {rhs} does not fit in the first.")
    return update("add_", torch.add, [lhs, rhs])


def sub(lhs: Tensor, rhs: Tensor) -> Tensor:
    return _numeric("sub", torch.sub, [lhs, rhs], [PASS_THROUGH, Gradient(torch.neg)])


def mul(lhs: Tensor, rhs: Tensor) -> Tensor:
    check_operands(lhs, rhs)
    gradients = [Gradient(torch.mul, (rhs,)), Gradient(torch.mul, (lhs,))]
    for half, scalar in ((lhs, rhs), (rhs, lhs)):
        if half.dtype is dtypes.float16 and scalar.dtype is dtypes.float32 and scalar.nelms == 1:
            spec = broadcast("mul", [lhs, rhs], dtypes.float16)
            return compute("mul", torch.mul, [lhs, rhs], spec, gradients)
    return _numeric("mul", torch.mul, [lhs, rhs], gradients)


def _check_divisor(divisor: torch.Tensor) -> torch.Tensor:
    if not divisor.is_floating_point() and not divisor.all():
        raise Fault("Integer division by zero.")
    return divisor


def div(lhs: Tensor, rhs: Tensor) -> Tensor:
    def divide(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        mode = None if a.is_floating_point() else "trunc"
        return torch.div(a, _check_divisor(b), rounding_mode=mode)

    def by_divisor(grad: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        """The SDK stores both products, so in float16 a divisor of 256 overflows."""
        product, square = (x.to(lhs.dtype.as_torch()).to(x.dtype) for x in (grad * a, b * b))
        return -product / square

    gradients = [Gradient(divide, (rhs,)), Gradient(by_divisor, (lhs, rhs))]
    return _numeric("div", divide, [lhs, rhs], gradients)


def fmod(lhs: Tensor, rhs: Tensor) -> Tensor:
    return _numeric(
        "fmod", lambda a, b: torch.fmod(a, _check_divisor(b)), [lhs, rhs], [PASS_THROUGH, None]
    )


def pow(t: Tensor, e: TensorLike) -> Tensor:
    """A bare exponent becomes int32 or float32 whatever the base, and must then match it."""
    exponent = e if isinstance(e, Tensor) else constant(e)

    def by_base(grad: torch.Tensor, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return (grad * y * x ** (y - 1)).masked_fill(y == 0, 0)

    def by_exponent(grad: torch.Tensor, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return grad * (x**y * x.log()).masked_fill((x == 0) & (y >= 0), 0)

    gradients = [Gradient(by_base, (t, exponent)), Gradient(by_exponent, (t, exponent))]
    return _numeric("pow", torch.pow, [t, exponent], gradients)


def maximum(*ts: Tensor) -> Tensor:
    gradients = [Gradient(lambda grad, x, out: grad * (x == out), (t, OUTPUT)) for t in ts]
    return _numeric("maximum", lambda *xs: functools.reduce(torch.maximum, xs), ts, gradients)


def negate(t: Tensor) -> Tensor:
    return _numeric("negate", torch.neg, [t], [Gradient(torch.neg)])


def abs(t: Tensor) -> Tensor:
    return _numeric("abs", torch.abs, [t], [Gradient(lambda grad, x: grad * x.sign(), (t,))])


def sign(t: Tensor) -> Tensor:
    return _numeric("sign", torch.sign, [t], [_ZERO])


def floor(t: Tensor) -> Tensor:
    return float_map("floor", torch.floor, t, _ZERO)


def ceil(t: Tensor) -> Tensor:
    return float_map("ceil", torch.ceil, t, _ZERO)


def exp(t: Tensor) -> Tensor:
    return float_map("exp", torch.exp, t, Gradient(torch.mul, (OUTPUT,)))


def exp_(t: Tensor) -> Tensor:
    return float_map_("exp_", torch.exp, t)


def log(t: Tensor) -> Tensor:
    return float_map("log", torch.log, t, Gradient(torch.div, (t,)))


def log2(t: Tensor) -> Tensor:
    return log(t) / math.log(2)


def _square_root(x: torch.Tensor) -> torch.Tensor:
    """torch's is many times slower on zeros, which fill the moments of an embedding."""
    with np.errstate(invalid="ignore"):
        return torch.as_tensor(np.sqrt(x.numpy()))


def sqrt(t: Tensor) -> Tensor:
    return float_map("sqrt", _square_root, t, Gradient(lambda grad, y: grad / (2 * y), (OUTPUT,)))


def sin(t: Tensor) -> Tensor:
    return float_map("sin", torch.sin, t, Gradient(lambda grad, x: grad * x.cos(), (t,)))


def cos(t: Tensor) -> Tensor:
    return float_map("cos", torch.cos, t, Gradient(lambda grad, x: -grad * x.sin(), (t,)))


def clip(t: Tensor, min: float = -math.inf, max: float = math.inf) -> Tensor:
    def kernel(x: torch.Tensor) -> torch.Tensor:
        return x.clamp(min, max) if x.is_floating_point() else x.double().clamp(min, max).long()

    def gradient(grad: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        low, high = torch.tensor([min, max], dtype=torch.float32).to(t.dtype.as_torch()).tolist()
        return grad * ((out != low) & (out != high))

    return _numeric("clip", kernel, [t], [Gradient(gradient, (OUTPUT,))])


clamp = clip


def _incrementer(t: Tensor, increment: float, modulus: float) -> Kernel:
    number = int if _numeric_spec("increment_mod", t).dtype.is_int else float
    return lambda x: torch.fmod(x + number(increment), number(modulus))


def increment_mod(t: Tensor, increment: float, modulus: float) -> Tensor:
    return compute("increment_mod", _incrementer(t, increment, modulus), [t], t.spec)


def increment_mod_(t: Tensor, increment: float, modulus: float) -> Tensor:
    return update("increment_mod_", _incrementer(t, increment, modulus), [t])


def cast(t: Tensor, data_type: dtypes.dtype) -> Tensor:
    check_operands(t)
    spec = TensorSpec(t.shape, data_type, t.meta_shape)
    gradient = PASS_THROUGH if t.dtype.is_floating_point else None
    return compute("cast", lambda x: x.to(carrier(data_type)), [t], spec, [gradient])
