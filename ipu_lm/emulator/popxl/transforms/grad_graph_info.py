"""Describes how a gradient graph connects to its forward graph."""

from __future__ import annotations

from enum import Enum
from typing import Any, Sequence

from ..errors import refusal
from ..graph import Graph
from ..ops.call import CallSiteInfo
from ..tensor import Tensor


class ExpectedConnectionType(Enum):
    Fwd = "Fwd"
    FwdGrad = "FwdGrad"


class ExpectedConnection:
    """An input or output of a gradient graph: a forward tensor, or the gradient of one."""

    _type: ExpectedConnectionType
    _tensor: Tensor

    def __init__(self) -> None:
        raise refusal("Connections come from autodiff.", TypeError)

    @classmethod
    def _create(cls, kind: ExpectedConnectionType, tensor: Tensor) -> ExpectedConnection:
        connection = object.__new__(cls)
        connection._type, connection._tensor = kind, tensor
        return connection

    @classmethod
    def _from_pb(cls, fwd_graph: Any, pb_ec: Any) -> ExpectedConnection:
        return cls._create(pb_ec.type, Graph._from_pb(fwd_graph).get_tensor(pb_ec.fwdId))

    @property
    def _pb_ec(self) -> Any:
        from ...popart._internal import ir

        return ir.ExpectedConnection(self._tensor.id, self._type)

    @property
    def connection_type(self) -> ExpectedConnectionType:
        return self._type

    @property
    def fwd_tensor(self) -> Tensor:
        return self._tensor

    def __repr__(self) -> str:
        return f"({self._type}, {self._tensor})"


class GradGraphInfo:
    """The result of autodiff."""

    _forward: Graph
    _backward: Graph
    _expected_inputs: tuple[ExpectedConnection, ...]
    _expected_outputs: tuple[ExpectedConnection, ...]

    def __init__(self) -> None:
        raise refusal("A GradGraphInfo comes from autodiff.", TypeError)

    @classmethod
    def _create(
        cls, forward: Graph, backward: Graph, *connections: Sequence[ExpectedConnection]
    ) -> GradGraphInfo:
        info = object.__new__(cls)
        info._forward, info._backward = forward, backward
        info._expected_inputs, info._expected_outputs = map(tuple, connections)
        return info

    @classmethod
    def _from_pb(cls, ir: Any, fwd_graph: Any, pb_bwd_info: Any) -> GradGraphInfo:
        (backward,) = (graph for graph in ir.getAllGraphs() if graph.id == pb_bwd_info.bwdGraphId)
        inputs, outputs = (
            [ExpectedConnection._from_pb(fwd_graph, each) for each in connections]
            for connections in (pb_bwd_info.expectedInputs, pb_bwd_info.expectedOutputs)
        )
        return cls._create(Graph._from_pb(fwd_graph), Graph._from_pb(backward), inputs, outputs)

    @property
    def graph(self) -> Graph:
        return self._backward

    @property
    def forward_graph(self) -> Graph:
        return self._forward

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return tuple(connection.fwd_tensor for connection in self._expected_inputs)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return tuple(connection.fwd_tensor for connection in self._expected_outputs)

    @property
    def expected_inputs(self) -> tuple[ExpectedConnection, ...]:
        return self._expected_inputs

    @property
    def expected_outputs(self) -> tuple[ExpectedConnection, ...]:
        return self._expected_outputs

    def inputs_dict(self, fwd_call_info: CallSiteInfo) -> dict[Tensor, Tensor]:
        """Connect the gradient graph's activation inputs to one call of the forward graph."""
        if fwd_call_info.called_graph is not self._forward:
            raise refusal(f"That is not a call of {self._forward}.", TypeError)
        return {
            parameter: fwd_call_info.graph_to_parent(connection.fwd_tensor)
            for parameter, connection in zip(self._backward.inputs, self._expected_inputs)
            if connection.connection_type is ExpectedConnectionType.Fwd
        }

    def fwd_graph_ins_to_grad_parent_outs(
        self, grad_call_info: CallSiteInfo
    ) -> dict[Tensor, Tensor]:
        gradients = map(grad_call_info.graph_to_parent, self._backward.outputs)
        return dict(zip(self.outputs, gradients))

    def fwd_parent_ins_to_grad_parent_outs(
        self, fwd_call_info: CallSiteInfo, grad_call_info: CallSiteInfo
    ) -> dict[Tensor, Tensor]:
        gradients = self.fwd_graph_ins_to_grad_parent_outs(grad_call_info)
        return {fwd_call_info.graph_to_parent(t): grad for t, grad in gradients.items()}

    def __repr__(self) -> str:
        return (
            f"GradGraphInfo[graph={self._backward.id} expected_inputs={self.expected_inputs} "
            f"expected_outputs={self.expected_outputs}]"
        )
