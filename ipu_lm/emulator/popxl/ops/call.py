"""Calls a graph."""

from __future__ import annotations

from typing import Any, Iterable, Mapping, Sequence

from ...unsupported import not_emulated
from .._engine.control import Call, ControlOp, Loop
from ..context import gcg
from ..errors import refusal
from ..graph import Graph
from ..tensor import Tensor, check_in_graph


class CallSiteInfo:
    """Relates the tensors around one call to those inside the called graph."""

    def __init__(self, subgraph_op: ControlOp) -> None:
        self._site = subgraph_op
        # A loop's body has a counter and a flag before its inputs, and the flag as an output.
        self._hidden_inputs, self._hidden_outputs = (2, 1) if type(subgraph_op) is Loop else (0, 0)

    @property
    def _op(self) -> Any:
        return self._site.handle

    @property
    def called_graph(self) -> Graph:
        return self._site.callees[0]

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return self._site.inputs

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return tuple(self._site.outputs)

    def parent_input(self, idx: int) -> Tensor:
        if idx < self._hidden_inputs:
            raise refusal(f"The call has no input {idx}.", IndexError)
        return self._site.inputs[idx - self._hidden_inputs]

    def parent_output(self, idx: int) -> Tensor:
        return self._site.outputs[idx]

    def graph_to_parent_input_index(self, idx: int) -> int:
        return idx

    def parent_to_graph_input_index(self, idx: int) -> int:
        return idx

    def graph_to_parent_output_index(self, idx: int) -> int:
        return idx - self._hidden_outputs

    def parent_to_graph_output_index(self, idx: int) -> int:
        return idx + self._hidden_outputs

    def graph_to_parent(self, graph_tensor: Tensor) -> Tensor:
        if graph_tensor in self._site.parameters:
            return self._site.inputs[self._site.parameters.index(graph_tensor)]
        results = self.called_graph.outputs[self._hidden_outputs :]
        if graph_tensor in results:
            return self._site.outputs[results.index(graph_tensor)]
        raise refusal(f"{graph_tensor} is no input or output of {self.called_graph}.", ValueError)

    def _input_index(self, parent_tensor: Tensor) -> int:
        if parent_tensor not in self._site.inputs:
            raise refusal(f"{parent_tensor} is not an input of this call.", ValueError)
        return self._site.inputs.index(parent_tensor)

    def parent_to_graph(self, parent_tensor: Tensor) -> Tensor:
        return self._site.parameters[self._input_index(parent_tensor)]

    def set_parent_input_modified(
        self, parent_tensor: Tensor, infer_modified_regions: bool = False
    ) -> None:
        """Copy this input back after the call, as if it had been passed by reference."""
        index = self._input_index(parent_tensor)
        if self._site.inputs.count(parent_tensor) > 1:
            raise refusal(f"{parent_tensor} is passed twice, so it cannot be by reference.")
        if not infer_modified_regions or is_written(self._site.parameters[index]):
            self._site.modify(index)


def is_written(tensor: Tensor) -> bool:
    return any(op.writes(tensor) for op in tensor._graph._ops)


def bind_inputs(
    graph: Graph, inputs: Iterable[Any] | None, inputs_dict: Mapping[Tensor, Any] | None
) -> list[Tensor]:
    """Return the caller's tensor for each input of `graph`, making constants of other values."""
    if graph.ir is not gcg().ir or graph is gcg() or graph is graph.main_graph:
        raise refusal(f"{graph} cannot be called from {gcg()}.", ValueError)
    positional: list[Any] = []
    for given in inputs or ():
        is_group = isinstance(given, Iterable) and not isinstance(given, str)
        positional.extend(given if is_group else [given])
    if len(positional) > len(graph.inputs):
        problem = f"{graph.name} takes {len(graph.inputs)} inputs, not {len(positional)}."
        raise refusal(problem, ValueError)

    bound = dict(zip(graph.inputs, positional))
    parameters = set(graph.inputs)
    for parameter, given in (inputs_dict or {}).items():
        if parameter not in parameters:
            raise refusal(f"{parameter} is not an input of {graph.name}.", ValueError)
        if parameter in bound:
            raise refusal(f"{parameter} is given twice.", ValueError)
        bound[parameter] = given
    missing = [parameter for parameter in graph.inputs if parameter not in bound]
    if missing:
        raise refusal(f"Not enough inputs for {graph.name}. Missing: {missing}.", ValueError)
    return [_argument(parameter, bound[parameter]) for parameter in graph.inputs]


def _argument(parameter: Tensor, given: Any) -> Tensor:
    try:
        tensor = parameter._ensure_tensor(given)
    except ValueError:
        raise refusal(f"Cannot make a tensor for {parameter} of {given!r}.", TypeError) from None
    check_in_graph(gcg(), tensor)
    if tensor._spec.to_tuple() != parameter._spec.to_tuple():
        raise refusal(f"{parameter.id} takes {parameter.spec}, but {tensor.id} is {tensor.spec}.")
    return tensor


def add_call(graph: Graph, arguments: Sequence[Tensor]) -> CallSiteInfo:
    op = Call("call", arguments, graph.inputs, graph)
    for output in graph.outputs:
        op.add_output_like(output)
    graph._call_sites.append(op)
    info = CallSiteInfo(op)
    for parameter, argument in zip(graph.inputs, arguments):
        if parameter in graph._by_ref_inputs:
            info.set_parent_input_modified(argument)
    return info


def call(
    graph: Graph, *inputs: Any, inputs_dict: Mapping[Tensor, Any] | None = None
) -> tuple[Tensor, ...]:
    return call_with_info(graph, *inputs, inputs_dict=inputs_dict).outputs


def call_with_info(
    graph: Graph,
    *inputs: Any,
    inputs_dict: Mapping[Tensor, Any] | None = None,
    check_inputs: bool = True,
) -> CallSiteInfo:
    if not check_inputs:
        raise not_emulated("Leaving inputs unconnected with check_inputs=False")
    return add_call(graph, bind_inputs(graph, inputs, inputs_dict))
