"""Handles on graphs and tensors, through which a transform reads and rewires them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Iterable, Mapping, NamedTuple, Sequence

from ...popxl.errors import refusal
from ...unsupported import not_emulated

if TYPE_CHECKING:
    from ... import popxl
    from .op import Op


class Handle:
    """A reference to one of the emulator's objects. Handles on the same object are equal."""

    def __init__(self, target: Any) -> None:
        self._target = target

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Handle) and self._target is other._target

    def __hash__(self) -> int:
        return id(self._target)

    def __getattr__(self, name: str) -> Any:
        raise not_emulated(f"PopART's {type(self).__name__}.{name}")


class GraphId(str):
    """The name of a graph."""

    def str(self) -> Any:
        return self[:]


class Region(NamedTuple):
    """A part of a tensor. The emulator knows only the whole of it and none of it."""

    is_full: bool

    @staticmethod
    def getFull(shape: Sequence[int]) -> Region:
        return Region(is_full=True)

    @staticmethod
    def getEmpty(rank: int) -> Region:
        return Region(is_full=False)


class TensorInfo(Handle):
    """The shape of a tensor."""

    def shape(self) -> list[int]:
        return list(self._target.shape)


class Consumers(Handle):
    """The operations that take a tensor."""

    def getOps(self) -> list[Op]:
        return [op.handle for op in self._target._graph._ops if self._target in op.inputs]


class Tensor(Handle):
    """What `popxl.Tensor._pb_tensor` returns."""

    _target: popxl.Tensor

    @property
    def id(self) -> str:
        return self._target.id

    @property
    def info(self) -> TensorInfo:
        return TensorInfo(self._target)

    @property
    def consumers(self) -> Consumers:
        return Consumers(self._target)

    def getGraph(self) -> Graph:
        return Graph(self._target._graph)

    def hasProducer(self) -> bool:
        return self._target._producer is not None

    def getProducer(self) -> Op:
        if self._target._producer is None:
            raise refusal(f"No operation produces {self._target}.")
        return self._target._producer.handle

    def modifiedRegionsByOps(self, ops: Iterable[Op]) -> list[Region]:
        return [Region(is_full=any(op._target.writes(self._target) for op in ops))]


class TopoCons(Handle):
    """The constraints on the order of a graph's operations."""

    def transferToSubgraph(
        self, call: Op, clones: Mapping[Op, Sequence[Op]], removeOld: bool
    ) -> None:
        """Order the clones as their originals are. `call` takes the constraints from outside."""
        moved = {old._target: [each._target for each in new] for old, new in clones.items()}
        for op in self._target._ops:
            inside = [clone for earlier in op.after for clone in moved.get(earlier, ())]
            if op not in moved:
                if inside and op is not call._target:
                    raise not_emulated("Moving operations that others must follow into a loop")
                continue
            # What runs when the weights are copied goes first or last in the subgraph.
            inside += [new for old in moved if old.context < op.context for new in moved[old]]
            for clone in moved[op]:
                clone.after = inside
            call._target.after += [earlier for earlier in op.after if earlier not in moved]


class Graph(Handle):
    """What `popxl.Graph._pb_graph` returns."""

    _target: popxl.Graph

    @property
    def id(self) -> GraphId:
        return GraphId(self._target.id)

    def getOps(self) -> list[Op]:
        return [op.handle for op in self._target._ops]

    def getOpSchedule(self, requireOptimalSchedule: bool = True) -> list[Op]:
        return sorted(self.getOps(), key=lambda op: op._target.context)

    def getCalledGraphs(self) -> list[Graph]:
        return [Graph(graph) for graph in self._target.called_graphs]

    def topoCons(self) -> TopoCons:
        return TopoCons(self._target)

    def eraseOp(self, opid: int) -> None:
        """Remove an operation, and with it every constraint on its order."""
        self._target.ir._check_not_compiled()
        (erased,) = (op for op in self._target._ops if op.id == opid)
        erased.erase()

    def setCanBeRecursivelyAutodiffed(self, value: bool) -> None:
        self._target._differentiable_as_callee = value

    def getInputIds(self) -> list[str]:
        return [tensor.id for tensor in self._target._inputs]

    def getInputId(self, index: int) -> str:
        return self._target._inputs[index].id

    def getInputTensor(self, index: int) -> Tensor:
        return Tensor(self._target._inputs[index])

    def getInputIndex(self, tensor_id: str) -> int:
        return self._index(tensor_id, self.getInputIds(), "input")

    def getOutputIds(self) -> list[str]:
        return [tensor.id for tensor in self._target._outputs]

    def getOutputId(self, index: int) -> str:
        return self._target._outputs[index].id

    def getOutputTensor(self, index: int) -> Tensor:
        return Tensor(self._target._outputs[index])

    def getOutputIndex(self, tensor_id: str) -> int:
        return self._index(tensor_id, self.getOutputIds(), "output")

    def _index(self, tensor_id: str, ids: list[str], role: str) -> int:
        if tensor_id not in ids:
            raise refusal(f"{tensor_id} is not an {role} of {self._target}.")
        return ids.index(tensor_id)

    def markAsOutput(self, tensor_id: str) -> None:
        self._target._outputs.append(self._target.get_tensor(tensor_id))

    def removeOutput(self, output: int | str) -> None:
        outputs = self._target._outputs
        if self._target._call_sites:
            raise not_emulated("Removing an output from a graph that has been called")
        index = self.getOutputIndex(output) if isinstance(output, str) else output
        # The SDK doesn't check the index. Past the end its vector drops the last element,
        # and popxl-addons relies on that.
        del outputs[min(index, len(outputs) - 1)]
