"""Calls a graph a fixed number of times."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from ...unsupported import not_emulated
from .. import dtypes
from .._engine.control import Loop
from ..errors import refusal
from ..graph import Graph
from ..tensor import Tensor, graph_input, graph_output
from .call import CallSiteInfo, add_call, bind_inputs, is_written


def repeat(
    graph: Graph, repeat_count: int, *inputs: Any, inputs_dict: Mapping[Tensor, Any] | None = None
) -> tuple[Tensor, ...]:
    """The N outputs of each pass become the first N inputs of the next."""
    return repeat_with_info(graph, repeat_count, *inputs, inputs_dict=inputs_dict).outputs


def repeat_with_info(
    graph: Graph,
    repeat_count: int,
    *inputs: Any,
    inputs_dict: Mapping[Tensor, Any] | None = None,
    check_inputs: bool = True,
) -> CallSiteInfo:
    if not check_inputs:
        raise not_emulated("Leaving inputs unconnected with check_inputs=False")
    if repeat_count < 0:
        raise refusal(f"Cannot repeat a graph {repeat_count} times.", ValueError)
    if len(graph.outputs) > len(graph.inputs):
        raise refusal(f"{graph.name} has more outputs than inputs to feed them to.", ValueError)
    for output, parameter in zip(graph.outputs, graph.inputs):
        if (output.shape, output.dtype) != (parameter.shape, parameter.dtype):
            raise refusal(f"The output {output} cannot be fed to the input {parameter}.")
    arguments = bind_inputs(graph, inputs, inputs_dict)
    if len(set(arguments)) < len(arguments):
        raise refusal("repeat cannot take one tensor twice: copy it with ops.identity.")

    body = _loop_body(graph, arguments)
    op = Loop("repeat", arguments, body.inputs[2:], body)
    op.count = repeat_count
    for output in body.outputs[1:]:
        op.add_output_like(output)
    for index, parameter in enumerate(graph.inputs):
        if parameter in graph._by_ref_inputs and _may_change(graph, index):
            op.modify(index)
    return CallSiteInfo(op)


def _may_change(graph: Graph, index: int) -> bool:
    return index < len(graph.outputs) or is_written(graph.inputs[index])


def _loop_body(graph: Graph, arguments: Sequence[Tensor]) -> Graph:
    """Wrap the graph as the SDK does, which shows in `CallSiteInfo.called_graph`."""
    with graph.ir.create_empty_graph(f"{graph.name}__loop_wrapper") as body:
        graph_input((), dtypes.int32, "iteration")
        graph_output(graph_input((), dtypes.bool, "keep_going"))
        inner = [graph_input(t.shape, t.dtype, t.name, meta_shape=t.meta_shape) for t in arguments]
        for output in add_call(graph, inner).outputs:
            graph_output(output)
    return body
