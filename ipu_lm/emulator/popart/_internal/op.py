"""Handles on operations, whose classes bear the names of PopART's."""

from __future__ import annotations

import copy
from types import SimpleNamespace
from typing import Any, Iterable

from ... import popxl
from ...popxl._engine import op as engine
from ...popxl.context import ExecutionContext
from ...popxl.errors import refusal
from ...unsupported import missing_names, not_emulated
from .graph import Graph, Handle, Region, Tensor

_CLASSES: dict[str, type[Op]] = {}


def handle_on(op: engine.Op) -> Op:
    return _CLASSES.get(op.kind, Op)(op)


class Op(Handle):
    """An operation. A subclass names the emulator's kind of operation, and PopART's type."""

    _target: Any
    _type: str | None = None
    _first_input = 0

    def __init_subclass__(cls, kind: str | None = None, op_type: str | None = None) -> None:
        if kind:
            _CLASSES[kind], cls._type = cls, op_type or cls.__name__[: -len("Op")]

    @property
    def id(self) -> int:
        return self._target.id

    def opType(self) -> str:
        return self._type or self._target.kind

    def getGraph(self) -> Graph:
        return Graph(self._target.graph)

    def getCalledGraphs(self) -> list[Graph]:
        return [Graph(graph) for graph in self._target.callees]

    def getVirtualGraphId(self) -> int:
        return self._target.ipu

    def getInputTensors(self) -> list[Tensor]:
        return [Tensor(tensor) for tensor in self._target.inputs]

    def getOutputTensors(self) -> list[Tensor]:
        return [Tensor(tensor) for tensor in self._target.outputs]

    def getInputIndexMap(self) -> dict[int, Tensor]:
        return dict(enumerate(self.getInputTensors(), self._first_input))

    def getOutputIndexMap(self) -> dict[int, Tensor]:
        return dict(enumerate(self.getOutputTensors()))

    def hasInput(self, index: int) -> bool:
        return index in self.getInputIndexMap()

    def hasInputTensor(self, tensor: Tensor) -> bool:
        return tensor._target in self._target.inputs

    def inIndex(self, tensor: Tensor) -> int:
        return self._first_input + self._target.inputs.index(tensor._target)

    def outTensor(self, index: int) -> Tensor:
        return Tensor(self._target.outputs[index])

    def outId(self, index: int) -> str:
        return self._target.outputs[index].id

    def cloneIntoGraph(self, graph: Graph) -> Op:
        """Copy the operation. Until each is replaced, its tensors are the original's."""
        clone = copy.copy(self._target)
        clone.outputs, clone.after = list(clone.outputs), []
        clone.context, clone.exchange = ExecutionContext.Normal, None
        clone.join(graph._target)
        return clone.handle

    def connectInTensor(self, index: int, tensor_id: str) -> None:
        op, position = self._target, index - self._first_input
        tensor = self._operand(tensor_id)
        if position > len(op.inputs):
            raise not_emulated("Connecting an operation's inputs out of order")
        replaced = dict.fromkeys(op.inputs[position : position + 1], tensor)
        op.inputs = (*op.inputs[:position], tensor, *op.inputs[position + 1 :])
        op.gradients = op.gradients and [
            rule and rule._replace(saved=tuple(replaced.get(t, t) for t in rule.saved))
            for rule in op.gradients
        ]

    def _operand(self, tensor_id: str) -> popxl.Tensor:
        tensor = self._target.graph.get_tensor(tensor_id)
        if tensor._producer and tensor._producer.index >= self._target.index:
            raise not_emulated("Connecting an operation to the result of a later one")
        return tensor

    def createAndConnectOutTensor(self, index: int, tensor_id: str) -> None:
        op = self._target
        like = op.outputs[index] if index < len(op.outputs) else op.callees[0].outputs[index]
        scope = f"{op.graph.name}/"
        name = tensor_id[len(scope) :] if tensor_id.startswith(scope) else tensor_id
        tensor = popxl.Tensor._create(op.graph, like.spec, name)
        tensor._producer, tensor._ipu, tensor._tile_set = op, like._ipu, like._tile_set
        if isinstance(op, engine.View):
            tensor._aliased = tuple(dict.fromkeys(o for t in op.inputs for o in t._owners))
        elif like._aliased and not op.callees:
            tensor._aliased = op.inputs[op.modified[0]]._owners
        op.outputs[index : index + 1] = [tensor]

    def setup(self) -> None:
        op = self._target
        if any(tensor._graph is not op.graph for tensor in (*op.inputs, *op.outputs)):
            raise refusal(f"{op.kind} has an input or output that is not connected.")
        op.place_inputs()

    def disconnectAllInputs(self) -> None:
        self._target.inputs = ()

    def disconnectAllOutputs(self) -> None:
        for tensor in self._target.outputs:
            tensor._producer = None
        self._target.outputs = []


