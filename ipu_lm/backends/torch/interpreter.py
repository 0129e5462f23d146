"""What each instruction does, for one step."""

from __future__ import annotations

import dataclasses
import itertools
import math
from contextlib import contextmanager, nullcontext
from typing import Any, Callable, Iterator, Mapping, NamedTuple, Sequence

import numpy as np
import torch
from torch import Tensor

from graphs.graph import backward_pass, flatten_boundary, map_boundary
from ipu_lm.backends.executor import Outputs, Step
from ipu_lm.backends.timeline import Timeline
from ipu_lm.backends.torch.communicator import Communicator
from ipu_lm.backends.torch.deferral import Job, deferring
from ipu_lm.backends.torch.device import Processor
from ipu_lm.backends.torch.optimizers import Trained, Updater
from ipu_lm.backends.torch.store import Boundaries, boundary_key
from ipu_lm.backends.torch.working_set import WorkingSet
from ipu_lm.core.state import State
from ipu_lm.program import instructions as ops
from ipu_lm.program.instructions import Clip, Operation, Send
from ipu_lm.program.program import Program


class _Segment(NamedTuple):
    """Stages that have run for a backward pass, with their input and their result."""

    stages: range
    previous: Any
    result: Any


class StepInterpreter:
    """Runs this process's instructions for one step.

    `streams` are the step's, on the device. `updated` names the parameters changed so far.
    """

    def __init__(
        self,
        program: Program,
        tensors: WorkingSet,
        boundaries: Boundaries,
        communicator: Communicator,
        step: Step,
        streams: Mapping[str, Tensor],
        counters: State,
        backward_scale: float,
    ) -> None:
        self._program, self._tensors, self._communicator = program, tensors, communicator
        self._boundaries, self._processor = boundaries, tensors.store.processor
        self._step, self._streams = step, streams
        self._counters, self._backward_scale = counters, backward_scale
        self._outputs: dict[str, Tensor] = {}
        for name in program.outputs:
            stream, device = tensors.model.outputs[name], self._processor.device
            shape = (step.rows, *stream.shape)
            self._outputs[name] = torch.zeros(shape, dtype=stream.dtype, device=device)
        self._replica = 0
        self._successor: ops.Operation | None = None  # whose inputs to fetch meanwhile
        # These three are by block and micro-batch.
        self._kept: dict[tuple[int, int | None], list[_Segment]] = {}
        self._deferred: dict[tuple[int, int | None], list[Job]] = {}
        self._summed_meanwhile: set[tuple[int, int | None]] = set()
        self._summing: dict[str, Tensor] = {}  # this process's shards of gradients on their way
        self._squared_norms: dict[str, Tensor] = {}
        self._grad_norm = math.nan
        self.updated: set[str] = set()

    def run(self, timeline: Timeline | None) -> Outputs:
        handlers: dict[type, Callable[[Any], None]] = {
            ops.Load: self._load,
            ops.Store: lambda store: self._tensors.unload(store.block, store.kinds),
            ops.Forward: self._forward,
            ops.Backward: self._backward,
            ops.WeightGradients: self._weight_gradients,
            ops.Send: self._communicator.send,
            ops.Receive: self._communicator.receive,
            ops.Reduce: self._reduce,
            ops.Clip: self._clip,
            ops.Update: self._update,
        }
        tracer = Tracer(timeline, self._program, self._processor, self._communicator.devices[0])
        agenda = list(self._agenda())
        operations = [operation for _, operation in agenda]
        successors = _successors(operations)
        if self._communicator.shards.count > 1:
            self._summed_meanwhile = _last_backwards(operations)
        self._communicator.begin_step(lambda send: self._idle(agenda[0][0], send))
        try:
            for (self._replica, operation), self._successor in zip(agenda, successors):
                with tracer.span(operation, self._replica, self._counters.step + 1):
                    handlers[type(operation)](operation)
        finally:
            self._tensors.release()
        return self._results()

    def _agenda(self) -> Iterator[tuple[int, ops.Operation]]:
        """Yield each operation that this process runs, with its replica.

        Replicas take turns, adding to the same gradients; only the last goes on to update.
        """
        replicas = self._communicator.replicas(self._step.rows)
        for replica in replicas:
            is_last = replica == replicas[-1]
            for operation in self._communicator.operations:
                if not is_last and isinstance(operation, ops.Clip):
                    break
                too_soon = not is_last and isinstance(operation, ops.Reduce)
                if not too_soon and not self._idle(replica, operation):
                    yield replica, operation

    def _idle(self, replica: int, operation: ops.Operation) -> bool:
        """Whether this is work on a micro-batch that would hold filler alone."""
        micro_batch = getattr(operation, "micro_batch", None)
        if micro_batch is None:
            return False
        return self._program.batch.rows_of(replica, micro_batch).start >= self._step.rows

    def _results(self) -> Outputs:
        on_host = {name: tensor.cpu() for name, tensor in self._outputs.items()}
        self._communicator.end_step(on_host)
        outputs = {name: tensor.numpy() for name, tensor in on_host.items()}
        if self._program.training:
            outputs["grad_norm"] = np.asarray(self._grad_norm, np.float32)
            outputs["skipped"] = np.asarray(not math.isfinite(self._grad_norm))
        return outputs

    def _load(self, load: ops.Load) -> None:
        self._processor.keep_pace()
        self._tensors.load(load.block, load.kinds)
        # A pipeline's next Load is its moments, which would then wait on the device all step.
        if isinstance(self._successor, ops.Load) and self._program.schedule == "phased":
            self._tensors.prefetch(self._successor.block, self._successor.kinds)

    def _prefetch_boundaries(self) -> None:
        if isinstance(self._successor, (ops.Forward, ops.Backward)):
            place = self._successor.block, self._successor.micro_batch
            self._boundaries.prefetch(boundary_key("activations", *place))
            self._boundaries.prefetch(boundary_key("gradients", *place))

    def _rows(self, micro_batch: int | None) -> slice:
        assert micro_batch is not None
        return self._program.batch.rows_of(self._replica, micro_batch)

    def _is_last(self, block: int) -> bool:
        return block == len(self._program.blocks) - 1

    def _run(self, stages: range, previous: Any, micro_batch: int | None) -> Any:
        rows = self._rows(micro_batch)
        streams = {name: stream[rows] for name, stream in self._streams.items()}
        on_host = {name: stream[rows] for name, stream in self._step.streams.items()}
        seed = (self._counters.seed, self._counters.step, rows.start)
        return self._tensors.run(stages, previous, streams, on_host, seed)

    def _differentiate(self, block: int, previous: Any, micro_batch: int | None) -> list[_Segment]:
        """Run a block's trained stages for a backward pass.

        One that will sum gradients as it goes takes them singly, to know when each is done.
        """
        stages = self._program.differentiated(self._program.blocks[block].stages)
        singly = (block, micro_batch) in self._summed_meanwhile
        jobs = self._deferred[block, micro_batch] = []
        segments: list[_Segment] = []
        with torch.enable_grad(), deferring(jobs) if self._program.defers(block) else nullcontext():
            for part in [range(stage, stage + 1) for stage in stages] if singly else [stages]:
                if segments or self._program.runs_backward(block - 1):
                    previous = map_boundary(_as_leaf, previous)
                segments.append(_Segment(part, previous, self._run(part, previous, micro_batch)))
                previous = segments[-1].result
        return segments

    @torch.no_grad()
    def _forward(self, forward: ops.Forward) -> None:
        block, micro_batch = forward.block, forward.micro_batch
        self._prefetch_boundaries()
        self._tensors.bind(block)
        key = boundary_key("activations", block, micro_batch)
        stages = self._program.blocks[block].stages
        trained = self._program.differentiated(stages)
        result: Any = self._boundaries.get(key) if block > 0 else None
        if forward.keep or not trained:
            self._boundaries.discard(key)
        if trained.start > stages.start:
            result = self._run(range(stages.start, trained.start), result, micro_batch)
            if trained and not forward.keep:
                self._boundaries.put(key, result)  # Recomputation starts after the frozen stages.
        if forward.keep:
            self._kept[block, micro_batch] = self._differentiate(block, result, micro_batch)
            result = self._kept[block, micro_batch][-1].result
        elif trained:
            result = self._run(trained, result, micro_batch)
        if self._is_last(block):
            for name, output in self._outputs.items():
                output[self._rows(micro_batch)] = result[name]
        else:
            self._boundaries.put(boundary_key("activations", block + 1, micro_batch), result)

    def _backward(self, backward: ops.Backward) -> None:
        block, micro_batch = backward.block, backward.micro_batch
        self._prefetch_boundaries()
        self._tensors.bind(block)
        if backward.recompute:
            has_input = block > 0 or self._program.first_trained > 0
            key = boundary_key("activations", block, micro_batch)
            previous = self._boundaries.take(key) if has_input else None
            segments = self._differentiate(block, previous, micro_batch)
        else:
            segments = self._kept.pop((block, micro_batch))
        if self._is_last(block):
            segments[-1] = segments[-1]._replace(result=segments[-1].result["loss"])
            gradients: Any = (torch.full_like(segments[-1].result, self._backward_scale),)
        else:
            gradients = self._boundaries.take(boundary_key("gradients", block, micro_batch))
        while segments:
            stages, previous, result = segments.pop()
            roots = [
                (tensor, gradient)
                for tensor, gradient in zip(flatten_boundary(result), gradients)
                if tensor.requires_grad and gradient is not None
            ]
            if roots:
                with self._tensors.kernels.running(), self._tensors.precision:
                    backward_pass(*zip(*roots))
                self._tensors.collect_gradients(block)
            gradients = tuple(tensor.grad for tensor in flatten_boundary(previous))
            if segments:
                self._start_sums(block, unfinished=range(segments[0].stages.start, stages.start))
        if self._program.runs_backward(block - 1):
            self._boundaries.put(boundary_key("gradients", block - 1, micro_batch), gradients)

    @torch.no_grad()
    def _weight_gradients(self, work: ops.WeightGradients) -> None:
        jobs = self._deferred.pop((work.block, work.micro_batch))
        while jobs:
            jobs.pop()()
        self._tensors.collect_gradients(work.block)

    def _start_sums(self, block: int, unfinished: range = range(0)) -> None:
        """Start on the block's gradients, last first, up to one that `unfinished` stages read."""
        read = {name for stage in unfinished for name in self._tensors.stage_parameters[stage]}
        left = (n for n in reversed(self._program.blocks[block].updates) if n not in self._summing)
        names = list(itertools.takewhile(lambda name: name not in read, left))
        gradients = [self._tensors[f"gradients/{name}"] for name in names]
        self._summing.update(zip(names, map(self._communicator.shards.own, gradients)))
        self._communicator.start_sums(gradients)

    def _finish_sums(self) -> None:
        self._communicator.finish_sums(self._summing)
        for name in filter(self._communicator.owns, self._summing):
            flat = self._summing[name].view(-1)
            self._squared_norms[name] = torch.dot(flat, flat)
        self._summing.clear()

    def _reduce(self, reduce: ops.Reduce) -> None:
        """Start summing a block's gradients, and wait only if they are about to be offloaded."""
        self._start_sums(reduce.block)
        if self._program.offload != "none":
            self._finish_sums()

    def _clip(self, clip: ops.Clip) -> None:
        self._finish_sums()
        squares = list(self._squared_norms.values())
        own = float(torch.stack(squares).sum(dtype=torch.float64)) if squares else 0.0
        self._grad_norm = math.sqrt(self._communicator.total(own)) / self._backward_scale

    def _update(self, update: ops.Update) -> None:
        optimizer = self._program.optimizer
        assert optimizer is not None
        if not math.isfinite(self._grad_norm):
            return
        excess = self._grad_norm / (optimizer.gradient_clipping or math.inf)
        names = [n for n in self._program.blocks[update.block].updates if n not in self.updated]
        self.updated.update(names)
        divisor = self._backward_scale * max(1.0, excess)
        tensors, communicator = self._tensors, self._communicator
        rate, own = self._step.learning_rate, communicator.shards.own
        weights = [tensors[f"weights/{name}"] for name in names]
        Updater(
            optimizer, self._counters.updates, rate, divisor, communicator.sum_over_replicas
        ).apply(
            Trained(
                own(weight),
                own(tensors[f"gradients/{name}"]),
                [tensors[f"{moment}/{name}"] for moment in optimizer.moments],
                weight.shape,
            )
            for name, weight in zip(names, weights)
        )
        communicator.share_weights(weights)


