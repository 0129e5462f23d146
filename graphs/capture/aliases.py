"""Turns writes in place, also through views, into operations that make new values."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Callable

import torch
from torch import Tensor

from graphs.capture.recording import Node

aten = torch.ops.aten

_RESHAPES = ("reshape", "squeeze", "unsqueeze", "alias", "detach")


class UnsupportedWrite(Exception):
    """A write that has no functional form. Its message says why."""


@dataclass(eq=False)
class Memory:
    """The storage that a tensor shares with its views."""

    owner: str = ""  # set for what outlives the call, and so must not be written
    writes: int = 0
    known: list[Node] = field(default_factory=list)  # whose values lie in it


@dataclass(eq=False)
class Alias:
    """A live tensor, and the node that held its value after `writes` writes to its memory."""

    tensor: Tensor
    node: Node
    memory: Memory
    parent: Alias | None = None  # of which it is a view
    view: tuple[Any, tuple[Any, ...]] | None = None  # the operation, and its other arguments
    detached: bool = False
    writes: int = 0


# Adds a call whose result is shaped like a tensor: (operation, arguments, tensor).
Emit = Callable[[Any, "tuple[Any, ...]", Tensor], Node]


def read(alias: Alias, emit: Emit) -> Node:
    """The node of a tensor's present value. After a write, a view is taken anew."""
    if alias.writes != alias.memory.writes:
        if alias.parent is None or alias.view is None:
            raise UnsupportedWrite("it reads a tensor that was changed through an unknown view")
        operation, others = alias.view
        alias.node = emit(operation, (read(alias.parent, emit), *others), alias.tensor)
        if alias.detached and alias.node.requires_grad:
            alias.node = emit(aten.detach.default, (alias.node,), alias.tensor)
        alias.writes = alias.memory.writes
    return alias.node


def prepare_write(alias: Alias, tracked: bool, emit: Emit) -> list[tuple[Alias, Node]]:
    """Check a write, and return the tensor and all that it is a view of, with their old values.

    `tracked` says whether autograd is on.
    """
    if alias.memory.owner:
        raise UnsupportedWrite(f"it writes to {alias.memory.owner} in its forward pass")
    chain = [(alias, read(alias, emit))]
    while parent := chain[-1][0].parent:
        chain.append((parent, read(parent, emit)))
    untracked = not tracked or any(link.detached for link, _ in chain)
    if untracked and chain[-1][1].requires_grad:
        raise UnsupportedWrite("it changes a tensor in place where autograd cannot see that")
    for node in alias.memory.known:
        node.value = node.value.clone()
    alias.memory.known.clear()
    return chain


def finish_write(chain: list[tuple[Alias, Node]], value: Node, emit: Emit) -> None:
    """Finish a write by carrying the new `value` up to the tensor that owns the memory."""
    for (view, _), (parent, old) in zip(chain, chain[1:]):
        value = emit(*_undo(view, old, value), parent.tensor)
    base = chain[-1][0]
    base.memory.writes += 1
    base.node, base.writes = value, base.memory.writes


def _undo(view: Alias, old: Node, new: Node) -> tuple[Any, tuple[Any, ...]]:
    """The call that gives a parent's value from its `old` one and its view's `new` one."""
    operation, others = view.view or (None, ())
    name = operation.overloadpacket.__name__ if operation else "a view that a whole call made"
    if name in _RESHAPES or (name == "expand" and old.shape == new.shape):
        return aten.reshape.default, (new, list(old.shape or ()))
    if name in ("t", "transpose"):
        return operation, (new, *others)
    if name == "permute":
        order = [axis % len(others[0]) for axis in others[0]]
        return operation, (new, [order.index(axis) for axis in range(len(order))])
    if name in ("slice", "select", "diagonal"):
        return getattr(aten, f"{name}_scatter").default, (old, new, *others)
    raise UnsupportedWrite(f"it writes in place through {name}")


def view_of(operation: Any, args: tuple[Any, ...], results: list[Tensor], index: int) -> Any:
    """How to take one result of a view operation alone, as `Alias.view`."""
    name = operation.overloadpacket.__name__
    if name == "unbind":
        return aten.select.int, (args[1] if len(args) > 1 else 0, index)
    if "split" in name:
        axis = args[2] if len(args) > 2 else 0
        start = sum(result.shape[axis] for result in results[:index])
        return aten.slice.Tensor, (axis, start, start + results[index].shape[axis])
    return operation, args[1:]
