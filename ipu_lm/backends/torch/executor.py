"""Runs a Program by interpreting its instructions with torch."""

from __future__ import annotations

import dataclasses
from typing import Mapping, Sequence

import torch
from torch import Tensor

from graphs import Graph
from ipu_lm.backends.executor import Executor, Outputs, Step
from ipu_lm.backends.state import LazyTensors, State
from ipu_lm.backends.torch.interleave import interleave
from ipu_lm.backends.torch.interpreter import StepInterpreter
from ipu_lm.backends.torch.store import DeviceStore
from ipu_lm.backends.torch.working_set import WorkingSet
from ipu_lm.program.loss_scale import LossScale
from ipu_lm.program.optimizer import MOMENTS
from ipu_lm.program.program import Program
from ipu_lm.program.target import Target


class TorchExecutor(Executor):
    def __init__(self, graph: Graph, program: Program, target: Target, state: State) -> None:
        self._program, self._precision = program, target.precision
        self._operations = interleave(program)
        self._store = DeviceStore(torch.device(target.backend))
        self._tensors = WorkingSet(graph, program, self._store, getattr(torch, target.precision))
        self._shapes = {name: tensor.shape for name, tensor in graph.named_parameters()}
        updated = dict.fromkeys(name for block in program.blocks for name in block.updates)
        self._moment_shapes = {
            f"{moment}/{name}": self._shapes[name]
            for name in (updated if program.training else ())
            for moment in MOMENTS
        }
        self.write_weights(state.weights)
        for key, shape in self._moment_shapes.items():
            moment = _own_copy(state.moments[key]) if state.moments else torch.zeros(shape)
            self._store.put(key, moment)
        dynamic = program.dynamic_scaling is not None and target.precision == "float16"
        scale = (state.loss_scale or LossScale(program.loss_scaling)) if dynamic else None
        self._counters = dataclasses.replace(state, weights={}, moments={}, loss_scale=scale)

    def attach(self) -> None:
        """Processes share a CPU or a GPU, so there is nothing to claim."""

    def detach(self) -> None:
        """As for `attach`."""

    def run(self, steps: Sequence[Step]) -> list[Outputs]:
        # Stages seed torch's generator, which the caller may be using too.
        with torch.random.fork_rng(devices=[]):
            return [self._run_step(step) for step in steps]

    def read_state(self) -> State:
        weights = LazyTensors(self._shapes, lambda name: self._read(f"weights/{name}"))
        moments = LazyTensors(self._moment_shapes, self._read)
        return dataclasses.replace(self._counters, weights=weights, moments=moments)

    def write_weights(self, weights: Mapping[str, Tensor]) -> None:
        for name in self._shapes:
            self._store.put(f"weights/{name}", _own_copy(weights[name]))

    def close(self) -> None:
        self._tensors.begin_step()
        self._store.close()

    def _read(self, key: str) -> Tensor:
        return self._store.get(key).cpu()

    def _run_step(self, step: Step) -> Outputs:
        program, counters = self._program, self._counters
        scale = counters.loss_scale
        loss_scaling = scale.value if scale else program.loss_scaling
        backward_scale = program.backward_scale(self._precision, loss_scaling)
        interpreter = StepInterpreter(
            program, self._tensors, self._store, step, counters, backward_scale
        )
        outputs = interpreter.run(self._operations)
        if program.training:
            finite = not outputs["skipped"]
            if scale and program.dynamic_scaling:
                scale = program.dynamic_scaling.after_step(scale, finite)
            self._counters = dataclasses.replace(
                counters,
                step=counters.step + 1,
                updates=counters.updates + finite,
                loss_scale=scale,
            )
        return outputs


def _own_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to(torch.float32, memory_format=torch.contiguous_format, copy=True)
