"""Times this CPU or GPU for a plan: each distinct stage of the graph, the update and the store."""

from __future__ import annotations

import dataclasses
import functools
import statistics
import time
import weakref
from contextlib import ExitStack, closing
from typing import Any, Callable, Hashable

import torch
from torch import Tensor

from graphs.graph import Graph, backward_pass, flatten_boundary, map_boundary, stage_structure
from ipu_lm.backends import heap
from ipu_lm.backends.torch.deferral import Job, deferring
from ipu_lm.backends.torch.device import Processor, make_processor
from ipu_lm.backends.torch.optimizers import Trained, Updater
from ipu_lm.backends.torch.store import DeviceStore, DiskStore, HostStore
from ipu_lm.backends.torch.working_set import WorkingSet
from ipu_lm.program.costs import GraphCosts
from ipu_lm.program.optimizer import Optimizer
from ipu_lm.program.program import Layout, Program
from ipu_lm.program.replay import PassTimes
from ipu_lm.program.step_time import Speeds
from ipu_lm.program.target import Target

_ELEMENTS = 2**22  # With its moments, a tensor of this size is too large for the caches.
_TRIAL_SECONDS = 0.5  # A stage is timed on as many rows as should take this long, forward and back.
_LONGEST_SECONDS = 3.0  # If one row of each distinct stage would take longer, none is run.
_ENOUGH_SECONDS, _MOST_TRIALS = 0.3, 5
_BYTES_PER_PARAMETER = 16

_timed_stages: weakref.WeakKeyDictionary[GraphCosts, dict[Hashable, Any]]
_timed_stages = weakref.WeakKeyDictionary()


def measure_speeds(costs: GraphCosts, target: Target, layout: Layout) -> Speeds:
    processor = make_processor(target.backend)
    with ExitStack() as stack:
        stack.enter_context(processor.borrow_generator())
        stack.enter_context(torch.inference_mode(False))
        if layout.offload != "disk" and not processor.has_own_memory:  # as a Session does
            heap.keep_freed_memory()
            stack.callback(heap.stop_keeping)
        speeds = Speeds(
            "from this machine's rate of matrix products",
            _product_rate(target.backend, target.precision, torch.get_num_threads()),
            _update_rate(target.backend, layout.optimizer or Optimizer(), torch.get_num_threads()),
            _store_rate(processor, layout.offload, target.offload_dir),
        )
        known = _timed_stages.setdefault(costs, {})
        key = layout.batch.micro_batch_size, layout.offload == "disk"
        if key not in known:
            known[key] = _time_stages(costs, target, layout, processor, speeds.work)
    if not known[key]:
        return speeds
    stages, loads = zip(*known[key])
    basis = "from timing each distinct stage on this machine"
    return dataclasses.replace(speeds, basis=basis, stages=stages, loads=loads)


def _seconds(processor: Processor, *parts: Callable[[], object]) -> list[float]:
    """The median time of each part, when they run in turn after a round to warm up."""
    rounds: list[list[float]] = []
    while len(rounds) <= _MOST_TRIALS and sum(map(sum, rounds[1:])) < _ENOUGH_SECONDS:
        rounds.append([])
        for part in parts:
            began = time.perf_counter()
            part()
            processor.finish_computing()
            rounds[-1].append(time.perf_counter() - began)
    return [statistics.median(times) for times in zip(*rounds[1:])]


@functools.lru_cache(maxsize=None)
def _product_rate(backend: str, precision: str, threads: int) -> float:
    processor = make_processor(backend)
    side = 4096 if processor.has_own_memory else 512
    matrix = torch.rand(side, side, device=processor.device).to(getattr(torch, precision))
    with processor.kernels.running():
        (seconds,) = _seconds(processor, lambda: torch.nn.functional.linear(matrix, matrix))
    return 2 * side**3 / seconds


@functools.lru_cache(maxsize=None)
def _update_rate(backend: str, optimizer: Optimizer, threads: int) -> float:
    """Measure the elements updated in a second, counting the pass for the gradient norm."""
    processor = make_processor(backend)
    weight, gradient, *moments = (
        torch.ones(_ELEMENTS, device=processor.device) for _ in range(2 + len(optimizer.moments))
    )

    def update() -> None:
        torch.dot(gradient, gradient)
        trained = Trained(weight, gradient, moments, (1, _ELEMENTS))
        Updater(optimizer, 0, 1e-3, 1.0).apply([trained])

    return _ELEMENTS / _seconds(processor, lambda: gradient.fill_(1), update)[1]


def _store_rate(processor: Processor, offload: str, folder: str | None) -> float:
    if offload == "none" or (offload == "ram" and not processor.has_own_memory):
        return float("inf")
    tensor = torch.ones(_ELEMENTS, device=processor.device)
    store = DiskStore(processor, folder) if offload == "disk" else HostStore(processor)
    with closing(store):
        parts = (lambda: store.put("probe", tensor)), (lambda: store.get("probe")), store.settle
        return 2 * _ELEMENTS * tensor.element_size() / sum(_seconds(processor, *parts))


