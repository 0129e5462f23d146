"""Each distinct stage as one PopXL graph, with the graph of its gradient."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from typing import Any, Mapping

import torch
from torch import fx, nn

from graphs import Graph
from ipu_lm.backends.custom import POPXL_RULES, substitute_modules
from ipu_lm.backends.popxl.builder import Builder, DeviceTensor, Tensors, identifier
from ipu_lm.backends.popxl.custom_rules import apply_custom_rule, call_whole
from ipu_lm.backends.popxl.rules import RULES, Lowering, Unsupported
from ipu_lm.backends.popxl.shapes import Shapes, Spec, propagate_shapes
from ipu_lm.backends.popxl.tracing import (
    PREVIOUS,
    RESULT,
    Trace,
    operation_name,
    own_name,
    refusal,
    trace_stage,
)
from ipu_lm.program.program import Program

SEED = "random seed"


class StageGraph:
    """A lowered trace. Its inputs are PREVIOUS, streams, parameters and, with dropout, SEED.

    Streams travel as int32 or float32, and so do a last stage's outputs.
    """

    def __init__(
        self, builder: Builder, name: str, trace: Trace, inputs: Mapping[str, Spec], training: bool
    ) -> None:
        self._builder = builder
        last = RESULT not in trace.outputs
        self._start = ("loss" if last else RESULT) if training else None
        shapes = propagate_shapes(trace, inputs, self._start)
        self.outputs = shapes.outputs
        self.streams = tuple(key for key in trace.inputs if key != PREVIOUS)
        self.parameters = tuple(
            key for key, tensor in trace.attributes.items() if isinstance(tensor, nn.Parameter)
        )
        self.graph = builder.ir.create_empty_graph(identifier(name))
        self.inputs: Tensors = {}
        self._outputs: Tensors = {}
        with self.graph:
            self._lower(trace, shapes)
        self._differentiable = [
            key for key in (PREVIOUS, *self.parameters) if key in shapes.differentiable
        ]
        if self._differentiable and self._start:
            self._gradient = builder.transforms.autodiff(
                self.graph,
                grads_provided=[self._outputs[self._start]],
                grads_required=[self.inputs[key] for key in self._differentiable],
            )

    def forward(self, values: Mapping[str, DeviceTensor]) -> tuple[Tensors, Any]:
        """Call the graph. Returns its outputs, and the call that `backward` needs."""
        call = self._builder.ops.call_with_info(self.graph, *(values[key] for key in self.inputs))
        return dict(zip(self._outputs, call.outputs)), call

    def backward(self, call: Any, gradient: DeviceTensor) -> Tensors:
        """From the gradient of the result or loss, those of the inputs that it depends on."""
        if not self._differentiable:
            return {}
        info = self._gradient
        backward = self._builder.ops.call_with_info(
            info.graph, gradient, inputs_dict=info.inputs_dict(call)
        )
        gradients = info.fwd_graph_ins_to_grad_parent_outs(backward)
        return {key: gradients[self.inputs[key]] for key in self._differentiable}

    def _lower(self, trace: Trace, shapes: Shapes) -> None:
        builder, low = self._builder, Lowering(self._builder)
        values = dict(shapes.constants)
        for node, spec in shapes.specs.items():
            if node.op == "get_attr":
                values[node] = self._add_input(low, str(node.target), spec)
            else:
                low.result = spec
                values[node] = _apply_rule(low, node, values)
        for name, node in trace.outputs.items():
            spec = shapes.outputs[name]
            dtype = activation_type(builder, spec) if name == RESULT else stream_type(builder, spec)
            # A new tensor, since a graph's outputs must differ from its inputs and each other.
            self._outputs[name] = builder.ops.identity(low.tensor(values[node], dtype))
            builder.popxl.graph_output(self._outputs[name])
        if low.seed is not None:
            self.inputs[SEED] = low.seed
        order = self.graph.inputs
        self.inputs = dict(sorted(self.inputs.items(), key=lambda item: order.index(item[1])))

    def _add_input(self, low: Lowering, key: str, spec: Spec) -> DeviceTensor:
        builder = self._builder
        dtype = (stream_type if key in self.streams else activation_type)(builder, spec)
        if key not in self.inputs:
            self.inputs[key] = builder.popxl.graph_input(spec.shape, dtype, identifier(key))
        return low.tensor(self.inputs[key], low.popxl.bool if spec.dtype == torch.bool else None)


@dataclass(frozen=True)
class Stage:
    """One use of a StageGraph."""

    graph: StageGraph
    parameters: Mapping[str, str]  # from the StageGraph's inputs to the Graph's parameter names


def lower_stages(builder: Builder, graph: Graph, program: Program) -> list[Stage]:
    """Stages that compute the same on the same shapes share one StageGraph."""
    # A copy without data of its own, so that setting the mode leaves the caller's graph alone.
    model = graph.copy_with(lambda name, tensor: tensor).train(program.training)
    substitute_modules(model, "popxl")
    specs = stream_specs(graph, program)
    shared: dict[Any, StageGraph] = {}
    stages = []
    for index, (name, module) in enumerate(zip(model.stage_names, model.stages)):
        inputs = ([PREVIOUS] if index else []) + list(model.stage_streams[index])
        last = index == len(model.stage_names) - 1
        trace = trace_stage(name, module, inputs, computed_outputs(program) if last else None)
        key = (trace.fingerprint(), specs.get(PREVIOUS))
        if key not in shared:
            shared[key] = StageGraph(builder, name, trace, specs, program.training)
        names = model.stage_parameters(index)
        parameters = {own: names[own_name(own)] for own in shared[key].parameters}
        stages.append(Stage(shared[key], parameters))
        if not last:
            specs[PREVIOUS] = shared[key].outputs[RESULT]
    return stages


def computed_outputs(program: Program) -> list[str]:
    return list(dict.fromkeys([*program.outputs, *(["loss"] if program.training else [])]))


def stream_specs(graph: Graph, program: Program) -> dict[str, Spec]:
    rows = program.batch.micro_batch_size
    return {name: Spec((rows, *each.shape), each.dtype) for name, each in graph.inputs.items()}


def stream_type(builder: Builder, spec: Spec) -> Any:
    return builder.popxl.float32 if spec.dtype.is_floating_point else builder.popxl.int32


def activation_type(builder: Builder, spec: Spec) -> Any:
    return builder.precision if spec.dtype.is_floating_point else builder.popxl.int32


def _apply_rule(low: Lowering, node: fx.Node, values: Mapping[fx.Node, Any]) -> Any:
    name, place = operation_name(node), node.meta["place"]
    args: Any = fx.map_arg(node.args, values.__getitem__)
    kwargs: Any = fx.map_arg(node.kwargs, values.__getitem__)
    if node.target is call_whole or name in POPXL_RULES:
        return apply_custom_rule(low, node, args, kwargs)
    if node.op == "call_method" and f"Tensor.{name}" in RULES:
        name = f"Tensor.{name}"
    if name not in RULES:
        instead = "poptorch, cpu or cuda" if name in ("lstm", "lstm_cell") else "cpu or cuda"
        raise refusal(place, f"it has no rule for `{name}` (see ipu_lm.substitute)", instead)
    try:
        inspect.signature(RULES[name]).bind(low, *args, **kwargs)
    except TypeError as error:
        raise refusal(place, f"it has no rule for `{name}` called so ({error})") from error
    try:
        return RULES[name](low, *args, **kwargs)
    except Unsupported as error:
        raise refusal(place, f"it has no rule for `{name}` {error}") from error
