"""Arithmetic, activations, comparisons and casts."""

from __future__ import annotations

from typing import Any

import torch

from ipu_lm.backends.popxl.builder import DeviceTensor
from ipu_lm.backends.popxl.rules.table import Lowering, Operand, Unsupported, rule


def _arithmetic(names: tuple[str, ...], on_numbers: str, on_booleans: str | None = None) -> None:
    @rule(*names)
    def lower(low: Lowering, input: Operand, other: Operand) -> DeviceTensor:
        left, right = low.promote(input, other, to_float=low.result.dtype.is_floating_point)
        name = on_booleans if on_booleans and left.dtype == low.popxl.bool else on_numbers
        return getattr(low.ops, name)(left, right)


_arithmetic(("add",), "add", "logical_or")
_arithmetic(("sub",), "sub")
_arithmetic(("mul",), "mul", "logical_and")
_arithmetic(("truediv", "div"), "div")


def _function(name: str, popxl_name: str) -> None:
    @rule(name)
    def lower(low: Lowering, input: DeviceTensor, inplace: bool = False) -> DeviceTensor:
        (input,) = low.promote(input, to_float=low.result.dtype.is_floating_point)
        return getattr(low.ops, popxl_name)(input)


for _name in ("abs", "cos", "exp", "log", "relu", "sin", "sqrt", "tanh"):
    _function(_name, _name)
_function("neg", "negate")
_function("silu", "swish")


@rule("gelu")
def gelu(low: Lowering, input: DeviceTensor, approximate: str = "none") -> DeviceTensor:
    """PopXL's plain `gelu` is the tanh form."""
    return low.ops.gelu(input) if approximate == "tanh" else low.ops.geluerf(input)


@rule("sigmoid")
def sigmoid(low: Lowering, input: DeviceTensor) -> DeviceTensor:
    """Written with tanh, which unlike exp cannot overflow."""
    input, half = low.promote(input, 0.5)
    return low.ops.tanh(input * half) * half + half


@rule("leaky_relu")
def leaky_relu(
    low: Lowering, input: DeviceTensor, negative_slope: float = 0.01, inplace: bool = False
) -> DeviceTensor:
    input, slope = low.promote(input, negative_slope)
    return low.ops.where(greater(low, input, 0), input, input * slope)


@rule("rsqrt")
def rsqrt(low: Lowering, input: DeviceTensor) -> DeviceTensor:
    one, input = low.promote(1.0, input)
    return one / low.ops.sqrt(input)


@rule("pow", "square")
def power(low: Lowering, input: Operand, exponent: Operand = 2) -> DeviceTensor:
    if isinstance(exponent, (int, float)) and exponent in (2, 3):
        (base,) = low.promote(input, to_float=isinstance(exponent, float))
        return base * base if exponent == 2 else base * base * base
    if not low.result.dtype.is_floating_point:
        raise Unsupported("of integers")
    return low.ops.pow(*low.promote(input, exponent, to_float=True))


def _comparable(low: Lowering, left: Operand, right: Operand) -> list[DeviceTensor]:
    """Detached, because PopXL raises if a gradient reaches a comparison."""
    return [low.detached(tensor) for tensor in low.promote(left, right)]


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


def _logic(*names: str) -> None:
    @rule(*names)
    def lower(low: Lowering, *operands: Operand) -> DeviceTensor:
        if low.result.dtype != torch.bool:
            raise Unsupported("on the bits of integers")
        return getattr(low.ops, names[0])(*(low.tensor(each, low.popxl.bool) for each in operands))


_logic("logical_and", "and_")
_logic("logical_or", "or_")
_logic("logical_not", "invert")


@rule("where")
def where(low: Lowering, condition: Operand, input: Operand, other: Operand) -> DeviceTensor:
    return low.ops.where(low.tensor(condition, low.popxl.bool), *low.promote(input, other))


@rule("Tensor.where")
def where_method(low: Lowering, input: Operand, condition: Operand, other: Operand) -> DeviceTensor:
    return where(low, condition, input, other)


@rule("masked_fill")
def masked_fill(low: Lowering, input: Operand, mask: Operand, value: Operand) -> DeviceTensor:
    input = low.tensor(input)
    return where(low, mask, low.tensor(value, input.dtype), input)


@rule("maximum", "clamp_min")
def maximum(low: Lowering, input: Operand, other: Operand) -> DeviceTensor:
    return where(low, less(low, input, other), other, input)


@rule("minimum", "clamp_max")
def minimum(low: Lowering, input: Operand, other: Operand) -> DeviceTensor:
    return where(low, greater(low, input, other), other, input)


@rule("clamp", "clip")
def clamp(low: Lowering, input: Operand, min: Operand = None, max: Operand = None) -> DeviceTensor:
    raised = input if min is None else maximum(low, input, min)
    return raised if max is None else minimum(low, raised, max)


@rule("detach")
def detach(low: Lowering, input: DeviceTensor) -> DeviceTensor:
    return low.detached(input)


@rule("float", "double", "int", "long", "bool")
def convert(low: Lowering, input: DeviceTensor) -> DeviceTensor:
    return low.tensor(input, low.dtype(low.result.dtype))


@rule("half")
def half(low: Lowering, input: DeviceTensor) -> DeviceTensor:
    return low.tensor(input, low.popxl.float16)


@rule("to", "type", "type_as")
def to(low: Lowering, input: Operand, *args: Any, **kwargs: Any) -> DeviceTensor:
    """The arguments name a type, a tensor to take it from, or only a device."""
    for argument in (*args, *kwargs.values()):
        if low.on_device(argument):
            return low.tensor(input, argument.dtype)
        dtype = argument.dtype if isinstance(argument, torch.Tensor) else argument
        if isinstance(dtype, torch.dtype):
            return low.tensor(input, low.dtype(dtype))
    return input
