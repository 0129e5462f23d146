"""Builds the graph that computes another graph's gradients."""

from __future__ import annotations

from typing import Any, Iterable, Mapping, Sequence

import torch

from ...unsupported import not_emulated
from .. import ops
from .._engine.control import Branch, Call
from .._engine.op import Gradient, Kernel, Op, compute
from ..context import _setting
from ..errors import refusal
from ..graph import Graph
from ..ops.call import CallSiteInfo
from ..tensor import Tensor, check_in_graph, graph_input, graph_output
from .grad_graph_info import ExpectedConnection, ExpectedConnectionType, GradGraphInfo

__all__ = ["ExpectedConnection", "ExpectedConnectionType", "GradGraphInfo", "autodiff"]

# For the gradients of these inputs the SDK asks for both operands and the result, used or not.
_KEEP_EVERYTHING = {"mul": (0, 1), "div": (0, 1), "pow": (0, 1), "sub": (1,), "fmod": (0,)}


def autodiff(
    graph: Graph,
    grads_provided: Iterable[Tensor] | None = None,
    grads_required: Iterable[Tensor] | None = None,
    called_graphs_grad_info: Mapping[Graph, GradGraphInfo] | None = None,
    return_all_grad_graphs: bool = False,
) -> Any:
    """Differentiate `graph`, and return a GradGraphInfo, or one for each graph involved.

    The activations that the gradients need are appended to the outputs of `graph` and of
    every call of it, including calls made earlier.
    """
    provided = list(graph.outputs if grads_provided is None else grads_provided)
    required = list(graph.inputs if grads_required is None else grads_required)
    check_in_graph(graph, *provided, *required)
    if len(set(provided)) < len(provided):
        raise refusal(f"A gradient is provided twice, among those of {provided}.")
    known = dict(called_graphs_grad_info or {})
    if graph not in known:
        # The gradient graph is ordered by data alone, whatever block this call is in.
        with _setting("in_sequence", None), _setting("name_scopes", ()):
            known[graph] = _Backward(graph, known).build(provided, required)
    return known if return_all_grad_graphs else known[graph]