def _time_stages(
    costs: GraphCosts, target: Target, layout: Layout, processor: Processor, rate: float
) -> list[tuple[PassTimes, float]]:
    """Each stage's seconds for a row and for loading it, or nothing if the graph is too large."""
    count = len(costs.stages)
    row_seconds = 3 * sum(cost.work for cost in set(costs.stages)) / rate
    largest = max(
        costs.parameters(range(i, i + 1)).total + costs.stages[i].saved for i in range(count)
    )
    if row_seconds > _LONGEST_SECONDS or largest * _BYTES_PER_PARAMETER > target.memory:
        return []
    rows = max(1, min(layout.batch.micro_batch_size, int(_TRIAL_SECONDS / max(row_seconds, 1e-9))))
    blocks = costs.blocks([1] * count, [0] * count)
    program = Program(blocks, layout.batch, layout.optimizer, layout.first_trained, order="1f1b")
    tensors = WorkingSet(
        costs.graph, program, DeviceStore(processor), getattr(torch, target.precision)
    )
    streams, result = _full_rows(costs.graph, rows), None
    timed: dict[Hashable, Any] = {}
    stages = []
    for index, stage in enumerate(costs.graph.stages):
        key = stage_structure(stage, result), program.runs_backward(index)
        if key not in timed:
            timed[key] = _Trial(costs.graph, program, tensors, index, streams).time(result)
        (load, forward, backward, weights), result = timed[key]
        times = forward, forward, backward + weights, weights
        stages.append((PassTimes(*(seconds / rows for seconds in times)), load))
    return stages


def _full_rows(graph: Graph, rows: int) -> dict[str, Tensor]:
    """Rows in which a CPU finds no padding to skip, and every label counts."""
    longest = max((stream.shape[0] for stream in graph.inputs.values() if stream.shape), default=1)
    streams = {}
    for name, stream in graph.inputs.items():
        is_mask = name == graph.segments or name.endswith("mask") or stream.dtype.is_floating_point
        value = longest if name == "lengths" else int(is_mask)
        streams[name] = torch.full((rows, *stream.shape), value, dtype=stream.dtype)
    return streams


class _Trial:
    """One stage's passes, as a step makes them, on weights that are all alike."""

    def __init__(
        self,
        graph: Graph,
        program: Program,
        tensors: WorkingSet,
        index: int,
        streams: dict[str, Tensor],
    ) -> None:
        self._graph, self._program, self._tensors = graph, program, tensors
        self._index, self._trains = index, program.runs_backward(index)
        self._on_host = {name: stream.numpy() for name, stream in streams.items()}
        self._streams = {n: s.to(tensors.store.processor.device) for n, s in streams.items()}
        self._jobs: list[Job] = []
        self._result: Any = None

    def time(self, previous: Any) -> tuple[list[float], Any]:
        """The seconds to load it, run it forward and backward and add its weights' gradients."""
        tensors, store = self._tensors, self._tensors.store
        parameters = dict(self._graph.named_parameters())
        for name in self._program.blocks[self._index].parameters:
            like = parameters[name]
            dtype = torch.float32 if like.is_floating_point() else like.dtype
            weight = torch.full(like.shape, 0.01).to(dtype)
            if like.requires_grad:
                store.put(f"weights/{name}", weight)
                store.put(f"gradients/{name}", torch.zeros_like(weight))
            else:
                tensors.hold_frozen(name, weight.detach)
        forward = functools.partial(self._forward, previous)
        seconds = _seconds(store.processor, self._load, forward, self._backward, self._weights)
        tensors.release()
        store.close()
        is_last = isinstance(self._result, dict)
        return seconds, None if is_last else map_boundary(Tensor.detach, self._result)

    def _load(self) -> None:
        self._tensors.release()
        self._tensors.load(self._index, ("weights", "gradients") if self._trains else ("weights",))
        self._tensors.bind(self._index)

    def _forward(self, previous: Any) -> None:
        if self._program.runs_backward(self._index - 1):
            previous = map_boundary(
                lambda t: t.detach().requires_grad_(t.is_floating_point()), previous
            )
        stages = range(self._index, self._index + 1)
        with torch.set_grad_enabled(self._trains), deferring(self._jobs):
            self._result = self._tensors.run(stages, previous, self._streams, self._on_host, (0,))

    def _backward(self) -> None:
        result = self._result.get("loss") if isinstance(self._result, dict) else self._result
        if roots := [tensor for tensor in flatten_boundary(result) if tensor.requires_grad]:
            with self._tensors.kernels.running():
                backward_pass(roots, [torch.ones_like(root) for root in roots])
            self._tensors.collect_gradients(self._index)

    @torch.no_grad()
    def _weights(self) -> None:
        while self._jobs:
            self._jobs.pop()()
