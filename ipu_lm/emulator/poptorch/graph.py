"""A traced forward pass: a list of pure operations on numbered values."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field
from typing import Any, Callable, Iterator, NamedTuple, Sequence

import torch

from .errors import refusal
from .precision import kernel_dtype
from .strategies import Place

# Operators whose Python numbers become constant tensors, where others' become attributes.
_NUMBERS_ARE_CONSTANTS = {
    *("add", "sub", "rsub", "mul", "div", "pow", "masked_fill", "where"),
    *("eq", "ne", "lt", "le", "gt", "ge"),
}


@dataclass(frozen=True)
class Value:
    """Stands for a tensor among a node's arguments."""

    number: int


class TensorType(NamedTuple):
    """The shape and dtype of a value on the device."""

    shape: tuple[int, ...]
    dtype: torch.dtype


def leaves(nested: Any) -> Iterator[Any]:
    if isinstance(nested, (list, tuple)):
        for item in nested:
            yield from leaves(item)
    else:
        yield nested


@dataclass(eq=False)
class Node:
    """One operation. It has a gradient even under `no_grad`, of which the SDK keeps no trace."""

    name: str
    kernel: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]
    place: Place | None
    line: str
    results: dict[int, TensorType] = field(default_factory=dict)

    @property
    def operands(self) -> list[int]:
        given = leaves([self.args, list(self.kwargs.values())])
        return [leaf.number for leaf in given if isinstance(leaf, Value)]

    def compute(self, values: dict[int, torch.Tensor]) -> Any:
        """Return the kernel's result, in the wide types that the kernel works with."""

        def resolve(argument: Any) -> Any:
            if isinstance(argument, Value):
                tensor = values[argument.number]
                return tensor.to(kernel_dtype(tensor.dtype))
            return list(map(resolve, argument)) if isinstance(argument, list) else argument

        keywords = {name: resolve(argument) for name, argument in self.kwargs.items()}
        try:
            return self.kernel(*resolve(self.args), **keywords)
        except (IndexError, RuntimeError) as error:
            # Among these is an index out of range, for which an IPU returns rubbish.
            raise refusal(f"aten::{self.name} failed: {error}", self.line) from error

    def store(self, result: Any, values: dict[int, torch.Tensor]) -> None:
        for (number, wanted), tensor in zip(self.results.items(), leaves(result)):
            if tensor.shape != wanted.shape:
                raise refusal(f"The shape of aten::{self.name} depends on the data.", self.line)
            values[number] = tensor.to(wanted.dtype)


@dataclass
class Graph:
    """The operations of a forward pass, and the values that enter and leave it."""

    nodes: list[Node] = field(default_factory=list)
    types: list[TensorType] = field(default_factory=list)
    constants: dict[int, torch.Tensor] = field(default_factory=dict)
    inputs: list[int] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)
    # Parameters and buffers by name, and the names of those with requires_grad.
    variables: dict[str, int] = field(default_factory=dict)
    trainable: list[str] = field(default_factory=list)
    # What `forward` changed in place: the value at the start, and the value at the end.
    overwritten: dict[int, int] = field(default_factory=dict)
    forward_stages: int = 1
    name_scopes: list[str] = field(default_factory=list)

    def prune(self) -> None:
        """Drop whatever no output depends on, as PopTorch does before it checks anything."""
        needed = {*self.outputs, *self.overwritten, *self.overwritten.values()}
        kept = []
        for node in reversed(self.nodes):
            if needed.intersection(node.results):
                needed.update(node.operands)
                kept.append(node)
        self.nodes = kept[::-1]
        self.constants = {n: tensor for n, tensor in self.constants.items() if n in needed}
        self.variables = {name: n for name, n in self.variables.items() if n in needed}
        self.trainable = [name for name in self.trainable if name in self.variables]

    def run(
        self, inputs: Sequence[torch.Tensor], variables: dict[str, torch.Tensor], trap: bool
    ) -> dict[int, torch.Tensor]:
        """Compute every value for one micro-batch. With `trap`, NaN and overflow raise."""
        values = {**self.constants, **dict(zip(self.inputs, inputs))}
        values.update((number, variables[name]) for name, number in self.variables.items())
        for node in self.nodes:
            node.store(node.compute(values), values)
            if trap and _finite(node.operands, values) and not _finite(node.results, values):
                raise refusal(f"Floating-point exception in aten::{node.name}.", node.line)
        return values

    def structure(self) -> str:
        """Describe what the SDK's cache hashes: operations, names and shapes, but no values."""
        steps = [(node.name, _attributes(node), node.place, node.results) for node in self.nodes]
        arguments = [self.types[number] for number in (*self.inputs, *self.variables.values())]
        interface = (arguments, self.variables, self.trainable, self.outputs, self.overwritten)
        return repr((steps, self.name_scopes, interface))

    def constant_values(self) -> str:
        digest = hashlib.sha256(repr([(node.args, node.kwargs) for node in self.nodes]).encode())
        for constant in self.constants.values():
            digest.update(constant.numpy().tobytes())
        return digest.hexdigest()


def _attributes(node: Node) -> Any:
    return node.operands if node.name in _NUMBERS_ARE_CONSTANTS else (node.args, node.kwargs)


def _finite(numbers: Any, values: dict[int, torch.Tensor]) -> bool:
    return all(values[number].float().isfinite().all() for number in numbers)
