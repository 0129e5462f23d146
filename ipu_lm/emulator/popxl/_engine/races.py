"""Refuses programs whose result would depend on the order that the SDK's scheduler picks.

Two uses of the same memory race if one writes and neither must precede the other, through
data or `in_sequence`. Remote buffers and streams count as memory too.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import TYPE_CHECKING, Any, Iterator, NamedTuple

import torch

from ..context import ExecutionContext
from ..errors import refusal
from ..tensor import Tensor
from .op import Access, Op, View

if TYPE_CHECKING:
    from ..graph import Graph


class _Use(NamedTuple):
    op: Op
    part: Any  # A tensor that aliases the memory, an entry of a buffer, or None for any part.
    writes: bool


def check_races(graphs: list[Graph]) -> None:
    """Check each graph. A graph must come after those that it calls."""
    accesses: dict[Graph, set[Access]] = {}
    for graph in graphs:
        by_op = [set(op.accesses).union(*(accesses[g] for g in op.callees)) for op in graph._ops]
        accesses[graph] = set().union(*by_op)
        _check_graph(graph, by_op)


def _check_graph(graph: Graph, accesses: list[set[Access]]) -> None:
    history: dict[Any, list[_Use]] = defaultdict(list)
    # The operations in each history, and those among them that write, as bit sets.
    users: dict[Any, int] = defaultdict(int)
    writers: dict[Any, int] = defaultdict(int)
    written = {o for op in graph._ops for i in op.modified for o in op.inputs[i]._owners}
    for op, ancestors in _with_ancestors(graph):
        if op.context is not ExecutionContext.Normal:
            continue
        uses = [(memory, use) for memory, use in _tensor_uses(op) if memory in written]
        uses += [(a.resource, _Use(op, a.entry, a.writes)) for a in accesses[op.index]]
        for memory, use in uses:
            unordered = (users if use.writes else writers)[memory] & ~ancestors
            if unordered:
                for earlier in history[memory]:
                    if unordered >> earlier.op.index & 1:
                        _check_pair(memory, earlier, use)
        for memory, use in uses:
            history[memory].append(use)
            users[memory] |= 1 << op.index
            writers[memory] |= use.writes << op.index


def _with_ancestors(graph: Graph) -> Iterator[tuple[Op, int]]:
    """Yield each operation with the bit set of those that must run before it."""
    parents = [{t._producer for t in op.inputs if t._producer} | {*op.after} for op in graph._ops]
    children_left = Counter(parent for group in parents for parent in group)
    lineage: dict[Op, int] = {}
    for op in graph._ops:
        ancestors = 0
        for parent in parents[op.index]:
            ancestors |= lineage[parent]
            children_left[parent] -= 1
            if not children_left[parent]:
                del lineage[parent]
        if children_left[op]:
            lineage[op] = ancestors | 1 << op.index
        yield op, ancestors


def _tensor_uses(op: Op) -> Iterator[tuple[Tensor, _Use]]:
    if not isinstance(op, View):
        for index, tensor in enumerate(op.inputs):
            for owner in tensor._owners:
                yield owner, _Use(op, tensor, index in op.modified)


def _check_pair(memory: Any, first: _Use, second: _Use) -> None:
    if not (first.writes or second.writes):
        return
    if isinstance(memory, Tensor):
        overlap = bool((_reach(first.part, memory) & _reach(second.part, memory)).any())
    elif first.op.exchange is not None and first.op.exchange == second.op.exchange:
        overlap = first.part is not None and first.part == second.part  # Or else when it runs.
    else:
        overlap = None in (first.part, second.part) or first.part == second.part
    if overlap:
        raise refusal(
            f"{first.op.kind} ({first.op.line}) and {second.op.kind} both use {memory}, which one "
            "of them changes, and nothing orders them. Create them under popxl.in_sequence().",
            line=second.op.line,
        )


def _reach(alias: Tensor, owner: Tensor) -> torch.Tensor:
    """Mark the elements of `owner` that `alias` covers."""

    def addresses(tensor: Tensor) -> torch.Tensor:
        op = tensor._producer
        if tensor is owner:
            return torch.arange(owner.nelms).view(owner.shape)
        if op is None or not tensor._aliased:
            return torch.full(tensor.shape, owner.nelms)
        if isinstance(op, View):
            return op.kernel(*map(addresses, op.inputs))
        return addresses(op.inputs[op.modified[0]])

    covered = torch.zeros(owner.nelms + 1, dtype=torch.bool)
    covered[addresses(alias).reshape(-1)] = True
    return covered[:-1]
