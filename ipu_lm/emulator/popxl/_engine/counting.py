"""Works out a PopXL program's counters from its graphs, without running it."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING, Dict, Sequence, Tuple

from ...counters import Counters
from ..context import ExecutionContext
from ..tensor import Constant, Tensor
from .compiler import resident
from .control import Branch, ControlOp, Loop
from .op import Collective, Op

if TYPE_CHECKING:
    from ..graph import Graph
    from ..ir import Ir

_TRAFFIC = {
    "remote_load": "bytes_from_streaming_memory",
    "remote_load_": "bytes_from_streaming_memory",
    "remote_store": "bytes_to_streaming_memory",
    "host_load": "bytes_from_host",
    "host_store": "bytes_to_host",
}
_FLOPS = {True: "flops_with_half_partials", False: "flops_with_float_partials"}
# How often each shard goes round the ring.
_RING_PASSES = {
    "replicated_all_reduce": 2,
    "replicated_all_gather": 1,
    "replicated_reduce_scatter": 1,
    "replicated_slice": 0,
}


def count(ir: Ir, program: str = "PopXL program") -> Counters:
    """Return the counters of one `Session.run` of the Ir."""
    totals: dict[Graph, Counter[str]] = {}
    for graph in ir._graphs_in_use():
        totals[graph] = sum((_cost(op, totals) for op in _in_a_run(graph)), Counter())
    names = (*_TRAFFIC.values(), *_FLOPS.values(), "bytes_in_collectives")
    return Counters(
        program,
        peak_live_bytes=tuple(sum(map(size_of, tensors)) for tensors in live_at_peak(ir)),
        **{name: totals[ir.main_graph][name] for name in names},
    )


def _in_a_run(graph: Graph) -> list[Op]:
    return [op for op in graph._ops if op.context is ExecutionContext.Normal]


def size_of(tensor: Tensor) -> int:
    return tensor.nelms * tensor.dtype.as_numpy().itemsize


def _cost(op: Op, totals: dict[Graph, Counter[str]]) -> Counter[str]:
    if isinstance(op, Branch):
        return totals[op.callees[0]] | totals[op.callees[1]]  # The larger of each counter.
    if isinstance(op, ControlOp):
        times = op.count if isinstance(op, Loop) else 1
        return Counter({name: times * total for name, total in totals[op.callees[0]].items()})
    if isinstance(op, Collective):
        return Counter(bytes_in_collectives=_bytes_sent(op))
    if op.kind in _TRAFFIC:
        return Counter({_TRAFFIC[op.kind]: size_of((op.outputs or op.inputs)[0])})
    if op.product:
        return Counter({_FLOPS[op.product.half_partials]: op.product.flops})
    return Counter()


def _bytes_sent(op: Collective) -> int:
    """Return what one replica sends if the group works as a ring."""
    members, operand = len(op.groups[0]), op.inputs[0]
    shard = -(-max(operand.nelms, op.outputs[0].nelms) // members)
    return _RING_PASSES[op.kind] * (members - 1) * shard * operand.dtype.as_numpy().itemsize


def live_at_peak(ir: Ir) -> list[list[Tensor]]:
    """Return, for each IPU of a replica, the tensors that it holds when it is fullest."""
    lifetimes = _Lifetimes(ir)
    by_ipu: dict[int, list[_Allocation]] = defaultdict(list)
    for allocation in lifetimes.allocations:
        by_ipu[allocation.tensor._ipu or 0].append(allocation)
    return [_fullest(by_ipu[ipu], lifetimes.now) for ipu in range(max(by_ipu, default=0) + 1)]


@dataclass(eq=False)
class _Allocation:
    """A tensor's own memory, and the first and last moments at which it is needed."""

    tensor: Tensor
    first: int
    last: int


_Memory = Tuple[_Allocation, ...]  # A view may span several.
_Frame = Dict[Tensor, _Memory]


def _fullest(allocations: Sequence[_Allocation], end: int) -> list[Tensor]:
    changes = [0] * (end + 2)
    for allocation in allocations:
        changes[allocation.first] += size_of(allocation.tensor)
        changes[allocation.last + 1] -= size_of(allocation.tensor)
    levels = list(accumulate(changes))
    peak = levels.index(max(levels))
    return [each.tensor for each in allocations if each.first <= peak <= each.last]


class _Lifetimes:
    """The allocations of a program, with calls inlined and each operation taking one moment."""

    def __init__(self, ir: Ir) -> None:
        self.now = 0
        self.allocations: list[_Allocation] = []
        lasting = resident(ir)
        for graph in ir._graphs_in_use():
            lasting += {t: None for op in graph._ops for t in op.inputs if isinstance(t, Constant)}
        self._lasting = {tensor: self._allocate(tensor) for tensor in lasting}
        self._walk(ir.main_graph, {})
        self._use(list(self._lasting.values()))

    def _allocate(self, tensor: Tensor) -> _Memory:
        self.allocations.append(_Allocation(tensor, self.now, self.now))
        return (self.allocations[-1],)

    def _use(self, memories: Sequence[_Memory]) -> None:
        for memory in memories:
            for allocation in memory:
                allocation.last = self.now

    def _walk(self, graph: Graph, frame: _Frame) -> list[_Memory]:
        def memory_of(tensor: Tensor) -> _Memory:
            owned = (frame.get(owner) or self._lasting.get(owner, ()) for owner in tensor._owners)
            return tuple(allocation for memory in owned for allocation in memory)

        for op in _in_a_run(graph):
            self.now += 1
            operands = [memory_of(tensor) for tensor in op.inputs]
            self._use(operands)
            if isinstance(op, ControlOp):
                frame.update(zip(op.outputs, self._enter(op, operands)))
            else:
                frame.update((t, self._allocate(t)) for t in op.outputs if not t._aliased)
        results = [memory_of(tensor) for tensor in graph._outputs]
        self._use(results)
        return results

    def _enter(self, op: ControlOp, operands: list[_Memory]) -> list[_Memory]:
        """A callee shares its caller's memory, unless it would change an input passed by value."""
        written = {
            owner
            for callee in op.callees
            for inner in callee._ops
            for index in inner.modified
            for owner in inner.inputs[index]._owners
        }
        frame = dict(zip(op.parameters, operands))
        for index, parameter in enumerate(op.parameters):
            if parameter in written and index not in op.modified:
                frame[parameter] = self._allocate(parameter)
        for callee in op.callees:
            results = self._walk(callee, dict(frame))
        if isinstance(op, Loop):  # The next pass needs the inputs that this one doesn't replace.
            self._use([frame[parameter] for parameter in op.parameters[len(op.outputs) :]])
            return results[1:]
        return results
