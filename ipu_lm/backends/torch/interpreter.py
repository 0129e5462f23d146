"""What each instruction does, for one step."""

from __future__ import annotations

import math
from typing import Any, Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from ipu_lm.backends.executor import Outputs, Step
from ipu_lm.backends.state import State
from ipu_lm.backends.torch.adamw import apply_adamw
from ipu_lm.backends.torch.stages import run_stages
from ipu_lm.backends.torch.store import DeviceStore
from ipu_lm.backends.torch.working_set import WorkingSet
from ipu_lm.program import instructions as ops
from ipu_lm.program.optimizer import MOMENTS
from ipu_lm.program.program import Program


class StepInterpreter:
    def __init__(
        self,
        program: Program,
        tensors: WorkingSet,
        store: DeviceStore,
        step: Step,
        counters: State,
        backward_scale: float,
    ) -> None:
        self._program, self._tensors, self._store = program, tensors, store
        self._step, self._counters, self._backward_scale = step, counters, backward_scale
        self._streams = {
            name: torch.tensor(array, device=store.device) for name, array in step.streams.items()
        }
        self._outputs: dict[str, Tensor] = {}
        for name in program.outputs:
            stream = tensors.model.outputs[name]
            shape = (step.rows, *stream.shape)
            self._outputs[name] = torch.zeros(shape, dtype=stream.dtype, device=store.device)
        self._replica = 0
        self._kept: dict[tuple[int, int | None], tuple[Tensor | None, Tensor]] = {}
        self._squared_norms: dict[str, Tensor] = {}
        self._grad_norm = math.nan
        self._updated: set[str] = set()
        self._handlers: dict[type, Callable[[Any], None]] = {
            ops.Load: lambda load: tensors.load(load.block, load.kinds),
            ops.Store: lambda store: tensors.store(store.block, store.kinds),
            ops.Forward: self._forward,
            ops.Backward: self._backward,
            # Within a process, the next block takes its input straight from the store.
            ops.Send: lambda send: None,
            ops.Receive: lambda receive: None,
            ops.Reduce: self._reduce,
            ops.Clip: self._clip,
            ops.Update: self._update,
        }

    def run(self, operations: Sequence[ops.Operation]) -> Outputs:
        """Replicas take turns, adding to the same gradients; only the last goes on to update."""
        batch = self._program.batch
        busy_replicas = min(batch.replicas, math.ceil(self._step.rows / batch.micro_batch_size))
        self._tensors.begin_step()
        for self._replica in range(busy_replicas):
            is_last = self._replica == busy_replicas - 1
            for operation in operations:
                if not is_last and isinstance(operation, ops.Clip):
                    break
                if (is_last or not isinstance(operation, ops.Reduce)) and not self._idle(operation):
                    self._handlers[type(operation)](operation)
        outputs = {name: tensor.cpu().numpy() for name, tensor in self._outputs.items()}
        if self._program.training:
            outputs["grad_norm"] = np.asarray(self._grad_norm, np.float32)
            outputs["skipped"] = np.asarray(not math.isfinite(self._grad_norm))
        return outputs

    def _idle(self, operation: ops.Operation) -> bool:
        """Whether this is work on a micro-batch that would hold filler alone."""
        micro_batch = getattr(operation, "micro_batch", None)
        return micro_batch is not None and self._rows(micro_batch).start >= self._step.rows

    def _rows(self, micro_batch: int | None) -> slice:
        assert micro_batch is not None
        return self._program.batch.rows_of(self._replica, micro_batch)

    def _is_last(self, block: int) -> bool:
        return block == len(self._program.blocks) - 1

    def _compute(
        self, block: int, micro_batch: int | None, differentiable: bool
    ) -> tuple[Tensor | None, Any]:
        previous = None
        if block > 0:
            key = _boundary_key("activations", block, micro_batch)
            previous = self._store.get(key).detach()
            previous.requires_grad_(differentiable and previous.is_floating_point())
            if differentiable or not self._program.training:
                self._store.discard(key)
        rows = self._rows(micro_batch)
        streams = {name: stream[rows] for name, stream in self._streams.items()}
        seed = (self._counters.seed, self._counters.step, rows.start)
        self._tensors.bind(block)
        stages = self._program.blocks[block].stages
        with torch.set_grad_enabled(differentiable):
            return previous, run_stages(self._tensors.model, stages, previous, streams, seed)

    def _forward(self, forward: ops.Forward) -> None:
        block, micro_batch = forward.block, forward.micro_batch
        previous, result = self._compute(block, micro_batch, forward.keep)
        if self._is_last(block):
            for name, output in self._outputs.items():
                output[self._rows(micro_batch)] = result[name].detach()
        else:
            self._store.put(_boundary_key("activations", block + 1, micro_batch), result.detach())
        if forward.keep:
            self._kept[block, micro_batch] = previous, result

    def _backward(self, backward: ops.Backward) -> None:
        block, micro_batch = backward.block, backward.micro_batch
        if backward.recompute:
            previous, result = self._compute(block, micro_batch, differentiable=True)
        else:
            previous, result = self._kept.pop((block, micro_batch))
        if self._is_last(block):
            result = result["loss"]
            gradient = torch.full_like(result, self._backward_scale)
        else:
            key = _boundary_key("gradients", block, micro_batch)
            gradient = self._store.get(key)
            self._store.discard(key)
        if result.requires_grad:
            result.backward(gradient)
            self._tensors.collect_gradients(block)
        if previous is not None:
            passed = torch.zeros_like(previous) if previous.grad is None else previous.grad
            self._store.put(_boundary_key("gradients", block - 1, micro_batch), passed)

    def _reduce(self, reduce: ops.Reduce) -> None:
        """Measure the gradients now, while they are loaded. A tied one's last measure stands."""
        for name in self._program.blocks[reduce.block].updates:
            gradient = self._tensors[f"gradients/{name}"].view(-1)
            self._squared_norms[name] = torch.dot(gradient, gradient)

    def _clip(self, clip: ops.Clip) -> None:
        squares = torch.stack(list(self._squared_norms.values())).sum(dtype=torch.float64)
        self._grad_norm = math.sqrt(squares) / self._backward_scale

    def _update(self, update: ops.Update) -> None:
        optimizer = self._program.optimizer
        assert optimizer is not None
        if not math.isfinite(self._grad_norm):
            return
        excess = self._grad_norm / (optimizer.gradient_clipping or math.inf)
        for name in self._program.blocks[update.block].updates:
            if name in self._updated:
                continue
            self._updated.add(name)
            first, second = (self._tensors[f"{moment}/{name}"] for moment in MOMENTS)
            apply_adamw(
                optimizer,
                self._tensors[f"weights/{name}"],
                self._tensors[f"gradients/{name}"],
                (first, second),
                earlier_updates=self._counters.updates,
                learning_rate=self._step.learning_rate,
                gradient_divisor=self._backward_scale * max(1.0, excess),
            )


def _boundary_key(payload: ops.Payload, block: int, micro_batch: int | None) -> str:
    """Names what `block` needs from its neighbour."""
    return f"boundary/{payload}/{block}/{micro_batch}"
