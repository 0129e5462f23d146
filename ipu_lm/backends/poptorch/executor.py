"""Runs a pipelined Program with PopTorch, and keeps its state."""

from __future__ import annotations

import dataclasses
from typing import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from graphs import Graph
from ipu_lm.backends.executor import Executor, Outputs, Step
from ipu_lm.backends.poptorch.compiler import CompiledModel
from ipu_lm.backends.poptorch.optimizers import MomentNames
from ipu_lm.backends.poptorch.pipeline import Pipeline
from ipu_lm.backends.sdk import check_32_bits, import_sdk
from ipu_lm.core.errors import UserError
from ipu_lm.core.state import LazyTensors, State
from ipu_lm.program.planner import check_rates
from ipu_lm.program.program import Program
from ipu_lm.program.target import Target


class PoptorchExecutor(Executor):
    """An Executor that runs each call's steps as one call of a compiled PopTorch model."""

    def __init__(self, graph: Graph, program: Program, target: Target, state: State) -> None:
        poptorch = import_sdk("poptorch", target.emulated)
        if import_sdk("popdist", target.emulated).isPopdistEnvSet():
            raise UserError(
                "poptorch runs as one process, on up to 64 IPUs; start it without poprun, "
                "or use --backend popxl"
            )
        self._graph, self._program, self._target = graph, program, target
        self._counters = dataclasses.replace(state, weights={}, moments={}, loss_scale=None)
        self._fault: str | None = None
        self._pipeline = Pipeline(poptorch, graph, program, target.precision)
        self._copy_weights(state.weights)
        self._moment_names = MomentNames(graph, program, target.precision, self._pipeline.names)
        # The SDK takes an optimiser's state only once it is attached.
        self._unsent_moments = self._own_moments(state.moments) if program.training else None
        example = _join_inputs(graph, program, [])
        self._model = CompiledModel(poptorch, self._pipeline, program, target, example)

    def attach(self) -> None:
        self._model.attach()
        if self._unsent_moments is not None:
            self._send_moments(self._unsent_moments)
            self._unsent_moments = None

    def detach(self) -> None:
        self._model.detach()

    def run(self, steps: Sequence[Step]) -> list[Outputs]:
        self._check_intact()
        inputs = _join_inputs(self._graph, self._program, steps)
        training = self._program.training
        results = self._train(steps, inputs) if training else self._model.wrapped(inputs)
        return _split_outputs(self._graph, self._program, steps, results)

    def read_state(self) -> State:
        self._check_intact()
        if self._program.training and self._model.wrapped.isAttachedToDevice():
            self._model.wrapped.copyWeightsToHost()
        parameters = self._parameters()
        trained = (name for name, each in self._graph.named_parameters() if each.requires_grad)
        weights = LazyTensors(trained, lambda name: parameters[name].float())
        moments = self._read_moments()
        # A gradient can overflow under a finite loss, which shows only here or in the next step.
        for tensors in (weights, moments) if self._counters.step else ():
            for name, tensor in tensors.items():
                if not tensor.isfinite().all():
                    raise self._diverged(f"{name} after update {self._counters.step}")
        return dataclasses.replace(self._counters, weights=weights, moments=moments)

    def write_weights(self, weights: Mapping[str, Tensor]) -> None:
        self._check_intact()
        self._copy_weights(weights)
        if self._model.wrapped.isAttachedToDevice():
            self._model.wrapped.copyWeightsToDevice()

    def close(self) -> None:
        if hasattr(self, "_model"):
            self._model.close()
            del self._model, self._pipeline, self._unsent_moments

    def _train(self, steps: Sequence[Step], inputs: tuple[Tensor, ...]) -> Sequence[Tensor]:
        counters, model = self._counters, self._model
        rates = {number: step.learning_rate for number, step in enumerate(steps, counters.step)}
        numbers = range(counters.step, counters.step + len(steps))
        check_rates(self._target, self._program, numbers, rates.__getitem__)
        # Seeding every call makes a resumed run draw what the original drew.
        entropy = np.random.SeedSequence([counters.seed, counters.step])
        model.prepare_update(steps[0].learning_rate, int(entropy.generate_state(1, np.uint64)[0]))

        self._fault = "an update was cut short, so this run's weights are lost"
        *results, totals = model.wrapped(inputs)
        for number, losses in zip(numbers, totals.reshape(len(steps), -1)):
            if not losses.isfinite().all():
                raise self._diverged(f"the loss of update {number + 1}")
        self._counters = dataclasses.replace(
            counters, step=numbers.stop, updates=counters.updates + len(steps)
        )
        self._fault = None
        return results

    def _diverged(self, what: str) -> UserError:
        scale = " or --loss_scaling" if self._target.precision == "float16" else ""
        self._fault = (
            f"{what} is not finite, and poptorch cannot skip an update "
            f"(try a lower --learning_rate{scale})"
        )
        return _stopped(self._fault)

    def _check_intact(self) -> None:
        if self._fault:
            raise _stopped(self._fault)

    def _parameters(self) -> dict[str, Tensor]:
        return {name: self._pipeline.weight(name).data for name in self._pipeline.names}

    def _copy_weights(self, weights: Mapping[str, Tensor]) -> None:
        parameters = self._parameters()
        for name, tensor in weights.items():
            parameters[name].copy_(tensor.detach())

    def _own_moments(self, moments: Mapping[str, Tensor]) -> dict[str, Tensor]:
        keys = self._moment_names.shapes if moments else {}
        return {key: moments[key].detach().clone() for key in keys}

    def _send_moments(self, moments: Mapping[str, Tensor]) -> None:
        updates, optimizer = self._counters.updates, self._model.optimizer
        if moments or updates:
            saved = optimizer.state_dict()
            ipu_state = self._moment_names.to_device(saved["ipu_state"], moments, updates)
            optimizer.load_state_dict({**saved, "ipu_state": ipu_state})
            self._model.wrapped.setOptimizer(optimizer)

    def _read_moments(self) -> Mapping[str, Tensor]:
        if not self._program.training:
            return {}
        if self._unsent_moments is not None:
            return self._unsent_moments
        return self._moment_names.from_device(self._model.optimizer.state_dict()["ipu_state"])


def _stopped(fault: str) -> UserError:
    return UserError(f"{fault}. The last checkpoint stands: resume from it")


def _join_inputs(graph: Graph, program: Program, steps: Sequence[Step]) -> tuple[Tensor, ...]:
    """Join the steps' inputs for one call, filling each step up to the program's rows."""
    batch, inputs = program.batch, []
    for name, stream in graph.inputs.items():
        rows = torch.zeros(batch.device_iterations, batch.rows, *stream.shape, dtype=stream.dtype)
        for own, step in zip(rows.numpy(), steps):
            check_32_bits(name, step.streams[name])
            own[: step.rows] = step.streams[name]
        inputs.append(rows.flatten(0, 1))
    return tuple(inputs)


def _split_outputs(
    graph: Graph, program: Program, steps: Sequence[Step], results: Sequence[Tensor]
) -> list[Outputs]:
    arrays = {
        name: result.to(graph.outputs[name].dtype).numpy()
        for name, result in zip(program.outputs, results)
    }
    starts = range(0, len(steps) * program.batch.rows, program.batch.rows)
    return [
        {name: array[start : start + step.rows].copy() for name, array in arrays.items()}
        for start, step in zip(starts, steps)
    ]
