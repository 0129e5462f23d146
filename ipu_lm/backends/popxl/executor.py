"""Runs a phased Program with PopXL."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from graphs import Graph
from ipu_lm.backends.executor import Executor, Outputs, Step
from ipu_lm.backends.popxl.builder import compile_session, make_builder
from ipu_lm.backends.popxl.parameters import WEIGHTS
from ipu_lm.backends.popxl.stages import SEED
from ipu_lm.backends.popxl.step import CONTROLS, REPORTS, DeviceProgram
from ipu_lm.backends.sdk import check_32_bits, instance_position
from ipu_lm.core.errors import UserError
from ipu_lm.core.state import LazyTensors, State
from ipu_lm.program.program import Batch, Program
from ipu_lm.program.target import Target


@dataclass(frozen=True)
class HostLayout:
    """The layout of one call's arrays on the host.

    PopXL's arrays are `[transfers, this instance's replicas, ...]`, less any axis of one.
    A transfer is a micro-batch. A stream that is used once a step takes the first rows.
    """

    batch: Batch
    instance: int = 0
    instances: int = 1

    def rows_in(self, stream: Any, steps: Sequence[np.ndarray]) -> np.ndarray:
        """Lay out this instance's share of the steps' data, in the order of `Batch.rows_of`."""
        data = np.stack(steps).reshape(-1, self.batch.replicas, *stream.shape)
        start = self.instance * self._local_replicas
        return self._padded(stream, data[:, start : start + self._local_replicas])

    def rows_out(self, array: np.ndarray, row_shape: Sequence[int]) -> np.ndarray:
        """Reshape an output as `[device iterations, rows, ...]`.

        With several instances, each replica has sent all rows, so one copy is kept.
        """
        if self.instances > 1:
            array = array.reshape(self._transfers, self._local_replicas, -1)[:, 0]
        return array.reshape(self.batch.device_iterations, self.batch.rows, *row_shape)

    def per_step_in(self, stream: Any, steps: Sequence[Sequence[float]]) -> np.ndarray:
        return self._padded(stream, np.asarray(steps)[:, None])

    def per_step_out(self, array: np.ndarray) -> np.ndarray:
        return array.reshape(self._transfers, self._local_replicas, -1)[:, 0]

    @property
    def _transfers(self) -> int:
        return self.batch.device_iterations * self.batch.micro_batches

    @property
    def _local_replicas(self) -> int:
        return self.batch.replicas // self.instances

    def _padded(self, stream: Any, data: np.ndarray) -> np.ndarray:
        leading = (self._transfers, self._local_replicas)
        array = np.zeros((*leading, *stream.shape), stream.dtype.as_numpy())
        array[: len(data)] = data
        return array.reshape(*(size for size in leading if size > 1), *stream.shape)


class PopxlExecutor(Executor):
    """An executor that compiles a whole phased program into one PopXL session."""

    def __init__(self, graph: Graph, program: Program, target: Target, state: State) -> None:
        self._graph, self._program, self._target = graph, program, target
        self._seed, self._step, self._updates = state.seed, state.step, state.updates
        builder = make_builder(program, target)
        self._layout = HostLayout(program.batch, *instance_position(target.emulated))
        self._device = DeviceProgram(builder, graph, program, state)
        self._session = compile_session(builder, program)
        self._attachment = contextlib.ExitStack()
        self._cut_short = False

    @property
    def ir(self) -> Any:
        """The compiled `popxl.Ir`."""
        return self._session.ir

    def attach(self) -> None:
        try:
            self._attachment.enter_context(self._session)
        except RuntimeError as error:
            raise UserError(f"cannot attach to the IPUs: {error}") from error

    def detach(self) -> None:
        if self._cut_short:
            self._session.weights_to_host_on_exit = False
        # Always a clean exit, since only that brings the state back to the host.
        self._attachment.close()

    def run(self, steps: Sequence[Step]) -> list[Outputs]:
        self._check_whole()
        device, layout = self._device, self._layout
        inputs = {
            stream: layout.rows_in(stream, self._stream_data(name, steps))
            for name, stream in device.transfers.inputs.items()
        }
        if self._program.training:
            inputs[device.controls] = layout.per_step_in(device.controls, self._controls(steps))
        self._cut_short = self._program.training
        arrays = self._session.run(inputs)

        results: list[Outputs] = [{} for _ in steps]
        for name, stream in device.transfers.outputs.items():
            declared = self._graph.outputs[name]
            dtype = torch.empty(0, dtype=declared.dtype).numpy().dtype
            rows = layout.rows_out(arrays[stream], declared.shape)
            for result, step, values in zip(results, steps, rows):
                result[name] = values[: step.rows].astype(dtype)
        if self._program.training:
            for result, values in zip(results, layout.per_step_out(arrays[device.reports])):
                report = dict(zip(REPORTS, values))
                result["grad_norm"] = np.asarray(report["grad_norm"])
                result["skipped"] = np.asarray(not report["applies"])
                self._updates += int(report["applies"])
            self._step += len(steps)
        self._cut_short = False
        return results

    def read_state(self) -> State:
        self._fetch_variables()
        store, session = self._device.store, self._session

        def moment(key: str) -> Tensor:
            kind, _, name = key.partition("/")
            return store.read(session, kind, name)

        return State(
            weights=LazyTensors(store.names, lambda name: store.read(session, WEIGHTS, name)),
            moments=LazyTensors(
                (f"{m}/{name}" for m in self._program.moments for name in store.trained), moment
            ),
            seed=self._seed,
            step=self._step,
            updates=self._updates,
        )

    def write_weights(self, weights: Mapping[str, Tensor]) -> None:
        # PopXL uploads the host's copy of every variable, which would roll the moments back.
        self._fetch_variables()
        self._device.store.write_weights(self._session, weights)

    def close(self) -> None:
        self.detach()
        self.__dict__.pop("_session", None)
        self.__dict__.pop("_device", None)

    def _check_whole(self) -> None:
        if self._cut_short:
            raise UserError(
                "a call to the IPUs was cut short, so its updates are unknown: resume "
                "from the last checkpoint"
            )

    def _fetch_variables(self) -> None:
        """Copy the weights to the host now, because all `poprun` instances must take part."""
        self._check_whole()
        if self._program.training and self._session.is_attached:
            self._session.weights_to_host()

    def _stream_data(self, name: str, steps: Sequence[Step]) -> list[np.ndarray]:
        batch = self._program.batch
        if name != SEED:
            for step in steps:
                check_32_bits(name, step.streams[name])
            return [step.padded(name, batch.rows) for step in steps]
        # A seed for each micro-batch, from the run's seed and the step alone, so a resumed run
        # draws what the first would have.
        words = 2 * batch.micro_batches * batch.replicas
        return [
            np.random.SeedSequence([self._seed % 2**64, self._step + index]).generate_state(words)
            for index in range(len(steps))
        ]

    def _controls(self, steps: Sequence[Step]) -> list[list[float]]:
        """Make each device iteration's control values. Spare iterations are marked inactive."""
        program = self._program
        scale = program.backward_scale(self._target.precision, program.loss_scaling)
        rows = []
        for index in range(program.batch.device_iterations):
            active = index < len(steps)
            controls = {
                "learning_rate": steps[index].learning_rate if active else 0.0,
                "backward_scale": scale,
                "active": float(active),
                "earlier_updates": float(self._updates),
            }
            rows.append([controls[name] for name in CONTROLS])
        return rows
