"""Opens the back end that the settings ask for, and runs a program on it."""

from __future__ import annotations

import dataclasses
import functools
from collections import ChainMap
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any, ContextManager, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from graphs import Graph
from graphs.capture.sliced_graph import SlicedGraph
from ipu_lm.backends import heap
from ipu_lm.backends.executor import Executor, Outputs, Step
from ipu_lm.backends.frozen import FrozenWeights
from ipu_lm.backends.timeline import recording
from ipu_lm.core import distributed
from ipu_lm.core.base import Weights
from ipu_lm.core.errors import UnsupportedStage, UserError
from ipu_lm.core.state import LazyTensors, State
from ipu_lm.program.optimizer import MOMENTS, Optimizer
from ipu_lm.program.planner import plan_program, with_slices
from ipu_lm.program.program import Program
from ipu_lm.program.settings import ExecutionSettings
from ipu_lm.program.target import BACKENDS, BackendSpec, Target


class Session:
    """A program on a back end. It compiles on construction, and has the devices only inside `with`.

    So two sessions can take turns on the same IPUs. It starts from `state`, or else from the
    graph's own weights. It copies those that train, and never writes to the frozen ones.
    """

    def __init__(
        self, graph: Graph, program: Program, target: Target, state: State | None = None
    ) -> None:
        self.graph, self.program, self.target = graph, program, target
        if state is None:
            state = State({name: tensor.detach() for name, tensor in graph.named_parameters()})
        self._frozen = FrozenWeights(graph, program, target)
        state = dataclasses.replace(
            state,
            weights=self._taken_weights(state.weights),
            moments=self._checked_moments(state.moments),
        )
        runs = with_slices(graph, program.vocabulary_slices, program.outputs, program.optimizer)
        self._runs = runs  # the graph itself, unless its vocabulary is sliced
        self._slices = _Slices(runs.slices if isinstance(runs, SlicedGraph) else {})
        split = dataclasses.replace(
            state,
            weights=self._slices.split(state.weights),
            moments=self._slices.split(state.moments),
        )
        try:
            self.executor: Executor = target.spec.make_executor(runs, program, target, split)
        except UnsupportedStage as error:
            able = target.spec.alternatives(lambda other: self._would_compile(other, state))
            *others, last = (spec.name for spec in able)
            raise UnsupportedStage(
                f"{error}. Use --backend {', '.join(others)} or {last}"
            ) from error
        self._attached = False
        self._while_attached = ExitStack()

    def __enter__(self) -> Session:
        self.executor.attach()
        self._while_attached.callback(self.executor.detach)
        on_host = self.target.emulated or not self.target.spec.memory.separate
        if on_host and self.program.offload != "disk":
            heap.keep_freed_memory()
            self._while_attached.callback(heap.stop_keeping)
        self._attached = True
        return self

    def __exit__(self, *exception: object) -> None:
        self._attached = False
        self._while_attached.close()

    def run(self, inputs: Mapping[str, Any]) -> Outputs:
        """Run a step: each input stream as `[rows, ...]` and, to train, a `learning_rate`."""
        return self.run_steps([inputs])[0]

    def run_steps(self, steps: Sequence[Mapping[str, Any]]) -> list[Outputs]:
        """Run several steps, `device_iterations` of them in each call to the device."""
        if not self._attached:
            raise RuntimeError("a session runs only inside `with session:`")
        checked = [self._checked_step(inputs) for inputs in steps]
        size = self.program.batch.device_iterations
        calls = (checked[start : start + size] for start in range(0, len(checked), size))
        return [outputs for call in calls for outputs in self._call(call)]

    @contextmanager
    def trace_to(self, path: str | Path) -> Iterator[None]:
        """Write a timeline of what runs inside, for Perfetto. Under `torchrun`, all must enter.

        It shows each call to the device and, on the torch back end, each instruction.
        """
        with recording(Path(path)) as timeline:
            self.executor.timeline = timeline
            try:
                yield
            finally:
                self.executor.timeline = None

    def state(self, with_moments: bool = True) -> State:
        """A view of the state, valid until the session next runs or closes.

        Under `torchrun` every process must call this, and gets copies of the others' tensors.
        """
        own, join = self.executor.read_state(), self._slices.join
        weights, moments = self._state_layout(self._runs)
        moments, shards = moments if with_moments else {}, self.executor.shards
        all_weights = distributed.all_gather_tensors(own.weights, weights)
        all_shards = distributed.all_gather_tensors(own.moments, shards.layout(moments))
        return dataclasses.replace(
            own,
            weights=self._frozen.beside(join(all_weights)),
            moments=join(shards.join(all_shards, moments)),
        )

    @contextmanager
    def gather_state(self) -> Iterator[State]:
        """The state for rank 0 to write out, with only one of the others' tensors there at a time.

        Every process must enter. All but rank 0 get the counters alone.
        """
        own, join = self.executor.read_state(), self._slices.join
        weights, moments = self._state_layout(self._runs)
        both: Mapping[str, Tensor] = ChainMap(own.weights, own.moments)  # type: ignore[arg-type]
        shards = self.executor.shards
        with distributed.serving_tensors(both, {**weights, **shards.layout(moments)}) as tensors:
            if distributed.rank():
                yield dataclasses.replace(own, weights={}, moments={})
                return
            yield dataclasses.replace(
                own,
                weights=self._frozen.beside(join(LazyTensors(weights, tensors.__getitem__))),
                moments=join(shards.join(tensors, moments)),
            )

    def write_weights(self, weights: Mapping[str, Tensor]) -> None:
        self.executor.write_weights(self._slices.split(self._taken_weights(weights)))

    def close(self) -> None:
        self.executor.close()
        self._frozen.close()

    def _call(self, steps: Sequence[Step]) -> list[Outputs]:
        timeline = self.executor.timeline
        with timeline.span("Run", "host", steps=len(steps)) if timeline else nullcontext():
            results = self.executor.run([self._with_filler(step) for step in steps])
        for step, outputs in zip(steps, results):
            outputs.update({name: outputs[name][: step.rows] for name in self.program.outputs})
        return results

    def _with_filler(self, step: Step) -> Step:
        """A short step, filled with copies if the graph asks for that. Executors add zeros."""
        weights, rows = self.graph.filler_weights, self.program.batch.rows
        if not (weights and self.target.spec.compiled and step.rows < rows):
            return step
        streams = {name: array[np.arange(rows) % step.rows] for name, array in step.streams.items()}
        streams[weights][step.rows :] = 0
        return Step(streams, rows, step.learning_rate)

    def _would_compile(self, spec: BackendSpec, state: State) -> bool:
        """Whether another back end can run the graph. An IPU's is tried on its emulator."""
        if spec is self.target.spec or not spec.compiled:
            return not spec.compiled
        target = Target(spec.name, precision=self.target.precision, emulated=True)
        rows = self.program.batch.micro_batch_size
        try:
            program = plan_program(
                self.graph,
                target,
                ExecutionSettings(micro_batch_size=rows, data_parallel=1),
                rows=rows,
                outputs=self.program.outputs,
                optimizer=Optimizer("sgd") if self.program.training else None,
            )
            spec.make_executor(self.graph, program, target, State(state.weights)).close()
        except UserError:
            return False
        return True

    def _state_layout(self, graph: Graph) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The parameter of each trained weight and of each moment, by their keys in a State."""
        parameters: dict[str, Tensor] = {
            name: parameter
            for name, parameter in graph.named_parameters()
            if parameter.requires_grad
        }
        moments = {
            f"{moment}/{name}": parameter
            for name, parameter in parameters.items()
            for moment in self.program.moments
        }
        return parameters, moments

    def _taken_weights(self, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        checked = _checked_tensors(weights, dict(self.graph.named_parameters()))
        return self._frozen.take(checked, Weights.of(weights).base)

    def _checked_moments(self, moments: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        return _checked_tensors(moments, self._state_layout(self.graph)[1]) if moments else {}

    def _checked_step(self, inputs: Mapping[str, Any]) -> Step:
        expected = [*self.graph.inputs, *(["learning_rate"] if self.program.training else [])]
        if set(inputs) != set(expected):
            raise ValueError(f"expected the inputs {expected}, got {list(inputs)}")
        streams = {name: self._checked_stream(name, inputs[name]) for name in self.graph.inputs}
        counts = {name: len(stream) for name, stream in streams.items()}
        rows = max(counts.values())
        if min(counts.values()) != rows:
            raise ValueError(f"the streams differ in their number of rows: {counts}")
        if not 1 <= rows <= self.program.batch.rows:
            raise ValueError(f"expected 1 to {self.program.batch.rows} rows a step, got {rows}")
        return Step(streams, rows, float(inputs.get("learning_rate", 0.0)))

    def _checked_stream(self, name: str, values: Any) -> np.ndarray:
        stream, array = self.graph.inputs[name], np.asarray(values)
        dtype = torch.empty(0, dtype=stream.dtype).numpy().dtype
        fits = array.ndim > 0 and array.shape[1:] == tuple(stream.shape)
        if not fits or not np.can_cast(array.dtype, dtype, "same_kind"):
            raise ValueError(
                f"stream {name!r}: expected {dtype} {['rows', *stream.shape]}, "
                f"got {array.dtype} {list(array.shape)}"
            )
        return np.ascontiguousarray(array, dtype)


class _Slices:
    """Converts weights or moments between a graph's names and those of its sliced tables."""

    def __init__(self, slices: Mapping[str, Sequence[str]]) -> None:
        prefixes = ("", *(f"{moment}/" for moment in MOMENTS))
        self._parts = {
            prefix + table: [prefix + part for part in parts]
            for table, parts in slices.items()
            for prefix in prefixes
        }
        self._tables = {part: table for table, parts in self._parts.items() for part in parts}

    def split(self, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Cut the tables among `tensors` into slices. Reading them in order reads a table once."""
        read_table = functools.lru_cache(maxsize=1)(tensors.__getitem__)

        def read(name: str) -> Tensor:
            if name not in self._tables:
                return tensors[name]
            parts = self._parts[self._tables[name]]
            return read_table(self._tables[name]).tensor_split(len(parts))[parts.index(name)]

        return LazyTensors((p for name in tensors for p in self._parts.get(name, [name])), read)

    def join(self, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        def read(name: str) -> Tensor:
            if name not in self._parts:
                return tensors[name]
            return torch.cat([tensors[part] for part in self._parts[name]])

        return LazyTensors((self._tables.get(name, name) for name in tensors), read)


def _checked_tensors(
    tensors: Mapping[str, Tensor], expected: Mapping[str, Tensor]
) -> Mapping[str, Tensor]:
    """Select the `expected` tensors, and check each one's shape when it is read."""
    given = set(tensors)
    if missing := [name for name in expected if name not in given]:
        raise ValueError(f"the state lacks {len(missing)} tensor(s), such as {missing[0]}")

    def read(name: str) -> Tensor:
        tensor, shape = tensors[name], expected[name].shape
        if tensor.shape != shape:
            raise ValueError(f"{name}: expected the shape {list(shape)}, got {list(tensor.shape)}")
        return tensor

    return LazyTensors((name for name in tensors if name in expected), read)


def open_target(settings: ExecutionSettings, only_planning: bool = False) -> ContextManager[Target]:
    """Find the devices, with no fallback. Under torchrun, processes are joined within the block."""
    given = {"emulate": settings.emulate, "target": settings.target != "auto"}
    needed = [setting for setting in given if given[setting]]
    if settings.backend == "auto":
        schedule = settings.schedule_on("auto")
        able = (spec for spec in reversed(BACKENDS.values()) if schedule in spec.schedules)
        # Emulating, or naming a system, needs no devices.
        spec = next(s for s in able if (all(map(s.reads, needed)) if needed else s.is_at_hand()))
    else:
        spec = BACKENDS[settings.backend]
    for setting in needed:
        if not spec.reads(setting):
            readers = " or ".join(name for name, other in BACKENDS.items() if other.reads(setting))
            raise UserError(f"--{setting} goes with --backend {readers}, not {spec.name}")
    return spec.open_target(settings, only_planning)
