"""Arithmetic, activations, comparisons, casts and random numbers."""

from __future__ import annotations

import math
from typing import Any, Sequence

import torch

from ipu_lm.backends.decompositions import Unsupported
from ipu_lm.backends.popxl.builder import DeviceTensor
from ipu_lm.backends.popxl.rules.table import Lowering, Operand, rule

# The gradient of a quotient squares the divisor, and exp(2 * 40) still fits in float32.
_LOWEST_LOGIT = -40.0
# Stands for -inf in a float16 mask, where training turns a result out of range into NaN.
_HALF_MASK = -(2.0**14)
# Formula 7.1.26 of Abramowitz and Stegun's handbook.
_ERF_SCALE = 0.3275911
_ERF_SERIES = (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)


def _typed(low: Lowering, *operands: Operand) -> list[DeviceTensor]:
    return [low.tensor(operand, low.dtype) for operand in operands]


def _finite_mask(low: Lowering, operand: Operand) -> Operand:
    if low.on_device(operand) or low.dtype != low.popxl.float16:
        return operand
    values = torch.as_tensor(operand).float()
    return values.masked_fill(values == -math.inf, _HALF_MASK)


def _scaled(low: Lowering, operand: Operand, factor: float) -> Operand:
    if factor == 1 or not low.on_device(operand):
        return operand if factor == 1 else operand * factor
    return low.ops.mul(*_typed(low, operand, factor))


@rule("add")
def add(low: Lowering, input: Operand, other: Operand, alpha: float = 1) -> DeviceTensor:
    operation = low.ops.logical_or if low.dtype == low.popxl.bool else low.ops.add
    operands = (_finite_mask(low, each) for each in (input, _scaled(low, other, alpha)))
    return operation(*_typed(low, *operands))


@rule("sub")
def subtract(low: Lowering, input: Operand, other: Operand, alpha: float = 1) -> DeviceTensor:
    return low.ops.sub(*_typed(low, input, _scaled(low, other, alpha)))


@rule("mul")
def multiply(low: Lowering, input: Operand, other: Operand) -> DeviceTensor:
    operation = low.ops.logical_and if low.dtype == low.popxl.bool else low.ops.mul
    return operation(*_typed(low, input, other))


@rule("div")
def divide(
    low: Lowering, input: Operand, other: Operand, rounding_mode: str | None = None
) -> DeviceTensor:
    """Divide with torch's rounding.

    An IPU's quotient of integers is rounded towards zero.
    """
    left, right = _typed(low, input, other)
    if not low.is_float(low.dtype):
        return (left - remainder(low, left, other) if rounding_mode == "floor" else left) / right
    if rounding_mode is None:
        return left / right
    # Through the remainder, as torch does, since the quotient may round up to a whole number.
    rest = remainder(low, left, other) if rounding_mode == "floor" else fmod(low, left, other)
    return low.ops.floor((left - rest) / right + low.tensor(0.5, low.dtype))


@rule("floor_divide")
def floor_divide(low: Lowering, input: Operand, other: Operand) -> DeviceTensor:
    return divide(low, input, other, "floor")


@rule("fmod")
def fmod(low: Lowering, input: Operand, other: Operand) -> DeviceTensor:
    """Take the remainder that has the dividend's sign.

    PopXL's has no gradient for the divisor, so the second term, which is zero, supplies it.
    """
    left, right = _typed(low, input, other)
    if not (low.is_float(low.dtype) and low.on_device(other)):
        return low.ops.fmod(left, right)
    fixed = low.detached(right)
    rest = low.ops.fmod(left, fixed)
    return rest - low.detached((left - rest) / fixed) * (right - fixed)


@rule("remainder")
def remainder(low: Lowering, input: Operand, other: Operand) -> DeviceTensor:
    """Take the remainder that has the divisor's sign, where `fmod` has the dividend's."""
    rest, right = fmod(low, input, other), low.tensor(other, low.dtype)
    signs_differ = ~equal(low, less(low, rest, 0), less(low, other, 0))
    return low.ops.where(signs_differ & not_equal(low, rest, 0), rest + right, rest)


def _function(name: str, popxl_name: str) -> None:
    @rule(name)
    def lower(low: Lowering, input: DeviceTensor) -> DeviceTensor:
        if name in ("ceil", "floor") and not low.is_float(low.dtype):
            return input
        return getattr(low.ops, popxl_name)(*_typed(low, input))


for _name in ("abs", "ceil", "cos", "exp", "floor", "log", "sign", "sin", "sqrt", "tanh"):
    _function(_name, _name)
_function("neg", "negate")
_function("silu", "swish")


@rule("relu")
def relu(low: Lowering, input: DeviceTensor) -> DeviceTensor:
    if low.is_float(low.dtype):
        return low.ops.relu(input)
    return where(low, greater(low, input, 0), input, 0)


@rule("gelu")
def gelu(low: Lowering, input: DeviceTensor, approximate: str = "none") -> DeviceTensor:
    """PopXL's plain `gelu` is the tanh form, which also serves for the exact one in float16.

    The two differ by less than 0.0005, and only the tanh form has a vectorised gradient.
    """
    exact = approximate == "none" and low.dtype != low.popxl.float16
    return low.ops.geluerf(input) if exact else low.ops.gelu(input)


@rule("sigmoid")
def sigmoid(low: Lowering, input: DeviceTensor) -> DeviceTensor:
    logits = low.ops.clip(low.tensor(input, low.popxl.float32), min=_LOWEST_LOGIT)
    one = low.builder.float32(1)
    return low.tensor(one / (one + low.ops.exp(-logits)), low.dtype)