class _Backward:
    """The gradient graph of one forward graph, while it grows."""

    def __init__(self, forward: Graph, known: dict[Graph, GradGraphInfo]) -> None:
        self._forward = forward
        self._known = known
        self._gradients: dict[Tensor, Tensor] = {}
        self._saved: dict[Tensor, Tensor] = {}
        self._wanted: set[Tensor] = set()

    def build(self, provided: Sequence[Tensor], required: Sequence[Tensor] | None) -> GradGraphInfo:
        """With `required` None, return whichever gradients of inputs can be reached."""
        self._differentiate_callees()
        float_inputs = [t for t in self._forward.inputs if t.dtype.is_floating_point]
        self._wanted = set(float_inputs if required is None else required)
        for op in self._forward._ops:
            if not self._wanted.isdisjoint(op.inputs):
                self._wanted.update(op.outputs)

        with self._forward.ir.create_empty_graph(f"{self._forward.name}_grad") as backward:
            for tensor in provided:
                self._gradients[tensor] = _input_like(tensor, f"Gradient___{tensor.name}")
            for op in reversed(self._forward._ops):
                with _setting("ipu", op.ipu), _setting("tile_set", op.tile_set):
                    self._visit(op)
            if required is None:
                required = [tensor for tensor in float_inputs if tensor in self._gradients]
            for tensor in required:
                if tensor not in self._gradients:
                    raise refusal(f"No gradient reaches {tensor}: leave it out of grads_required.")
                graph_output(self._gradients[tensor])

        # The SDK lists the activations by id, not in order of use.
        saved = sorted(self._saved, key=lambda tensor: tensor.id)
        backward._inputs[len(provided) :] = [self._saved[tensor] for tensor in saved]
        self._expose(saved)
        value, gradient = ExpectedConnectionType.Fwd, ExpectedConnectionType.FwdGrad
        inputs = _connections(gradient, provided) + _connections(value, saved)
        outputs = _connections(gradient, required)
        return GradGraphInfo._create(self._forward, backward, inputs, outputs)

    def _differentiate_callees(self) -> None:
        for op in self._forward._ops:
            if op.modified:
                problem = f"autodiff cannot take {self._forward.name}: {op.kind} writes in place."
                raise refusal(problem, line=op.line)
            if isinstance(op, Call) and op.callees[0] not in self._known:
                callee = op.callees[0]
                if not callee._differentiable_as_callee:
                    problem = (
                        f"{callee.name} is marked as unsafe to autodiff, so it needs an entry in "
                        "called_graphs_grad_info."
                    )
                    raise refusal(problem, line=op.line)
                provided = [t for t in dict.fromkeys(callee.outputs) if t.dtype.is_floating_point]
                self._known[callee] = _Backward(callee, self._known).build(provided, None)

    def _visit(self, op: Op) -> None:
        if self._wanted.isdisjoint(op.inputs) or self._gradients.keys().isdisjoint(op.outputs):
            return
        if isinstance(op, Call):
            self._visit_call(op)
        elif isinstance(op, Branch):
            raise not_emulated("The gradient of conditional")
        elif op.reverse:
            self._add(op.inputs[0], op.reverse(self._gradients[op.outputs[0]]))
        elif op.gradients is None:
            raise refusal(f"PopXL defines no gradient for {op.kind}.", line=op.line)
        else:
            for tensor, rule in zip(op.inputs, op.gradients):
                if rule is not None and tensor in self._wanted:
                    self._add(tensor, self._apply(op, rule, tensor))

    def _apply(self, op: Op, rule: Gradient, tensor: Tensor) -> Tensor:
        incoming = [self._gradient_or_zero(t) for t in op.outputs[: op.graded_outputs]]
        saved = [self._save(op.outputs[t] if isinstance(t, int) else t) for t in rule.saved]
        if any(tensor is op.inputs[index] for index in _KEEP_EVERYTHING.get(op.kind, ())):
            for kept in (*op.inputs, *op.outputs):
                self._save(kept)
        formula, shape = rule.kernel, tensor.shape

        def kernel(*values: torch.Tensor) -> torch.Tensor:
            gradient = formula(*values)
            return gradient if gradient.shape == shape else gradient.sum_to_size(shape)

        def add(kernel: Kernel, inputs: list[Tensor], like: Tensor, exact: bool) -> Tensor:
            result = compute(f"{op.kind}_grad", kernel, [*inputs, *saved], like.spec, exact=exact)
            result._graph._ops[-1].line, result._graph._ops[-1].product = op.line, op.product
            return result

        if rule.prepare:
            incoming = [add(rule.prepare, incoming, incoming[0], exact=False)]
        # Even moved elements need rounding if they are summed over a broadcast, or narrowed.
        fits = sum(t.nelms for t in incoming) <= tensor.nelms and incoming[0].dtype is tensor.dtype
        return add(kernel, incoming, tensor, exact=rule.exact and fits)

    def _visit_call(self, op: Call) -> None:
        info, site = self._known[op.callees[0]], CallSiteInfo(op)
        arguments = []
        for connection in info.expected_inputs:
            inner = connection.fwd_tensor
            if connection.connection_type is ExpectedConnectionType.Fwd:
                arguments.append(self._save(site.graph_to_parent(inner)))
                continue
            outer = [t for t, same in zip(op.outputs, op.callees[0].outputs) if same is inner]
            first, *others = map(self._gradient_or_zero, outer)
            arguments.append(sum(others, first))
        for inner, gradient in zip(info.outputs, ops.call(info.graph, *arguments)):
            if site.graph_to_parent(inner) in self._wanted:
                self._add(site.graph_to_parent(inner), gradient)

    def _add(self, tensor: Tensor, gradient: Tensor) -> None:
        if tensor in self._gradients:
            gradient = ops.add(self._gradients[tensor], gradient)
        self._gradients[tensor] = gradient

    def _gradient_or_zero(self, tensor: Tensor) -> Tensor:
        if tensor in self._gradients:
            return self._gradients[tensor]
        return ops.init(tensor.shape, tensor.dtype, meta_shape=tensor.meta_shape)

    def _save(self, tensor: Tensor) -> Tensor:
        if tensor not in self._saved:
            self._saved[tensor] = _input_like(tensor, tensor.name)
        return self._saved[tensor]

    def _expose(self, saved: Sequence[Tensor]) -> None:
        visible = {*self._forward.inputs, *self._forward.outputs}
        for tensor in saved:
            if tensor not in visible:
                self._forward._outputs.append(tensor)
                for call in self._forward._call_sites:
                    call.add_output_like(tensor)


def _connections(
    kind: ExpectedConnectionType, tensors: Sequence[Tensor]
) -> list[ExpectedConnection]:
    return [ExpectedConnection._create(kind, tensor) for tensor in tensors]


def _input_like(tensor: Tensor, name: str) -> Tensor:
    return graph_input(tensor.shape, tensor.dtype, name, meta_shape=tensor.meta_shape)
