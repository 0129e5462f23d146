"""Any model as a Graph, whose stages call the model's own submodules."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from typing import Any, Callable, Collection, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from graphs.capture import losses
from graphs.capture.blueprint import Blueprint, Forward
from graphs.capture.cutting import find_blocks
from graphs.capture.heads import with_fused_heads
from graphs.capture.padding import IGNORED_LABEL, pad_to
from graphs.capture.recording import CaptureError, Node, Recording, call, leaves, map_leaves
from graphs.closures import borrow_parameters
from graphs.graph import Boundary, Graph, Stream, flatten_boundary
from graphs.operations import kernel_of, linear_cross_entropy

_ROWS = 2


class CapturedGraph(Graph):
    """A model cut into stages. Its submodules, parameters and buffers are the model's own.

    `forward(model, streams)` returns the outputs by name, and by default the model itself does.
    A scalar `loss` among them must be a mean, or a sum of means. `examples` has a row or more of
    each input. Each of `blocks`, by default those in the model's lists, becomes a stage.

    Nothing here compares it with the model: `graphs.capture.checking.verify` does.
    """

    model: nn.Module

    def __init__(
        self,
        model: nn.Module,
        inputs: Mapping[str, Stream],
        examples: Mapping[str, Tensor],
        forward: Forward = lambda model, streams: model(**streams),
        blocks: Collection[str] | None = None,
    ) -> None:
        nn.Module.__init__(self)
        self.inputs, self.segments = dict(inputs), None
        self.float32_parameters = _kept_in_float32(model)
        self.call_model = forward
        blocks = find_blocks(model) if blocks is None else blocks
        self.blueprint = Blueprint(
            model,
            forward,
            inputs,
            {n: examples[n] for n in inputs},
            blocks,
            self.float32_parameters,
        )
        shapes = {name: (_ROWS, *stream.shape) for name, stream in inputs.items()}
        modes = [self.blueprint.parts(shapes, torch.float32, mode) for mode in (True, False)]
        self.outputs = _output_streams(modes[0][-1].outputs)
        self.stage_names = tuple(self.blueprint.stage_names)
        self.stage_streams = (tuple(inputs),) * len(self.stage_names)
        tensors = dict(model.named_parameters(), **dict(model.named_buffers()))
        self._stages = tuple(
            CapturedStage(self, model, tensors, index, parts)
            for index, parts in enumerate(zip(*modes))
        )
        vars(self)["model"] = model  # not as a child, which would give every name a prefix
        for registry in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
            vars(self)[registry] = vars(model)[registry]
        self.training = model.training
        narrowed = (t for n, t in self.named_parameters() if n not in self.float32_parameters)
        precision = Precision(next(filter(torch.is_floating_point, narrowed), None))
        for stage in self.stages:
            stage.training, stage.precision = model.training, precision

    @property
    def stages(self) -> tuple[CapturedStage, ...]:
        return self._stages

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        """Yield the model's parameters, without those that it never uses."""
        used = {id(tensor) for stage in self.stages for tensor in stage.parameters()}
        return (each for each in super().named_parameters(*args, **kwargs) if id(each[1]) in used)

    def train(self, mode: bool = True) -> CapturedGraph:
        self.model.train(mode)
        self.training = mode
        for stage in self.stages:
            stage.train(mode)
        return self

    def keep_outputs(self, names: Collection[str]) -> None:
        last = self.stages[-1]
        last.outputs = {name: each for name, each in (last.outputs or {}).items() if name in names}

    def drop_padding(self, streams: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        if not self.blueprint.skips_padding:
            return streams
        trimmed = {**streams, **self.blueprint.sequences.trim(streams)}
        try:
            self.stages[0].part(trimmed)
        except CaptureError:  # The model can't take rows of this length.
            return streams
        return trimmed

    def row_lengths(self, streams: Mapping[str, Tensor]) -> np.ndarray | None:
        blueprint = self.blueprint
        return blueprint.sequences.total_lengths(streams) if blueprint.skips_padding else None

    def weigh_labels(self, streams: Mapping[str, Any]) -> np.ndarray | None:
        shapes = {name: (_ROWS, *streams[name].shape[1:]) for name in self.blueprint.inputs}
        last = self.blueprint.parts(shapes, torch.float32, True)[-1]
        loss = last.outputs.get("loss")
        if not isinstance(loss, list):
            # A loss for each label leaves out those that are ignored, as a mean does.
            for name in self.blueprint.sequences.labels if loss else ():
                if shapes[name] == loss.shape:
                    return (np.asarray(streams[name]) != IGNORED_LABEL).astype(np.float32)
            return None
        counting = Recording.of(last.nodes, [mean.labels for mean in loss])
        rows, counts = len(next(iter(streams.values()))), []
        for start in range(0, rows, _ROWS):
            chosen = np.arange(start, start + _ROWS) % rows
            given = {
                name: torch.as_tensor(streams[name][chosen]) for name in counting.named("input")
            }
            terms = self.stages[-1].replay(counting, given, torch.device("cpu"))
            counts.append([np.broadcast_to(labels.per_row(_ROWS), _ROWS) for labels in terms])
        return losses.row_weights(np.concatenate(counts, 1).T[:rows])


@dataclass(frozen=True)
class Precision:
    """Shows the precision of a back end's copy of a graph, by the type of one parameter."""

    parameter: Tensor | None

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.parameter is None else self.parameter.dtype


class ReplayingStage(nn.Module):
    """A stage that replays recordings, and holds the modules and tensors that they use."""

    def __init__(
        self, parts: Sequence[Recording], model: nn.Module, tensors: Mapping[str, Tensor]
    ) -> None:
        super().__init__()
        self._own_names: dict[str, str] = {}
        for part in parts:
            for node in part.nodes:
                if node.kind == "module":
                    self._adopt(node.target, model.get_submodule(node.target), self.add_module)
                for source in leaves((node.args, node.kwargs), Node):
                    if source.kind in ("parameter", "buffer"):
                        register = getattr(self, f"register_{source.kind}")
                        self._adopt(source.target, tensors[source.target], register)
        borrow_parameters(self, {id(parameter) for parameter in model.parameters()})
        self.precision = Precision(None)
        steps = [
            (n.kind == "module" or n.name, n.shape) for n in parts[0].nodes if n.args or n.kwargs
        ]
        self.digest = hashlib.sha256(repr(steps).encode()).hexdigest()

    def _adopt(self, path: str, value: Any, register: Callable[[str, Any], None]) -> None:
        """Register one of the model's modules or tensors on this stage.

        Stages that do the same get the same names, so that a back end can compile them once.
        """
        if path not in self._own_names:
            name = path.rpartition(".")[2]
            name = "block" if name.isdigit() else name
            while hasattr(self, name):
                name += "_"
            register(name, value)
            self._own_names[path] = name

    def replay(self, part: Recording, inputs: Mapping[str, Tensor], device: torch.device) -> Any:
        values: dict[Node, Any] = {}
        for node in part.nodes:
            if node.kind == "input":
                values[node] = inputs[node.target]
            elif node.kind == "constant":
                values[node] = node.value.to(device)
            elif node.kind == "module":
                values[node] = call(node, getattr(self, self._own_names[node.target]), values)
            elif node.kind == "call":
                values[node] = call(node.on(device), node.target, values)
            elif node.target in self._own_names:
                values[node] = getattr(self, self._own_names[node.target])
        return map_leaves(values.get, part.outputs, Node)


class CapturedStage(ReplayingStage):
    """Replays one part of a model. It is given every stream, since their shapes matter."""

    def __init__(
        self,
        graph: CapturedGraph,
        model: nn.Module,
        tensors: Mapping[str, Tensor],
        index: int,
        parts: Sequence[Recording],
    ) -> None:
        super().__init__(parts, model, tensors)
        self._blueprint, self._index = graph.blueprint, index
        self.outputs = dict(graph.outputs) if index == len(graph.stage_names) - 1 else None

    def replaced(self, model: nn.Module) -> list[str]:
        """The modules and tensors of this stage in whose place `model` now has others."""
        present: dict[str, Any] = dict(model.named_modules(remove_duplicate=False))
        present.update((*model.named_parameters(), *model.named_buffers()))
        own = self._own_names.items()
        return [path for path, name in own if present.get(path) is not getattr(self, name)]

    def part(self, streams: Mapping[str, Tensor]) -> Recording:
        shapes = {name: stream.shape for name, stream in streams.items()}
        return self._blueprint.parts(shapes, self.precision.dtype, self.training)[self._index]

    def forward(self, previous: Boundary | None = None, **streams: Tensor) -> Any:
        part, first = self.part(streams), next(iter(streams.values()))
        given = {f"previous {n}": tensor for n, tensor in enumerate(flatten_boundary(previous))}
        if self.outputs is None:
            result = self.replay(part, {**streams, **given}, first.device)
            return result[0] if len(result) == 1 else result
        part = Recording.of(part.nodes, {name: part.outputs[name] for name in self.outputs})
        if kernel_of(linear_cross_entropy):
            part = with_fused_heads(part, lambda path: getattr(self, self._own_names[path]))
        results = self.replay(part, {**streams, **given}, first.device)
        if isinstance(results.get("loss"), list):
            results["loss"] = losses.row_losses(results["loss"], len(first))
        return {name: pad_to(results[name], self.outputs[name].shape) for name in results}


def _output_streams(outputs: Mapping[str, Any]) -> dict[str, Stream]:
    streams = {}
    for name, output in outputs.items():
        if isinstance(output, list):
            streams[name] = Stream((len(output),) if len(output) > 1 else (), torch.float32)
        elif output.shape[:1] == (_ROWS,):
            dtype = torch.float32 if output.dtype.is_floating_point else output.dtype
            streams[name] = Stream(output.shape[1:], dtype)
        elif name == "loss":
            raise CaptureError(
                output.place,
                f"the loss has the shape {list(output.shape)} for {_ROWS} rows; return a mean, or "
                "one value for each row or label with the rows first",
            )
    if not streams:
        raise CaptureError("the model", "it returns no tensor that has the rows first")
    return streams


def _kept_in_float32(model: nn.Module) -> frozenset[str]:
    """The parameters whose modules, as Transformers knows, overflow in float16."""
    kept = {
        name
        for module in model.modules()
        for field in ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")
        for name in getattr(module, field, None) or ()
    }
    return frozenset(name for name, _ in model.named_parameters() if kept & {*name.split(".")})
