"""A forward pass as a list of operations that change nothing in place, and its replay."""

from __future__ import annotations

import copy
import dataclasses
import hashlib
import operator
from dataclasses import dataclass, field
from typing import Any, Callable, Iterable, Iterator, Mapping, Sequence, TypeVar

import torch
from torch import Tensor, nn

Leaf = TypeVar("Leaf")


class CaptureError(ValueError):
    """A model does something at `place` that a list of operations cannot stand for."""

    def __init__(self, place: str, reason: str) -> None:
        super().__init__(f"{place}: {reason}")
        self.place, self.reason = place, reason


@dataclass(eq=False, repr=False)
class Node:
    """One value of a recording.

    An input, parameter or buffer has its name as `target`, and a constant has just its `value`.
    A call's `target` is an aten overload, or a torch function or module that was kept whole. If it
    returns anything but one tensor, it has no shape, and `operator.getitem` nodes pick from the
    flat list of its tensors.
    """

    kind: str  # "input", "parameter", "buffer", "constant" or "call"
    target: Any = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    shape: tuple[int, ...] | None = None
    dtype: torch.dtype | None = None
    place: str = ""  # the innermost module, and the line of the model's own source
    requires_grad: bool = False
    depends: frozenset[str] = frozenset()  # on any of "input", "parameter", "buffer" and "random"
    value: Any = None  # known if it depends on buffers at most
    state: dict[str, Node] = field(default_factory=dict)  # a whole module's parameters and buffers
    overwrites: tuple[Node, ...] = ()  # the arguments that a whole call must be given copies of

    @property
    def name(self) -> str:
        """The operation, such as "add" for every overload of `aten.add`, or a module's class."""
        if isinstance(self.target, nn.Module):
            return type(self.target).__name__
        if self.kind != "call":
            return self.target or self.kind
        return getattr(self.target, "overloadpacket", self.target).__name__

    @property
    def varies(self) -> bool:
        return bool(self.depends - {"buffer"})

    @property
    def sources(self) -> list[Node]:
        return leaves((self.args, self.kwargs, self.state), Node)

    def like(
        self, kind: str, target: Any, *args: Any, shape: tuple[int, ...] | None = None
    ) -> Node:
        """A new node with the same type, place and dependence, and by default the same shape."""
        shape = self.shape if shape is None else shape
        return Node(
            kind, target, args, {}, shape, self.dtype, self.place, self.requires_grad, self.depends
        )

    def with_sources(self, others: Mapping[Node, Node]) -> Node:
        """A copy that reads each source's replacement in `others`, where it has one."""
        fields = {name: getattr(self, name) for name in ("args", "kwargs", "state", "overwrites")}
        return dataclasses.replace(self, **map_leaves(lambda n: others.get(n, n), fields, Node))

    def on(self, device: torch.device) -> Node:
        """The same call, with its result on `device` if it names one."""
        if "device" not in self.kwargs:
            return self
        return dataclasses.replace(self, kwargs={**self.kwargs, "device": device})

    def __repr__(self) -> str:
        return f"<{self.name} {self.dtype} {self.shape}>"


@dataclass(frozen=True)
class Branch:
    """Python took a tensor that depends on data for true or false."""

    place: str
    line: str  # the file and line alone
    taken: bool
    reads: frozenset[str]  # the inputs, parameters and buffers that decide it


@dataclass(frozen=True)
class Recording:
    """What one call computed. Every node follows its sources, and all lead to `outputs`."""

    nodes: tuple[Node, ...]
    outputs: Any  # the call's result, with a Node for each tensor
    branches: tuple[Branch, ...] = ()

    @classmethod
    def of(cls, nodes: Iterable[Node], outputs: Any, branches: Sequence[Branch] = ()) -> Recording:
        """Keep only those of `nodes` that `outputs` need."""
        needed = ancestors(leaves(outputs, Node))
        return cls(tuple(node for node in nodes if node in needed), outputs, tuple(branches))

    def named(self, kind: str) -> dict[str, Node]:
        """The inputs, parameters or buffers that are used, by name."""
        return {node.target: node for node in self.nodes if node.kind == kind}

    def fingerprint(self) -> str:
        """A digest that is equal for equal computations, whatever the parameters' values."""
        numbers = {node: f"%{number}" for number, node in enumerate(self.nodes)}
        digest = hashlib.sha256()
        for node in self.nodes:
            target = id(node.target) if isinstance(node.target, nn.Module) else node.name
            arguments = map_leaves(numbers.get, (node.args, node.kwargs, node.state), Node)
            digest.update(
                repr((target, arguments, node.shape, node.dtype, node.requires_grad)).encode()
            )
            if node.kind in ("constant", "buffer"):
                flat = node.value.detach().flatten().clone(memory_format=torch.contiguous_format)
                digest.update(flat.view(torch.uint8).numpy().tobytes())
        digest.update(repr(leaves(map_leaves(numbers.get, self.outputs, Node), str)).encode())
        return digest.hexdigest()

    def replay(self, tensors: Mapping[str, Tensor]) -> Any:
        """Compute the outputs from inputs, parameters and buffers, given by name."""
        values: dict[Node, Any] = {}
        for node in self.nodes:
            if node.kind == "call":
                values[node] = call(node, node.target, values)
            else:
                values[node] = node.value if node.kind == "constant" else tensors[node.target]
        return map_leaves(values.get, self.outputs, Node)


def call(node: Node, target: Callable[..., Any], values: Mapping[Node, Any]) -> Any:
    """Call `target` as `node` did, on the `values` of its sources."""
    copies = {source: values[source].clone() for source in node.overwrites}
    args, kwargs = map_leaves(
        lambda source: copies.get(source, values[source]), (node.args, node.kwargs), Node
    )
    result = target(*args, **kwargs)
    return leaves(result, Tensor) if node.shape is None else result


def is_item(node: Node) -> bool:
    return node.target is operator.getitem


def ancestors(nodes: Iterable[Node], stop: Callable[[Node], bool] = lambda _: False) -> set[Node]:
    """The nodes and all that they are computed from, without going past a `stop`."""
    found: set[Node] = set()
    pending = list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += [] if stop(node) else node.sources
    return found


def map_leaves(convert: Callable[[Leaf], Any], value: Any, kind: type[Leaf]) -> Any:
    """Rebuild nested tuples, lists, dicts and dataclasses with each `kind` in them converted."""
    if isinstance(value, kind):
        return convert(value)
    if not any(True for _ in _walk(value, kind)):
        return value
    if isinstance(value, (tuple, list)):
        items = [map_leaves(convert, item, kind) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, dict):
        rebuilt = copy.copy(value)
        for key, item in value.items():
            rebuilt[key] = map_leaves(convert, item, kind)
        return rebuilt
    rebuilt = copy.copy(value)
    vars(rebuilt).update(map_leaves(convert, vars(value), kind))
    return rebuilt


def leaves(value: Any, kind: type[Leaf]) -> list[Leaf]:
    """Each `kind` in nested tuples, lists, dicts and dataclasses."""
    return list(_walk(value, kind))


def _walk(value: Any, kind: type[Leaf]) -> Iterator[Leaf]:
    if isinstance(value, kind):
        yield value
    elif isinstance(value, (tuple, list, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _walk(item, kind)
    elif dataclasses.is_dataclass(value) and not isinstance(value, (type, Node)):
        yield from _walk(getattr(value, "__dict__", None), kind)
