"""A compiled model and the device's memory: runs device iterations, replicas and accumulation."""

from __future__ import annotations

import hashlib
import secrets
from typing import Sequence

import torch

from ipu_lm.emulator import counters
from ipu_lm.emulator.cache import leave_marker

from . import checks, counting, partials
from .enums import MeanReductionStrategy, OutputMode, ReductionType
from .errors import refusal
from .graph import Graph
from .hyperparameters import OptimizerSpec
from .options import Options
from .precision import Rounding, device_dtype, to_device
from .updater import Tensors, Updater

# Options that are no part of the compiled program.
_HOST_OPTIONS = {
    "cachePath",
    "connection_type",
    "distributed_process_id",
    "enableEngineCaching",
    "ipu_version",
    "log_dir",
    "random_seed",
    "saveInitializersToFile",
}


class Executable:
    def __init__(
        self,
        graph: Graph,
        options: Options,
        optimizer: OptimizerSpec | None,
        group_of: dict[str, int],
    ) -> None:
        self._loss = checks.final_loss(graph) if optimizer else None
        checks.check_graph(graph, options, training=optimizer is not None)
        if options._Popart.options.get("partialsTypeMatMuls") == "half":
            partials.use_half_partials(graph)
        self.graph, self._options = graph, options
        self.ipus = checks.ipus_per_replica(graph) * options.replication_factor
        self._replicas: int = options.replication_factor
        self._accumulation: int = options.Training.gradient_accumulation
        self._round = Rounding(bool(options._Popart.options.get("enableStochasticRounding")))
        self._trap = bool(options._Popart.options.get("enableFloatingPointChecks"))
        # The seed, then the number of updates (or inference iterations) made under it.
        self.rng_state = [secrets.randbits(63), 0]

        self._variables = {
            name: torch.empty(graph.types[number].shape, dtype=graph.types[number].dtype)
            for name, number in graph.variables.items()
        }
        # Replicas share one copy of every variable but the buffers that they change.
        self._own_buffers: list[Tensors] = [{} for _ in range(self._replicas)]
        self._trained: dict[str, int | None] = {}
        self.updater: Updater | None = None
        if optimizer and self._loss is not None:
            self._trained = {n: group_of.get(n) for n in checks.weights_behind(self._loss, graph)}
            self.updater = self._build_updater(optimizer, graph.types[self._loss].dtype)

    def _build_updater(self, spec: OptimizerSpec, loss_dtype: torch.dtype) -> Updater:
        training = self._options.Training
        mean = training.accumulation_and_replication_reduction_type is ReductionType.Mean
        strategy = training.meanAccumulationAndReplicationReductionStrategy
        self._running_mean = mean and strategy is MeanReductionStrategy.Running
        divisor = self._accumulation * self._replicas if mean and not self._running_mean else 1
        return Updater(spec, self._variables, self._trained, loss_dtype, divisor, self._round)

    def record_in_cache(self, device_ipus: int) -> None:
        """Leave a marker named by the program, where the SDK would save the executable."""
        popart = self._options._Popart.options
        if not popart.get("enableEngineCaching"):
            return
        options = sorted(x for x in self._options.toDict().items() if x[0] not in _HOST_OPTIONS)
        optimizer = self.updater.spec.compiled_in() if self.updater else None
        hashed = repr((self.graph.structure(), options, optimizer, self._trained, device_ipus))
        folder = popart.get("cachePath", "session_cache")
        leave_marker(folder, hashed, self.graph.constant_values(), refusal)

    def write_variables(self, host: Tensors) -> None:
        """Upload those of these tensors that are variables of the program."""
        for name in self._variables.keys() & host.keys():
            old, new = self._variables[name], to_device(host[name])
            if (new.shape, new.dtype) != (old.shape, old.dtype):
                raise refusal(
                    f"{name} was compiled as {old.dtype} of shape {tuple(old.shape)}, and is now "
                    f"{new.dtype} of shape {tuple(new.shape)}."
                )
            self._variables[name] = new
            for buffers in self._own_buffers:
                buffers.pop(name, None)

    def read_variables(self) -> Tensors:
        return {**self._variables, **self._own_buffers[0]}

    def run(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Consume inputs laid out as [device iterations, accumulation, replicas, micro-batch]."""
        graph, count = self.graph, self._options._micro_batches
        pieces = [
            _split(tensor.detach().to(device_dtype(tensor.dtype)), count) for tensor in inputs
        ]
        batches = [[piece[index] for piece in pieces] for index in range(count)]
        results: list[list[torch.Tensor]] = []
        per_iteration = self._accumulation * self._replicas
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            for start in range(0, count, per_iteration):
                # torch's generator keeps only 32 bits of a seed, so mix first.
                mixed = hashlib.sha256(repr(self.rng_state).encode()).digest()[:4]
                torch.default_generator.manual_seed(int.from_bytes(mixed, "little"))
                with torch.set_grad_enabled(self.updater is not None):
                    results += self._iterate(batches[start : start + per_iteration])
                self.rng_state[1] += 1

        counters.note_run(lambda: counting.count(graph, self._options, self._loss, self._trained))
        columns = [list(column) for column in zip(*results)]
        outputs = [
            column[0].clone() if number in graph.constants else self._collect(column)
            for number, column in zip(graph.outputs, columns)
        ]
        changed = [t for t, number in zip(inputs, graph.inputs) if number in graph.overwritten]
        for tensor, column in zip(changed, columns[len(outputs) :]):
            tensor.detach().copy_(_join(column))
        return outputs

    def _iterate(self, batches: list[list[torch.Tensor]]) -> list[list[torch.Tensor]]:
        """Run one device iteration, and return each micro-batch's results."""
        results: list[list[torch.Tensor]] = [[] for _ in batches]
        weights = {name: self._variables[name].detach().requires_grad_() for name in self._trained}
        reduced: Tensors = {}
        for replica in range(self._replicas):
            accumulated: Tensors = {}
            for seen, index in enumerate(range(replica, len(batches), self._replicas), 1):
                values = self._forward(batches[index], weights, self._own_buffers[replica])
                results[index] = [values[number].detach() for number in self._returned()]
                if self.updater and weights:
                    gradients = self._backward(values, weights, self.updater)
                    self._add(accumulated, gradients, seen)
            self._add(reduced, accumulated, replica + 1)
        if self.updater:
            self.updater.apply(reduced)
        return results

    def _returned(self) -> list[int]:
        graph = self.graph
        changed_inputs = [graph.overwritten[n] for n in graph.inputs if n in graph.overwritten]
        return graph.outputs + changed_inputs

    def _forward(
        self, batch: list[torch.Tensor], weights: Tensors, own_buffers: Tensors
    ) -> dict[int, torch.Tensor]:
        values = self.graph.run(batch, {**self._variables, **weights, **own_buffers}, self._trap)
        for name, number in self.graph.variables.items():
            if number in self.graph.overwritten:
                own_buffers[name] = values[self.graph.overwritten[number]].detach().clone()
        return values

    def _backward(
        self, values: dict[int, torch.Tensor], weights: Tensors, updater: Updater
    ) -> Tensors:
        assert self._loss is not None
        loss = values[self._loss]
        if not loss.requires_grad:
            raise refusal("The loss has no gradient with respect to any parameter.")
        scale = torch.full(loss.shape, updater.loss_scale).to(loss.dtype)
        found = torch.autograd.grad(loss, list(weights.values()), scale, allow_unused=True)
        gradients = {}
        for (name, weight), gradient in zip(weights.items(), found):
            gradient = torch.zeros_like(weight) if gradient is None else gradient
            if self._trap and not gradient.float().isfinite().all():
                raise refusal(f"Floating-point exception in the gradient of {name}.")
            # Without accumulation there is no accumulator, and so no change of type.
            dtype = updater.spec.algorithm.accum_type if self._accumulation > 1 else weight.dtype
            gradients[name] = gradient.to(dtype)
        return gradients

    def _add(self, totals: Tensors, terms: Tensors, seen: int) -> None:
        """Fold the `seen`-th terms into a sum, or into a running mean."""
        for name, term in terms.items():
            if seen == 1:
                totals[name] = term
                continue
            total = totals[name].float()
            step = (term.float() - total) / seen if self._running_mean else term.float()
            totals[name] = self._round(total + step, term.dtype)

    def _collect(self, results: list[torch.Tensor]) -> torch.Tensor:
        """Combine one output's micro-batches as the output mode says."""
        mode, replicas = self._options.output_mode, self._replicas
        steps = [results[start : start + replicas] for start in range(0, len(results), replicas)]
        if mode == OutputMode.Sum:
            return _join([sum(own[1:], own[0]) for own in zip(*steps)])
        period = {OutputMode.All: 1, OutputMode.Final: len(steps)}.get(
            mode, self._options.output_return_period
        )
        return _join([result for step in steps[period - 1 :: period] for result in step])


def _split(tensor: torch.Tensor, count: int) -> Sequence[torch.Tensor]:
    # Autograd cannot save a tensor that the caller made in inference mode.
    with torch.inference_mode(False):
        tensor = tensor.clone()
    return tensor.tensor_split(count) if tensor.dim() else [tensor]


def _join(parts: list[torch.Tensor]) -> torch.Tensor:
    if len(parts) == 1:
        return parts[0].clone(memory_format=torch.contiguous_format)
    return torch.cat(parts) if parts[0].dim() else torch.stack(parts)
