"""Each distinct stage as one PopXL graph, with the graph of its gradient."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Collection, Mapping, NamedTuple

import torch

from graphs import Graph
from graphs.capture.recording import Node, Recording, ancestors
from ipu_lm.backends.custom import POPXL_RULES
from ipu_lm.backends.decompositions import DECOMPOSITIONS
from ipu_lm.backends.popxl.builder import Builder, DeviceTensor, Tensors, identifier
from ipu_lm.backends.popxl.copies import with_fewer_copies
from ipu_lm.backends.popxl.rules import Lowering
from ipu_lm.backends.recording import boundary_name, record_stages, refusal
from ipu_lm.program.program import Program

SEED = "random seed"

_RECURRENT = {"lstm": "LSTM", "gru": "GRU", "rnn_tanh": "RNN", "rnn_relu": "RNN"}


class Spec(NamedTuple):
    """The shape and PopXL type in which a tensor travels."""

    shape: tuple[int, ...]
    dtype: Any


class StageGraph:
    """A lowered recording.

    Its inputs are the tensors of the previous boundary, streams, parameters and, with dropout,
    SEED. Its outputs are those of its own boundary or, in the last stage, the output streams.
    A tensor that only rides along never enters the graph.
    """

    def __init__(
        self, builder: Builder, name: str, recording: Recording, graded: Collection[str]
    ) -> None:
        """Lower a recording. `graded` names the outputs that get a gradient from later stages."""
        self._builder, self.graded = builder, tuple(graded)
        outputs = named_outputs(recording)
        self._last = isinstance(recording.outputs, dict)
        self.outputs = {key: self._spec(node, self._last) for key, node in outputs.items()}
        self.streams = tuple(key for key in recording.named("input") if not _is_boundary(key))
        self.parameters = tuple(recording.named("parameter"))
        self._riders = {
            key: node.target
            for key, node in outputs.items()
            if node.kind == "input" and _is_boundary(node.target) and not self._last
        }
        self._computed = {key: node for key, node in outputs.items() if key not in self._riders}
        self._transposed = _only_transposed(recording)
        self.inputs: Tensors = {}
        self._outputs: Tensors = {}
        self.graph = builder.ir.create_empty_graph(identifier(name))
        with self.graph:
            self._lower(with_fewer_copies(Recording.of(recording.nodes, self._computed)))
        self._provided = [key for key in graded if key in self._computed]
        self._required = gradient_sources(recording, self._provided)
        if self._provided:
            self._gradient = builder.transforms.autodiff(
                self.graph,
                grads_provided=[self._outputs[key] for key in self._provided],
                grads_required=[self.inputs[key] for key in self._required],
            )

    def forward(self, values: Mapping[str, DeviceTensor]) -> tuple[Tensors, Any]:
        """Call the graph. Returns its outputs, and the call that `backward` needs."""
        outputs, call = {key: values[source] for key, source in self._riders.items()}, None
        if self._outputs:
            arguments = (self._turned(key, values[key]) for key in self.inputs)
            call = self._builder.ops.call_with_info(self.graph, *arguments)
            outputs.update(zip(self._outputs, call.outputs))
        return outputs, call

    def backward(self, call: Any, given: Mapping[str, DeviceTensor]) -> Tensors:
        """Return the inputs' gradients, given those of the `graded` outputs."""
        gradients = {}
        if self._provided:
            info = self._gradient
            backward = self._builder.ops.call_with_info(
                info.graph,
                *(given[key] for key in self._provided),
                inputs_dict=info.inputs_dict(call),
            )
            results = info.fwd_graph_ins_to_grad_parent_outs(backward)
            gradients = {
                key: self._turned(key, results[self.inputs[key]]) for key in self._required
            }
        for key, source in self._riders.items():
            if key in self.graded:
                gradients[source] = (
                    gradients[source] + given[key] if source in gradients else given[key]
                )
        return gradients

    def _turned(self, key: str, tensor: DeviceTensor) -> DeviceTensor:
        """Transpose a linear layer's weight outside the graph, where a view needs no gradient."""
        return self._builder.ops.transpose_(tensor) if key in self._transposed else tensor

    def _spec(self, node: Node, is_stream: bool) -> Spec:
        """Choose a tensor's type for transfers. Streams are 32-bit, and booleans become int32."""
        assert node.shape is not None and node.dtype is not None
        popxl = self._builder.popxl
        if node.dtype == torch.float16 and not is_stream:
            return Spec(node.shape, popxl.float16)
        return Spec(node.shape, popxl.float32 if node.dtype.is_floating_point else popxl.int32)

    def _lower(self, recording: Recording) -> None:
        ops, low = self._builder.ops, Lowering(self._builder)
        values: dict[Node, Any] = {}
        for node in recording.nodes:
            if not node.varies:
                values[node] = node.value
            elif node.kind != "call":
                values[node] = self._add_input(low, node)
            elif node.name == "t" and node.args[0].target in self._transposed:
                values[node] = values[node.args[0]]
            elif node.name in _RECURRENT and node.name not in POPXL_RULES:
                raise refusal("popxl", node.place, f"PopXL has no {_RECURRENT[node.name]}")
            else:
                values[node] = low.call(node, values)
        for key, node in recording.outputs.items():
            tensor = low.tensor(values[node], self.outputs[key].dtype)
            # A new tensor, since a graph's outputs must differ from its inputs and each other.
            # PopART would fold a constant's copy, and so drop the digest in its name.
            new = ops.identity(tensor) if node.varies else ops.init(*self.outputs[key]) + tensor
            self._outputs[key] = new
            self._builder.popxl.graph_output(new)
        if low.seed is not None:
            self.inputs[SEED] = low.seed
        order = self.graph.inputs
        self.inputs = dict(sorted(self.inputs.items(), key=lambda item: order.index(item[1])))

    def _add_input(self, low: Lowering, node: Node) -> DeviceTensor:
        assert node.dtype is not None
        if node.dtype.is_complex:
            raise refusal("popxl", node.place, f"{node.target!r} holds complex numbers")
        spec = self._spec(node, node.target in self.streams)
        if node.target in self._transposed:
            spec = spec._replace(shape=spec.shape[::-1])
        self.inputs[node.target] = low.popxl.graph_input(*spec, identifier(node.target))
        return low.tensor(self.inputs[node.target], low.type_for(node.dtype))