class SubgraphOp(Op):
    """An operation that runs one graph, whose inputs have the same indices as its own."""

    def getCalledGraph(self) -> Graph:
        return Graph(self._target.callees[0])

    def opInToSubgraphInIndex(self, index: int) -> int:
        return index

    def subgraphInToOpInIndex(self, index: int) -> int:
        return index

    def connectInTensor(self, index: int, tensor_id: str) -> None:
        super().connectInTensor(index, tensor_id)
        self._match_parameters()

    def _match_parameters(self) -> None:
        op = self._target
        op.parameters = op.callees[0].inputs[self._first_input :][: len(op.inputs)]

    def addModified(self, index: int, regions: Iterable[Region]) -> None:
        if any(region.is_full for region in regions):
            self._target.modify(index - self._first_input)


class CallOp(SubgraphOp, kind="call"):
    """A call of a graph."""

    def cloneIntoGraph(self, graph: Graph) -> Op:
        clone = super().cloneIntoGraph(graph)
        self._target.callees[0]._call_sites.append(clone._target)
        return clone


class LoopOp(SubgraphOp, kind="repeat"):
    """A loop. Its body's first two inputs, and its first output, belong to the loop itself."""

    _first_input = 2

    def getTripCountValue(self) -> int:
        return self._target.count

    def getNumExplicitInputs(self) -> int:
        return self._first_input + len(self._target.outputs)

    def addLoopInput(self, index: int, tensor_id: str, inner_id: str, overwrite: bool) -> None:
        op, position = self._target, index - self._first_input
        if overwrite or position < len(op.outputs):
            raise not_emulated("Replacing a loop's input, or adding one that it carries")
        tensor, body = self._operand(tensor_id), op.callees[0]
        parameter = popxl.Tensor._create(body, tensor.spec, inner_id[len(body.name) + 1 :])
        body._inputs.insert(index, parameter)
        op.inputs = (*op.inputs[:position], tensor, *op.inputs[position:])
        op.modified = tuple(each if each < position else each + 1 for each in op.modified)
        self._match_parameters()

    def addLoopOutput(self, index: int, tensor_id: str, inner_id: str, overwrite: bool) -> None:
        if not overwrite or tensor_id != self.outId(index):
            raise not_emulated("Adding an output to a loop")
        body = self._target.callees[0]
        body._outputs[1 + index] = body.get_tensor(inner_id)


class IpuCopyOp(Op, kind="ipu_copy"):
    """A copy from one IPU of a replica to another."""

    def getSourceIpu(self, tensor_id: str | None = None) -> int:
        return self._target.ipu

    def connectInTensor(self, index: int, tensor_id: str, source: int | None = None) -> None:
        if source != self._target.ipu:
            raise not_emulated("Changing the source of an ipu_copy")
        super().connectInTensor(index, tensor_id)


class MatMulOp(Op, kind="matmul"):
    """A matrix product."""

    def setAvailableMemoryProportion(self, proportion: float | None) -> None:
        self._target.tuning = proportion


def _plain(name: str, kind: str, op_type: str | None = None) -> Any:
    """Make the class of an operation that has no methods of its own."""
    return type(name, (Op,), {}, kind=kind, op_type=op_type)


AddOp = _plain("AddOp", "add")
DivOp = _plain("DivOp", "div")
DropoutOp = _plain("DropoutOp", "dropout")
GatherOp = _plain("GatherOp", "gather")
GeluOp = _plain("GeluOp", "gelu")
GroupNormOp = _plain("GroupNormOp", "group_norm", "GroupNormalization")
InitOp = _plain("InitOp", "init")
MulOp = _plain("MulOp", "mul")
ReshapeOp = _plain("ReshapeOp", "reshape")
SoftmaxOp = _plain("SoftmaxOp", "softmax")
SplitOp = _plain("SplitOp", "split")
SubtractOp = _plain("SubtractOp", "sub", "Sub")
TransposeOp = _plain("TransposeOp", "transpose")
exchange = SimpleNamespace(
    HostLoadOp=_plain("HostLoadOp", "host_load"), HostStoreOp=_plain("HostStoreOp", "host_store")
)

__getattr__ = missing_names("popart._internal.ir.op")