@rule("erf")
def erf(low: Lowering, input: DeviceTensor) -> DeviceTensor:
    """Approximate erf, which PopXL lacks, as closely as float32's rounding."""
    number, wide = low.builder.float32, low.tensor(input, low.popxl.float32)
    # Unlike `abs`, a sign that is never 0 keeps the gradient right at 0.
    sign = low.ops.where(less(low, wide, 0), number(-1), number(1))
    size = wide * sign
    fraction = number(1) / (number(1) + number(_ERF_SCALE) * size)
    series = number(0)
    for coefficient in reversed(_ERF_SERIES):
        series = fraction * series + fraction * number(coefficient)
    return low.tensor(sign * (number(1) - series * low.ops.exp(-(size * size))), low.dtype)


@rule("reciprocal")
def reciprocal(low: Lowering, input: DeviceTensor) -> DeviceTensor:
    return power(low, input, -1)


@rule("rsqrt")
def rsqrt(low: Lowering, input: DeviceTensor) -> DeviceTensor:
    return power(low, input, -0.5)


@rule("pow")
def power(low: Lowering, input: Operand, exponent: Operand) -> DeviceTensor:
    base = low.tensor(input, low.dtype)
    number = exponent if isinstance(exponent, (int, float)) else None
    if number in (1, 2, 3):
        return math.prod([base] * (int(number) - 1), start=base)
    if not low.is_float(low.dtype):
        raise Unsupported("of integers")
    if number in (0.5, -0.5, -1):
        base = base if number == -1 else low.ops.sqrt(base)
        return base if number > 0 else low.tensor(1, low.dtype) / base
    return low.ops.pow(base, low.tensor(exponent, low.dtype))


def _comparable(low: Lowering, left: Operand, right: Operand) -> list[DeviceTensor]:
    """Promote and detach two operands, because PopXL raises if a gradient reaches a comparison."""
    operands = zip((left, right), low.promote(left, right))
    return [low.detached(tensor) if low.on_device(given) else tensor for given, tensor in operands]


@rule("eq")
def equal(low: Lowering, input: Operand, other: Operand) -> DeviceTensor:
    return low.ops.equal(*_comparable(low, input, other))


@rule("ne")
def not_equal(low: Lowering, input: Operand, other: Operand) -> DeviceTensor:
    return low.ops.logical_not(equal(low, input, other))


@rule("gt")
def greater(low: Lowering, input: Operand, other: Operand) -> DeviceTensor:
    return low.ops.greater(*_comparable(low, input, other))


@rule("lt")
def less(low: Lowering, input: Operand, other: Operand) -> DeviceTensor:
    return greater(low, other, input)


@rule("ge")
def at_least(low: Lowering, input: Operand, other: Operand) -> DeviceTensor:
    return low.ops.logical_or(greater(low, input, other), equal(low, input, other))


@rule("le")
def at_most(low: Lowering, input: Operand, other: Operand) -> DeviceTensor:
    return at_least(low, other, input)


def _test(name: str) -> None:
    @rule(name)
    def lower(low: Lowering, input: DeviceTensor) -> DeviceTensor:
        return getattr(low.ops, name)(low.tensor(low.detached(input), low.popxl.float32))


_test("isinf")
_test("isnan")


def _and_with_mask(low: Lowering, kind: str, operands: Sequence[Operand]) -> DeviceTensor:
    """Compute `&` of an integer and a boolean, which is the only such case that PopXL can do."""
    if kind != "and" or all(low.tensor(each).dtype != low.popxl.bool for each in operands):
        raise Unsupported("on the bits of integers")
    return low.ops.abs(fmod(low, low.ops.mul(*_typed(low, *operands)), 2))


def _logic(kind: str) -> None:
    @rule(f"logical_{kind}", f"bitwise_{kind}")
    def lower(low: Lowering, *operands: Operand) -> DeviceTensor:
        if low.dtype != low.popxl.bool:
            return _and_with_mask(low, kind, operands)
        return getattr(low.ops, f"logical_{kind}")(*_typed(low, *operands))


for _name in ("and", "or", "not"):
    _logic(_name)


@rule("where")
def where(low: Lowering, condition: Operand, input: Operand, other: Operand) -> DeviceTensor:
    choices = _typed(low, _finite_mask(low, input), _finite_mask(low, other))
    return low.ops.where(low.tensor(condition, low.popxl.bool), *choices)


@rule("masked_fill")
def masked_fill(low: Lowering, input: Operand, mask: Operand, value: Operand) -> DeviceTensor:
    return where(low, mask, value, input)


@rule("detach")
def detach(low: Lowering, input: DeviceTensor) -> DeviceTensor:
    return low.detached(input)


@rule("_to_copy")
def convert(low: Lowering, input: DeviceTensor, **options: Any) -> DeviceTensor:
    return low.tensor(input, low.dtype)


@rule("dropout")
def dropout(
    low: Lowering,
    input: Operand,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    train: bool = True,
) -> DeviceTensor:
    """Apply dropout. `torch.dropout` calls its switch `train`."""
    if not (p and training and train):
        return low.tensor(input)
    if p == 1:
        return multiply(low, input, 0)
    return low.ops.dropout(low.tensor(input), low.next_seed(), p)


def _sample(name: str, popxl_name: str) -> None:
    @rule(name)
    def lower(low: Lowering, size: Any, **options: Any) -> DeviceTensor:
        return getattr(low.ops, popxl_name)(low.next_seed(), low.shape, dtype=low.dtype)


_sample("rand", "random_uniform")
_sample("randn", "random_normal")
