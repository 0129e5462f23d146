"""What each instruction does, for one step."""

from __future__ import annotations

import dataclasses
import math
from contextlib import contextmanager
from typing import Any, Callable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from graphs.graph import backward_pass, flatten_boundary, map_boundary
from ipu_lm.backends.executor import Outputs, Step
from ipu_lm.backends.timeline import Timeline
from ipu_lm.backends.torch.communicator import Communicator
from ipu_lm.backends.torch.device import Processor
from ipu_lm.backends.torch.optimizers import Trained, Updater
from ipu_lm.backends.torch.store import Boundaries, boundary_key
from ipu_lm.backends.torch.working_set import WorkingSet, run_stages
from ipu_lm.core.state import State
from ipu_lm.program import instructions as ops
from ipu_lm.program.instructions import Clip, Operation, Send
from ipu_lm.program.program import Program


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
        self._kept: dict[tuple[int, int | None], tuple[Any, Any]] = {}  # inputs and results
        self._squared_norms: dict[str, Tensor] = {}
        self._grad_norm = math.nan
        self.updated: set[str] = set()

    def run(self, timeline: Timeline | None) -> Outputs:
        handlers: dict[type, Callable[[Any], None]] = {
            ops.Load: self._load,
            ops.Store: lambda store: self._tensors.unload(store.block, store.kinds),
            ops.Forward: self._forward,
            ops.Backward: self._backward,
            ops.Send: self._communicator.send,
            ops.Receive: self._communicator.receive,
            ops.Reduce: self._reduce,
            ops.Clip: self._clip,
            ops.Update: self._update,
        }
        tracer = Tracer(timeline, self._program, self._processor, self._communicator.devices[0])
        agenda = list(self._agenda())
        successors = _successors([operation for _, operation in agenda])
        try:
            for (self._replica, operation), self._successor in zip(agenda, successors):
                with tracer.span(operation, self._replica, self._counters.step + 1):
                    handlers[type(operation)](operation)
        finally:
            self._tensors.release()
        return self._results()

    def _agenda(self) -> Iterator[tuple[int, ops.Operation]]:
        """Replicas take turns, adding to the same gradients; only the last goes on to update."""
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
        """Run stages on copies of their inputs, which they may change in place."""
        rows, model = self._rows(micro_batch), self._tensors.model
        read = {model.segments, *(name for index in stages for name in model.stage_streams[index])}
        streams = {name: self._streams[name][rows].clone() for name in filter(None, read)}
        seed = (self._counters.seed, self._counters.step, rows.start)
        previous = map_boundary(Tensor.clone, previous)
        with self._tensors.precision:
            return run_stages(model, stages, previous, streams, self._processor.generator, seed)

    def _differentiate(self, block: int, previous: Any, micro_batch: int | None) -> tuple[Any, Any]:
        """Run a block's trained stages for a backward pass. Return their input and their result."""
        if self._program.runs_backward(block - 1):
            previous = map_boundary(_as_leaf, previous)
        stages = self._program.differentiated(self._program.blocks[block].stages)
        with torch.enable_grad():
            return previous, self._run(stages, previous, micro_batch)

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
            previous, result = self._differentiate(block, result, micro_batch)
            self._kept[block, micro_batch] = previous, result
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
            previous, result = self._differentiate(block, previous, micro_batch)
        else:
            previous, result = self._kept.pop((block, micro_batch))
        if self._is_last(block):
            result = result["loss"]
            gradients: Any = (torch.full_like(result, self._backward_scale),)
        else:
            gradients = self._boundaries.take(boundary_key("gradients", block, micro_batch))
        roots = [
            (tensor, gradient)
            for tensor, gradient in zip(flatten_boundary(result), gradients)
            if tensor.requires_grad and gradient is not None
        ]
        if roots:
            tensors, gradients = zip(*roots)
            backward_pass(tensors, gradients)
            self._tensors.collect_gradients(block)
        if self._program.runs_backward(block - 1):
            passed = tuple(tensor.grad for tensor in flatten_boundary(previous))
            self._boundaries.put(boundary_key("gradients", block - 1, micro_batch), passed)

    def _reduce(self, reduce: ops.Reduce) -> None:
        """Measure the gradients now, while they are loaded. A tied one's last measure stands."""
        names = self._program.blocks[reduce.block].updates
        gradients = {name: self._tensors[f"gradients/{name}"].view(-1) for name in names}
        self._communicator.sum_gradients(gradients)
        for name in filter(self._communicator.owns, names):
            self._squared_norms[name] = torch.dot(gradients[name], gradients[name])

    def _clip(self, clip: ops.Clip) -> None:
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
        updater = Updater(optimizer, self._counters.updates, self._step.learning_rate, divisor)
        tensors = self._tensors
        updater.apply(
            Trained(
                tensors[f"weights/{name}"],
                tensors[f"gradients/{name}"],
                [tensors[f"{moment}/{name}"] for moment in optimizer.moments],
            )
            for name in names
        )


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
