"""Runs a Program by interpreting its instructions with torch."""

from __future__ import annotations

import dataclasses
import functools
import re
from typing import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from graphs import Graph
from graphs.capture.recording import CaptureError
from ipu_lm.backends.executor import Executor, Outputs, Step
from ipu_lm.backends.torch.communicator import ProcessGroupCommunicator, SingleProcess
from ipu_lm.backends.torch.device import Arrival, make_processor
from ipu_lm.backends.torch.interpreter import StepInterpreter
from ipu_lm.backends.torch.store import Boundaries, DeviceStore, DiskStore, HostStore, Store
from ipu_lm.backends.torch.working_set import WorkingSet
from ipu_lm.core.errors import UserError, describe
from ipu_lm.core.memory import explaining_out_of_memory
from ipu_lm.core.state import LazyTensors, LossScale, State
from ipu_lm.program.program import Program
from ipu_lm.program.target import Target

_UNSUPPORTED_TYPE = re.compile(r"(not implemented for|[Uu]nsupported dtype) '?(BFloat16|Half)")


class TorchExecutor(Executor):
    """Keeps a program's state in a store, and interprets each step on a CPU or a GPU."""

    @explaining_out_of_memory("use --offload disk, with --layers_per_phase 1")
    def __init__(self, graph: Graph, program: Program, target: Target, state: State) -> None:
        self._program, self._precision = program, target.precision
        self._store = store = _make_store(program, target)
        self._boundaries = Boundaries(store)
        self._communicator = (
            ProcessGroupCommunicator(program, self._boundaries)
            if target.devices > 1
            else SingleProcess(program)
        )
        self.shards = self._communicator.shards
        self._tensors = WorkingSet(graph, program, store, getattr(torch, target.precision))
        self._shapes = {name: tensor.shape for name, tensor in graph.named_parameters()}
        self._frozen = {name for name, each in graph.named_parameters() if not each.requires_grad}
        blocks = [block for block in program.blocks if block.device in self._communicator.devices]
        self._held = {name for block in blocks for name in block.parameters}
        updated = dict.fromkeys(name for block in program.blocks for name in block.updates)
        self._moment_parameters = {
            f"{moment}/{name}": name for name in updated for moment in program.moments
        }
        dynamic = program.dynamic_scaling is not None and target.precision == "float16"
        scale = (state.loss_scale or LossScale(program.loss_scaling)) if dynamic else None
        self._counters = dataclasses.replace(state, weights={}, moments={}, loss_scale=scale)
        self._whole = True
        try:
            self.write_weights(state.weights)
            self._write_moments(state.moments)
        except BaseException:
            store.close()
            raise

    def attach(self) -> None:
        """Do nothing, since processes share a CPU or a GPU without claiming it."""

    def detach(self) -> None:
        """Do nothing, since `attach` claimed nothing."""

    @explaining_out_of_memory(
        "use a smaller --micro_batch_size, --layers_per_phase 1 or --offload disk"
    )
    def run(self, steps: Sequence[Step]) -> list[Outputs]:
        orders = [self._row_order(step) for step in steps]
        try:
            results = self._run_steps([step.reordered(order) for step, order in zip(steps, orders)])
        except (CaptureError, RuntimeError) as error:
            if self._precision == "float32" or not _UNSUPPORTED_TYPE.search(str(error)):
                raise
            raise UserError(
                f"this model cannot run in {self._precision} ({describe(error)}); "
                "use --precision float32"
            ) from error
        for outputs, order in zip(results, orders):
            for name in self._program.outputs if order is not None else ():
                outputs[name][order] = outputs[name].copy()
        return results

    def _row_order(self, step: Step) -> np.ndarray | None:
        """Order the rows longest first, so that a CPU's micro-batches have little padding."""
        if self._store.processor.has_own_memory or self._program.batch.micro_batch_size == 1:
            return None
        lengths = self._tensors.model.row_lengths(
            LazyTensors(step.streams, lambda name: torch.tensor(step.streams[name]))
        )
        return None if lengths is None else np.argsort(-lengths, kind="stable")

    def _run_steps(self, steps: Sequence[Step]) -> list[Outputs]:
        processor = self._store.processor
        # All at once, so that later steps' inputs travel while earlier steps compute.
        inputs = [
            {name: processor.upload(torch.tensor(array)) for name, array in step.streams.items()}
            for step in steps
        ]
        # The target decides the precision, whatever the caller has switched on.
        with processor.borrow_generator(), torch.autocast(processor.device.type, enabled=False):
            return [self._run_step(step, arrivals) for step, arrivals in zip(steps, inputs)]

    def read_state(self) -> State:
        self._check_whole()
        weights = [name for name in self._shapes if name in self._held and name not in self._frozen]
        moments = {
            self.shards.key(key, self.shards.index): key
            for key, name in self._moment_parameters.items()
            if name in self._held
        }
        return dataclasses.replace(
            self._counters,
            weights=LazyTensors(weights, lambda name: self._read(f"weights/{name}")),
            moments=LazyTensors(moments, lambda shard: self._read(moments[shard])),
        )

    def write_weights(self, weights: Mapping[str, Tensor]) -> None:
        self._check_whole()
        self._whole = False
        for name in filter(self._held.__contains__, weights):
            if name in self._frozen:
                self._tensors.hold_frozen(name, functools.partial(weights.__getitem__, name))
            else:
                self._store.put(f"weights/{name}", _own_copy(weights[name]))
        self._whole = True

    def close(self) -> None:
        self._store.close()

    def _write_moments(self, moments: Mapping[str, Tensor]) -> None:
        held = {key: name for key, name in self._moment_parameters.items() if name in self._held}
        for key, name in held.items():
            if moments and self._program.training:
                self._store.put(key, _own_copy(self.shards.own(moments[key].contiguous())))
            else:
                shape = self.shards.own(torch.empty(self._shapes[name], device="meta")).shape
                self._store.put(key, torch.zeros(shape, dtype=torch.float32))

    def _read(self, key: str) -> Tensor:
        self._check_whole()
        return self._store.read(key)

    def _check_whole(self) -> None:
        if not self._whole:
            raise UserError(
                "an update was cut short, so the weights in this run can be neither used nor "
                "saved: resume from the last checkpoint"
            )

    def _run_step(self, step: Step, inputs: Mapping[str, Arrival]) -> Outputs:
        self._check_whole()
        program, counters = self._program, self._counters
        loss_scaling = counters.loss_scale.value if counters.loss_scale else program.loss_scaling
        interpreter = StepInterpreter(
            program,
            self._tensors,
            self._boundaries,
            self._communicator,
            step,
            {name: arrival() for name, arrival in inputs.items()},
            counters,
            program.backward_scale(self._precision, loss_scaling),
        )
        self._whole = False
        try:
            outputs = interpreter.run(self.timeline)
        except BaseException:
            self._whole = self._communicator.survives_failed_step and not interpreter.updated
            raise
        if program.training:
            self._count_step(finite=not outputs["skipped"])
            if counters.loss_scale:
                outputs["loss_scale"] = np.asarray(loss_scaling, np.float32)
        self._whole = True
        return outputs

    def _count_step(self, finite: bool) -> None:
        counters, rule = self._counters, self._program.dynamic_scaling
        scale = counters.loss_scale
        self._counters = dataclasses.replace(
            counters,
            step=counters.step + 1,
            updates=counters.updates + finite,
            loss_scale=rule.after_step(scale, finite) if scale and rule else scale,
        )


def _make_store(program: Program, target: Target) -> Store:
    processor = make_processor(target.backend)
    if program.offload == "disk":
        return DiskStore(processor, target.offload_dir)
    if program.offload == "ram" and processor.has_own_memory:
        return HostStore(processor)
    return DeviceStore(processor)


def _own_copy(tensor: Tensor) -> Tensor:
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
    return tensor.detach().to(dtype, memory_format=torch.contiguous_format, copy=True)