def _last_backwards(operations: Sequence[Operation]) -> set[tuple[int, int | None]]:
    """The block and micro-batch of each Backward that completes the gradients which it touches."""
    return {
        (operation.block, operation.micro_batch)
        for operation, following in zip(operations, operations[1:])
        if isinstance(operation, ops.Backward) and following == ops.Reduce(operation.block)
    }


def _as_leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.is_floating_point())


def _successors(operations: Sequence[ops.Operation]) -> list[ops.Operation | None]:
    """For each Load the next Load, and for each Forward or Backward the next of those."""
    successors: list[ops.Operation | None] = [None] * len(operations)
    for family in (ops.Load,), (ops.Forward, ops.Backward):
        places = [place for place, other in enumerate(operations) if isinstance(other, family)]
        for place, following in zip(places, places[1:]):
            successors[place] = operations[following]
    return successors


class Tracer:
    """Puts a step's instructions on the timeline. Clip has no block, and goes on `first_device`."""

    def __init__(
        self, timeline: Timeline | None, program: Program, processor: Processor, first_device: int
    ) -> None:
        self._timeline, self._blocks = timeline, program.blocks
        self._processor, self._first_device = processor, first_device

    @contextmanager
    def span(self, operation: Operation, replica: int, step: int) -> Iterator[None]:
        if self._timeline is None or self._timeline.full:
            yield
            return
        name, device = type(operation).__name__, self._first_device
        if not isinstance(operation, Clip):
            index = operation.block
            if isinstance(operation, Send):  # It names the block that will receive.
                index += -1 if operation.payload == "activations" else 1
            block = self._blocks[index]
            name, device = f"{name} {block.name}", block.device
        track = f"replica {replica}, device {device}"
        with self._timeline.span(name, track, step=step, **dataclasses.asdict(operation)):
            yield
            self._processor.finish_computing()