@dataclass(frozen=True)
class Stage:
    """One use of a StageGraph."""

    graph: StageGraph
    parameters: Mapping[str, str]  # from the StageGraph's inputs to the Graph's parameter names


def lower_stages(builder: Builder, graph: Graph, program: Program) -> list[Stage]:
    """Lower each stage to PopXL.

    Stages that compute the same on the same shapes share one StageGraph.
    """
    recordings = record_stages(
        graph, program, "popxl", DECOMPOSITIONS, POPXL_RULES, builder.target.precision
    )
    # Going back from the loss, find the outputs of each stage that a gradient passes through.
    graded, wanted = [], ["loss"] if program.training else []
    for recording in reversed(recordings):
        graded.append(tuple(key for key in sorted(wanted) if gradient_sources(recording, [key])))
        wanted = list(filter(_is_boundary, gradient_sources(recording, wanted)))

    shared: dict[Any, StageGraph] = {}
    stages = []
    for index, (recording, outputs) in enumerate(zip(recordings, reversed(graded))):
        key = (recording.fingerprint(), outputs)
        if key not in shared:
            shared[key] = StageGraph(builder, graph.stage_names[index], recording, outputs)
        names = graph.stage_parameters(index)
        stages.append(Stage(shared[key], {own: names[own] for own in shared[key].parameters}))
    return stages


def named_outputs(recording: Recording) -> dict[str, Node]:
    """A boundary's tensors go by the names that the next stage knows them by."""
    if isinstance(recording.outputs, dict):
        return recording.outputs
    return {boundary_name(position): node for position, node in enumerate(recording.outputs)}


def gradient_sources(recording: Recording, outputs: Collection[str]) -> list[str]:
    """The inputs and parameters that get a gradient from the named outputs."""
    nodes = named_outputs(recording)
    reached = ancestors([nodes[key] for key in outputs], lambda node: not node.requires_grad)
    return [
        node.target
        for node in recording.nodes
        if node in reached and node.requires_grad and node.kind != "call"
    ]


def _only_transposed(recording: Recording) -> set[str]:
    """The parameters that nothing reads but aten's `t`."""
    others = [
        node.sources for node in recording.nodes if node.target is not torch.ops.aten.t.default
    ]
    read = set(named_outputs(recording).values()).union(*others)
    return {name for name, node in recording.named("parameter").items() if node not in read}


def _is_boundary(name: str) -> bool:
    return name.rstrip("0123456789") == boundary_name(0)[:-1]
