"""A graph with its vocabulary's tables cut into slices, each of which has stages of its own."""

from __future__ import annotations

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Collection, Hashable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from graphs.capture import watching
from graphs.capture.cutting import cut
from graphs.capture.graph import Precision, ReplayingStage
from graphs.capture.recorder import record
from graphs.capture.recording import CaptureError, Recording, map_leaves
from graphs.capture.stand_ins import stand_ins
from graphs.capture.vocabulary import SlicedRecording, slice_name
from graphs.closures import BORROWED
from graphs.graph import Boundary, Graph, flatten_boundary, stage_structure, unflatten_boundary

_RECORDINGS_KEPT = 64
_WHOLE_FUNCTIONS = ("cross_entropy", "dropout", "embedding", "layer_norm", "linear")


def vocabulary_size(graph: Graph) -> int:
    """The rows of the largest embedding table, or 0 if there is none."""
    modules = (module for stage in graph.stages for module in stage.modules())
    return max((len(each.weight) for each in modules if isinstance(each, nn.Embedding)), default=0)


class SlicedGraph(Graph):
    """Computes a graph's `outputs` with each table of its vocabulary in `count` parameters.

    The tables are the matrices and biases with a row for each token, and `slices` names the parts
    of each. A stage that looks tokens up in one, or scores them with one, becomes `count` stages.
    `origins` gives each stage's index in the first graph, with which this one shares its weights.
    """

    def __init__(self, graph: Graph, count: int, outputs: Collection[str]) -> None:
        nn.Module.__init__(self)
        self.inputs, self.segments, self.count = graph.inputs, graph.segments, count
        self.outputs = {name: graph.outputs[name] for name in outputs}
        size = vocabulary_size(graph)
        tables = {
            name: tensor.detach().tensor_split(count)
            for name, tensor in graph.named_parameters()
            if tensor.is_floating_point() and tensor.ndim in (1, 2) and len(tensor) == size
        }
        self.slices = {name: [slice_name(name, i) for i in range(count)] for name in tables}
        self.float32_parameters = frozenset(
            part for name in graph.float32_parameters for part in self.slices.get(name, [name])
        )
        # The copy holds a table's first slice in its place, so that no whole table is ever copied.
        model = graph.copy_with(lambda name, tensor: tables[name][0] if name in tables else tensor)
        self._named: dict[str, nn.Parameter] = {}
        for name, first in model.named_parameters():
            later = (nn.Parameter(part, first.requires_grad) for part in tables.get(name, [])[1:])
            self._named.update(zip(self.slices.get(name, [name]), (first, *later)))
        sizes = [len(part) for part in next(iter(tables.values()))]
        self._slicer = _Slicer(graph, tables, sizes, outputs)
        self._stages = nn.ModuleList()
        self.stage_names, self.stage_streams = (), ()
        self.origins: tuple[int, ...] = ()
        for origin in range(len(model.stages)):
            for name, stage, streams in self._stages_for(model, origin):
                self._stages.append(stage)
                self.stage_names += (name,)
                self.stage_streams += (streams,)
                self.origins += (origin,)
        self.train(graph.training)

    @property
    def stages(self) -> tuple[nn.Module, ...]:
        return tuple(self._stages)

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        return iter(self._named.items())

    def drop_padding(self, streams: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        return self._slicer.hollow(torch.float32).drop_padding(streams)

    def row_lengths(self, streams: Mapping[str, Tensor]) -> np.ndarray | None:
        return self._slicer.hollow(torch.float32).row_lengths(streams)

    def _stages_for(self, model: Graph, origin: int) -> Iterator[tuple[str, nn.Module, Any]]:
        """What takes the place of one stage, with the names and the streams."""
        name, stage = model.stage_names[origin], model.stages[origin]
        read = model.stage_parameters(origin)
        if not any(parameter in self.slices for parameter in read.values()):
            yield name, stage, model.stage_streams[origin]
            return
        tensors: dict[str, Tensor] = dict(stage.named_buffers())
        for own, parameter in read.items():
            parts = self.slices.get(parameter, [])
            tensors.update({slice_name(own, i): self._named[each] for i, each in enumerate(parts)})
            if not parts:
                tensors[own] = self._named[parameter]
        streams = {n: torch.zeros(1, *s.shape, dtype=s.dtype) for n, s in self.inputs.items()}
        modes = [self._slicer.parts(streams, torch.float32, mode)[origin] for mode in (True, False)]
        in_head = modes[0][1]
        narrowed = (t for n, t in self._named.items() if n not in self.float32_parameters)
        precision = Precision(next(filter(torch.is_floating_point, narrowed), None))
        stages = []
        for index, recordings in enumerate(zip(*(each for each, _ in modes))):
            part = SliceStage(self._slicer, origin, index, recordings, stage, tensors)
            part.precision = precision
            part.in_float32 = any(in_head[max(0, index - 1) : index + 1])
            part.checkpointed = index == len(in_head) or in_head[index]
            stages.append(part)
        # What the outputs don't depend on still decays, as it does without slices.
        used = {id(tensor) for part in stages for tensor in part.parameters()}
        stages[-1].idle = nn.ParameterList(
            each
            for each in tensors.values()
            if isinstance(each, nn.Parameter) and id(each) not in used
        )
        for index, part in enumerate(stages):
            yield slice_name(name, index) if len(stages) > 1 else name, part, tuple(self.inputs)


class SliceStage(ReplayingStage):
    """One slice's share of a stage. It is given every stream, whose shapes choose the replay."""

    in_float32 = False  # It works on logits, which are float32 in any precision.
    # A lookup needs only its ids for the backward pass, so its result is not worth keeping.
    checkpointed = True

    def __init__(
        self,
        slicer: _Slicer,
        origin: int,
        index: int,
        parts: Sequence[Recording],
        stage: nn.Module,
        tensors: Mapping[str, Tensor],
    ) -> None:
        super().__init__(parts, stage, tensors)
        self._slicer, self._place = slicer, (origin, index)

    def forward(self, previous: Boundary | None = None, **streams: Tensor) -> Any:
        origin, index = self._place
        parts, _ = self._slicer.parts(streams, self.precision.dtype, self.training)[origin]
        given = {f"previous {n}": tensor for n, tensor in enumerate(flatten_boundary(previous))}
        return self.replay(parts[index], {**streams, **given}, next(iter(streams.values())).device)


class _Slicer:
    """Records a weightless copy of a graph, and cuts the stages that read a table into parts."""

    def __init__(
        self, graph: Graph, tables: Collection[str], sizes: Sequence[int], outputs: Collection[str]
    ) -> None:
        self._graph = graph.copy_with(stand_ins(graph, torch.float32))
        self._tables, self._sizes, self._outputs = set(tables), sizes, outputs
        self.hollow = functools.lru_cache(None)(self._make_hollow)
        self._parts = functools.lru_cache(_RECORDINGS_KEPT)(self._make_parts)

    def __deepcopy__(self, memo: Any) -> _Slicer:
        return self

    def parts(
        self, streams: Mapping[str, Tensor], dtype: torch.dtype, training: bool
    ) -> Mapping[int, tuple[list[Recording], list[bool]]]:
        """By a stage's index, its parts and whether each cut between them is in a head."""
        forms = tuple((name, tuple(each.shape), each.dtype) for name, each in streams.items())
        return self._parts(forms, dtype, training)

    def _make_hollow(self, dtype: torch.dtype) -> Graph:
        graph = self._graph
        narrow, wide = stand_ins(graph, dtype), stand_ins(graph, torch.float32)
        return graph.copy_with(
            lambda n, t: (wide if n in graph.float32_parameters else narrow)(n, t)
        )

    def _make_parts(self, *arguments: Any) -> Any:
        # A new thread has none of the caller's modes, as when a back end is recording a stage.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(self._record_parts, *arguments).result()

    def _record_parts(self, forms: Any, dtype: torch.dtype, training: bool) -> Any:
        graph = self.hollow(dtype).train(training)
        streams = {name: torch.zeros(shape, dtype=own) for name, shape, own in forms}
        parts, previous = {}, None
        results: dict[Hashable, Any] = {}  # Other stages are run for their results' shapes alone.
        for index, stage in enumerate(graph.stages):
            names = graph.stage_parameters(index)
            tables = {own for own, name in names.items() if name in self._tables}
            key = stage_structure(stage, previous)
            if tables or key not in results:
                recording, results[key] = self._record(graph, index, tables, previous, streams)
                if tables:
                    parts[index] = self._cut(recording, stage, tables, rows=forms[0][1][0])
            previous = results[key]
        return parts

    def _record(
        self, graph: Graph, index: int, tables: set[str], previous: Any, streams: Any
    ) -> tuple[Recording, Any]:
        """Record a stage, looking into only those modules that hold a table."""
        stage, results = graph.stages[index], []
        held = {id(stage.get_parameter(name)) for name in tables}
        opened = {m for m in stage.modules() if not held.isdisjoint(map(id, m.parameters()))}
        if any(BORROWED in name for name in tables):  # Any module may reach it by a closure.
            opened = set(stage.modules())
        given = {f"previous {n}": tensor for n, tensor in enumerate(flatten_boundary(previous))}

        def run(**inputs: Tensor) -> Any:
            boundary = unflatten_boundary([inputs[name] for name in given], previous)
            with watching.FunctionCalls(functools.partial(_with_usual_gradient, opened)):
                result = graph.run_stage(index, boundary, inputs)
            if index == len(graph.stages) - 1:
                result = {name: result[name] for name in self._outputs}
            results.append(map_leaves(Tensor.detach, result, Tensor))
            return result

        recording = record(
            run,
            {**streams, **given},
            stage,
            name=graph.stage_names[index],
            whole_functions=_WHOLE_FUNCTIONS,
            whole_module=lambda module: module not in opened,
        )
        for node in recording.nodes:
            if node.kind == "input" and node.target in given:
                node.depends |= {"parameter"}
        return recording, results[0]

    def _cut(self, recording: Recording, stage: nn.Module, tables: set[str], rows: int) -> Any:
        sliced = SlicedRecording(recording, tables, self._sizes)
        parts = cut(sliced.recording, sliced.starts, rows)
        paths = {module: path for path, module in stage.named_modules()}
        for node in (node for part in parts for node in part.nodes):
            if isinstance(node.target, nn.Module):
                node.kind, node.target = "module", paths[node.target]
        return parts, sliced.in_head


def _with_usual_gradient(
    opened: Collection[nn.Module], function: Any, args: Any, kwargs: Any
) -> Any:
    """Make a call, unless it has a gradient of its own making that a replay would lose."""
    frames = list(watching.frames_above(None))
    callers = [
        frame.f_locals["self"] for frame, _ in frames if frame.f_code.co_name == "_call_impl"
    ]
    if callers and all(module in opened for module in callers):
        hooked = any(module._backward_hooks or module._backward_pre_hooks for module in callers)
        if hooked or function is Tensor.register_hook or watching.in_custom_function(frames):
            raise CaptureError(type(callers[0]).__name__, "it has a custom gradient beside a table")
    return function(*args, **kwargs)
