"""The table of lowering rules, and what a rule has to work with."""

from __future__ import annotations

from typing import Any, Callable, Sequence, TypeVar

import numpy as np
import torch

from ipu_lm.backends.popxl.builder import Builder, DeviceTensor

# A device tensor, or something known when compiling: a number or a constant torch tensor.
Operand = Any
Rule = TypeVar("Rule", bound=Callable[..., Any])

RULES: dict[str, Callable[..., Any]] = {}

# Stands in for masks such as -inf or -1e9 in float16, with room to subtract from it.
_LARGE_FLOAT16 = 2.0**15


def rule(*names: str) -> Callable[[Rule], Rule]:
    """Register `function(lowering, *args, **kwargs)` for the functions and methods so named.

    It takes the arguments of the torch call. A call with any that it doesn't take is refused.
    A method whose arguments differ from the function's is named "Tensor.name".
    """

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


class Unsupported(Exception):
    """Raised by a rule for arguments that it cannot lower."""


class Lowering:
    """The graph being built for one stage."""

    result: Any  # the Spec of what torch gives for the current operation, with floats as float32

    def __init__(self, builder: Builder) -> None:
        self.builder, self.popxl, self.ops = builder, builder.popxl, builder.ops
        self.reshape, self.narrow = builder.reshape, builder.narrow
        self.seed: DeviceTensor | None = None
        self.unexpanded: dict[DeviceTensor, DeviceTensor] = {}  # what each `expand` was given

    def dtype(self, dtype: torch.dtype) -> Any:
        """The IPU's type for a torch type; it has no 64-bit ones."""
        if dtype.is_floating_point:
            return self.popxl.float16 if dtype == torch.float16 else self.popxl.float32
        return self.popxl.bool if dtype == torch.bool else self.popxl.int32

    def on_device(self, operand: Operand) -> bool:
        return isinstance(operand, self.popxl.Tensor)

    def is_float(self, tensor: DeviceTensor) -> bool:
        return tensor.dtype in (self.popxl.float16, self.popxl.float32)

    def tensor(self, operand: Operand, dtype: Any = None) -> DeviceTensor:
        """An operand on the device, converted to `dtype` if one is given."""
        if not self.on_device(operand):
            return self._constant(torch.as_tensor(operand), dtype)
        if dtype is None or dtype == operand.dtype:
            return operand
        if dtype == self.popxl.bool:
            zero = self.tensor(0, operand.dtype)
            return self.ops.logical_not(self.ops.equal(self.detached(operand), zero))
        return self.ops.cast(operand, dtype)

    def promote(self, *operands: Operand, to_float: bool = False) -> list[DeviceTensor]:
        """Give operands one type, as torch would. Constants never widen float16."""
        popxl = self.popxl
        types = [operand.dtype for operand in operands if self.on_device(operand)]
        if popxl.float16 in types and popxl.float32 not in types:
            dtype = popxl.float16
        else:
            types += [
                self.dtype(torch.as_tensor(operand).dtype)
                for operand in operands
                if not self.on_device(operand)
            ]
            types += [popxl.float32] if to_float else []
            dtype = next(each for each in (popxl.float32, popxl.int32, popxl.bool) if each in types)
        return [self.tensor(operand, dtype) for operand in operands]

    def floating(self, operand: Operand) -> DeviceTensor:
        return self.promote(operand, to_float=True)[0]

    def detached(self, tensor: DeviceTensor) -> DeviceTensor:
        return self.ops.detach(tensor) if self.is_float(tensor) else tensor

    def transpose(self, tensor: DeviceTensor, order: Sequence[int]) -> DeviceTensor:
        permutation = tuple(axis % tensor.rank for axis in order)
        if permutation == tuple(range(tensor.rank)):
            return tensor
        return self.ops.transpose(tensor, permutation)

    def swap_axes(self, tensor: DeviceTensor, first: int, second: int) -> DeviceTensor:
        order = list(range(tensor.rank))
        order[first], order[second] = order[second], order[first]
        return self.transpose(tensor, order)

    def next_seed(self) -> DeviceTensor:
        """A seed for one random operation. The first call adds the graph's seed input."""
        if self.seed is None:
            self.seed = self._unused_seed = self.popxl.graph_input((2,), self.popxl.uint32, "seed")
        self._unused_seed, seed = self.ops.split_random_seed(self._unused_seed)
        return seed

    def _constant(self, value: torch.Tensor, dtype: Any) -> DeviceTensor:
        data = value.detach().numpy()
        dtype = self.dtype(value.dtype) if dtype is None else dtype
        if dtype == self.popxl.float16:
            data = data.astype(np.float32)
            too_large = np.abs(data) > np.finfo(np.float16).max
            data = np.where(too_large, np.sign(data) * _LARGE_FLOAT16, data)
        return self.builder.constant(data, dtype)
