"""Describes how a gradient graph connects to its forward graph."""

from __future__ import annotations

from enum import Enum
from typing import Sequence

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
    _provided: tuple[Tensor, ...]
    _saved: tuple[Tensor, ...]
    _required: tuple[Tensor, ...]

    def __init__(self) -> None:
        raise refusal("A GradGraphInfo comes from autodiff.", TypeError)

    @classmethod
    def _create(cls, forward: Graph, backward: Graph, *tensors: Sequence[Tensor]) -> GradGraphInfo:
        info = object.__new__(cls)
        info._forward, info._backward = forward, backward
        info._provided, info._saved, info._required = map(tuple, tensors)
        return info

    @property
    def graph(self) -> Graph:
        return self._backward

    @property
    def forward_graph(self) -> Graph:
        return self._forward

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return self._provided + self._saved

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return self._required

    @property
    def expected_inputs(self) -> tuple[ExpectedConnection, ...]:
        gradients = _connections(ExpectedConnectionType.FwdGrad, self._provided)
        return gradients + _connections(ExpectedConnectionType.Fwd, self._saved)

    @property
    def expected_outputs(self) -> tuple[ExpectedConnection, ...]:
        return _connections(ExpectedConnectionType.FwdGrad, self._required)

    def inputs_dict(self, fwd_call_info: CallSiteInfo) -> dict[Tensor, Tensor]:
        """Connect the gradient graph's activation inputs to one call of the forward graph."""
        if fwd_call_info.called_graph is not self._forward:
            raise refusal(f"That is not a call of {self._forward}.", TypeError)
        parameters = self._backward.inputs[len(self._provided) :]
        return dict(zip(parameters, map(fwd_call_info.graph_to_parent, self._saved)))

    def fwd_graph_ins_to_grad_parent_outs(
        self, grad_call_info: CallSiteInfo
    ) -> dict[Tensor, Tensor]:
        gradients = map(grad_call_info.graph_to_parent, self._backward.outputs)
        return dict(zip(self._required, gradients))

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


def _connections(
    kind: ExpectedConnectionType, tensors: Sequence[Tensor]
) -> tuple[ExpectedConnection, ...]:
    return tuple(ExpectedConnection._create(kind, tensor) for tensor in tensors)
