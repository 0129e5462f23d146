"""The table of lowering rules, and what a rule has to work with."""

from __future__ import annotations

import inspect
from types import SimpleNamespace
from typing import Any, Callable, Mapping, Sequence, TypeVar

import torch
from torch import Tensor, nn

from graphs.capture.recording import Node, is_item, leaves, map_leaves
from ipu_lm.backends.custom import POPXL_RULES
from ipu_lm.backends.decompositions import Unsupported
from ipu_lm.backends.popxl.builder import Builder, DeviceTensor
from ipu_lm.backends.recording import refusal
from ipu_lm.core.errors import UserError

# A device tensor, or something known when compiling: a number or a constant torch tensor.
Operand = Any
Rule = TypeVar("Rule", bound=Callable[..., Any])

RULES: dict[str, Callable[..., Any]] = {}

_INT32 = torch.iinfo(torch.int32)


def rule(*names: str) -> Callable[[Rule], Rule]:
    """Register `function(lowering, *args, **kwargs)` for every overload of these aten operations.

    A call with arguments that it doesn't take is refused. The result must depend on every float
    operand, since PopXL's autodiff raises when it is asked for a gradient that it cannot reach.
    """

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


class Lowering:
    """The graph being built for one stage.

    PopART folds operations on constants before it hashes a program, which would drop the digests in
    their names. So the methods here rearrange a constant on the host.
    """

    shape: tuple[int, ...]  # of the current operation's result
    dtype: Any  # the PopXL type of that result

    def __init__(self, builder: Builder) -> None:
        self.builder, self.popxl, self.ops = builder, builder.popxl, builder.ops
        self.memory_proportion = builder.target.ipu.available_memory_proportion[0]
        self.seed: DeviceTensor | None = None
        self.unexpanded: dict[DeviceTensor, DeviceTensor] = {}  # what each `expand` was given

    def call(self, node: Node, values: Mapping[Node, Any]) -> Any:
        """Add a recorded call, given the `values` of its sources."""
        args, kwargs = map_leaves(values.get, (node.args, node.kwargs), Node)
        if node.shape is not None and node.dtype is not None:
            self.shape, self.dtype = node.shape, self.type_for(node.dtype)
        try:
            if node.dtype is not None and node.dtype.is_complex:
                raise Unsupported("of complex numbers")
            if is_item(node):
                return self._item(*args)
            if custom := _custom_rule(node):
                state = {name: values[source] for name, source in node.state.items()}
                return self._call_custom(custom, node, state, args, kwargs)
            if node.name not in RULES:
                raise Unsupported("(see ipu_lm.substitute)")
            try:
                inspect.signature(RULES[node.name]).bind(self, *args, **kwargs)
            except TypeError as error:
                raise Unsupported(f"called so ({error})") from error
            return RULES[node.name](self, *args, **kwargs)
        except Unsupported as error:
            name = node.args[0].name if is_item(node) else node.name
            raise refusal("popxl", node.place, f"it has no rule for `{name}` {error}") from error

    def type_for(self, dtype: torch.dtype) -> Any:
        """The IPU's type for a torch type; it has no 64-bit ones."""
        if dtype.is_floating_point:
            return self.popxl.float16 if dtype == torch.float16 else self.popxl.float32
        return self.popxl.bool if dtype == torch.bool else self.popxl.int32

    def on_device(self, operand: Operand) -> bool:
        return isinstance(operand, self.popxl.Tensor)

    def is_float(self, dtype: Any) -> bool:
        return dtype in (self.popxl.float16, self.popxl.float32)

    def tensor(self, operand: Operand, dtype: Any = None) -> DeviceTensor:
        """An operand on the device, converted to `dtype` if one is given."""
        if not self.on_device(operand):
            return self._constant(torch.as_tensor(operand).detach(), dtype)
        if dtype is None or dtype == operand.dtype:
            return operand
        if dtype == self.popxl.bool:
            zero = self.tensor(0, operand.dtype)
            return self.ops.logical_not(self.ops.equal(self.detached(operand), zero))
        return self.ops.cast(operand if self.is_float(dtype) else self.detached(operand), dtype)

    def promote(self, *operands: Operand) -> list[DeviceTensor]:
        """Give operands the widest of their types. A Python number never widens float16."""
        popxl = self.popxl
        types = [
            each.dtype if self.on_device(each) else self.type_for(torch.as_tensor(each).dtype)
            for each in operands
            if not isinstance(each, float)
        ]
        if any(isinstance(each, float) for each in operands) and popxl.float16 not in types:
            types.append(popxl.float32)
        widest_first = (popxl.float32, popxl.float16, popxl.int32, popxl.bool)
        dtype = next(each for each in widest_first if each in types)
        return [self.tensor(operand, dtype) for operand in operands]

    def detached(self, tensor: DeviceTensor) -> DeviceTensor:
        return self.ops.detach(tensor) if self.is_float(tensor.dtype) else tensor

    def reshape(self, operand: Operand, shape: Sequence[int]) -> Operand:
        if self.on_device(operand):
            return self.builder.reshape(operand, shape)
        return operand.reshape(tuple(shape))

    def narrow(self, operand: Operand, axis: int, start: int, stop: int) -> Operand:
        if self.on_device(operand):
            return self.builder.narrow(operand, axis % operand.rank, start, stop)
        return operand.narrow(axis, start, stop - start)

    def transpose(self, operand: Operand, order: Sequence[int]) -> Operand:
        permutation = tuple(axis % len(order) for axis in order)
        if not self.on_device(operand):
            return operand.permute(permutation)
        if permutation == tuple(range(len(order))):
            return operand
        return self.ops.transpose(operand, permutation)

    def swap_axes(self, operand: Operand, first: int, second: int) -> Operand:
        order = list(range(len(operand.shape)))
        if order:
            order[first], order[second] = order[second], order[first]
        return self.transpose(operand, order)

    def next_seed(self) -> DeviceTensor:
        """A seed for one random operation. The first call adds the graph's seed input."""
        if self.seed is None:
            self.seed = self._unused_seed = self.popxl.graph_input((2,), self.popxl.uint32, "seed")
        self._unused_seed, seed = self.ops.split_random_seed(self._unused_seed)
        return seed

    def _constant(self, value: Tensor, dtype: Any) -> DeviceTensor:
        dtype = self.type_for(value.dtype) if dtype is None else dtype
        if dtype == self.popxl.int32 and not _INT32.min <= value.min() <= value.max() <= _INT32.max:
            raise Unsupported("with integers beyond 32 bits")
        return self.builder.constant(value.float() if self.is_float(dtype) else value, dtype)

    def _item(self, results: Sequence[DeviceTensor], index: int) -> DeviceTensor:
        if index >= len(results):
            raise Unsupported("when more than its first result is used")
        return self.tensor(results[index], self.dtype)

    def _call_custom(
        self, function: Callable[..., Any], node: Node, state: Any, args: Any, kwargs: Any
    ) -> Any:
        """Call a rule that a user registered with `popxl_rule`."""
        state, args, kwargs = map_leaves(self.tensor, (state, args, kwargs), Tensor)
        if isinstance(node.target, nn.Module):
            args = (_module_view(node.target, state, ""), *args)
        result = function(self.popxl, *args, **kwargs)
        if node.shape is None:
            return leaves(result, self.popxl.Tensor)
        if tuple(result.shape) != node.shape:
            raise UserError(
                f"{node.place}: the rule {function.__name__} gives the shape "
                f"{list(result.shape)}, where torch gives {list(node.shape)}"
            )
        return self.tensor(result, self.dtype)


def _custom_rule(node: Node) -> Callable[..., Any] | None:
    if isinstance(node.target, nn.Module):
        return POPXL_RULES[type(node.target)]
    return None if hasattr(node.target, "overloadpacket") else POPXL_RULES.get(node.name)


def _module_view(module: nn.Module, tensors: Mapping[str, Any], prefix: str) -> SimpleNamespace:
    """An object with a module's attributes, and with `tensors` as its parameters and buffers."""
    fields = {name: value for name, value in vars(module).items() if not name.startswith("_")}
    for name in (*module._parameters, *module._buffers):
        fields[name] = tensors.get(prefix + name)
    for name, child in module.named_children():
        fields[name] = _module_view(child, tensors, f"{prefix}{name}.")
    return SimpleNamespace(**fields)
