"""Clipping and the update rules, on one replica's shard of one slice at a time."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, Hashable

from ipu_lm.backends.popxl.builder import Builder, DeviceTensor, Tensors
from ipu_lm.backends.popxl.parameters import GRADIENTS, WEIGHTS, ParameterStore, ShardedBuffer
from ipu_lm.program.optimizer import Optimizer
from ipu_lm.program.program import Block

_FACTORS = ("applies", "gradient_factor", "learning_rate", "first_correction", "second_correction")


class Updater:
    """Builds the clipping of gradients and the optimiser's update of each ShardedBuffer."""

    def __init__(self, builder: Builder, optimizer: Optimizer) -> None:
        self._builder, self._optimizer = builder, optimizer
        self._graphs: dict[tuple[str, ShardedBuffer], Any] = {}

    def clip(self, tensors: Tensors) -> Tensors:
        """Compute `grad_norm`, the count of `updates` and the update's scale factors."""
        builder, ops, number = self._builder, self._builder.ops, self._builder.float32
        optimizer, one = self._optimizer, number(1)
        factor = one / tensors["backward_scale"]
        norm = ops.sqrt(builder.sum_over_replicas(tensors["squared_norm"])) * factor
        if optimizer.gradient_clipping:
            limit = number(optimizer.gradient_clipping)
            factor = factor * limit / ops.maximum(norm + number(1e-6), limit)
        applies = ops.isfinite(norm) & ops.greater(tensors["active"], number(0))
        count = tensors["earlier_updates"] + tensors["updates"] + one
        return {
            "grad_norm": norm,
            "updates": tensors["updates"] + builder.cast(applies, norm.dtype),
            "applies": applies,
            "gradient_factor": factor,
            "first_correction": one - ops.pow(number(optimizer.beta1), count),
            "second_correction": one - ops.pow(number(optimizer.beta2), count),
        }

    def update(self, buffer: ShardedBuffer, offset: DeviceTensor, tensors: Tensors) -> None:
        factors = {name: tensors[name] for name in _FACTORS}
        entries = buffer.entries(offset)
        if self._optimizer.rescales(buffer.shape):
            # The norms span every slice and replica, so measuring is a pass of its own.
            parts = [self._call(self._measure, buffer, entry, factors) for entry in entries]
            weight, step = (
                self._builder.sum_over_replicas(sum(rest, first)) for first, *rest in zip(*parts)
            )
            factors["learning_rate"] = factors["learning_rate"] * self._trust(weight, step)
        for entry in entries:
            self._call(self._apply, buffer, entry, factors)

    def _call(
        self,
        body: Callable[[ShardedBuffer, Tensors], list[DeviceTensor]],
        buffer: ShardedBuffer,
        entry: DeviceTensor,
        factors: Tensors,
    ) -> tuple[DeviceTensor, ...]:
        """Call `body` on one slice, through a graph that all the buffer's slices share."""
        name, inputs = f"{self._optimizer.name}{body.__name__}", {"entry": entry, **factors}
        if (name, buffer) not in self._graphs:
            self._graphs[name, buffer] = self._builder.subgraph(name, partial(body, buffer), inputs)
        return self._builder.ops.call(self._graphs[name, buffer], *inputs.values())

    def _trust(self, weight_squares: DeviceTensor, step_squares: DeviceTensor) -> DeviceTensor:
        ops, number = self._builder.ops, self._builder.float32
        defined = ops.greater(weight_squares, number(0)) & ops.greater(step_squares, number(0))
        return ops.where(defined, ops.sqrt(weight_squares) / ops.sqrt(step_squares), number(1))

    def _measure(self, buffer: ShardedBuffer, tensors: Tensors) -> list[DeviceTensor]:
        old = self._load(buffer, tensors["entry"])
        weight, step, _ = self._step(buffer, old, tensors)
        return [self._builder.ops.sum(each * each) for each in (weight, step)]

    def _apply(self, buffer: ShardedBuffer, tensors: Tensors) -> list[DeviceTensor]:
        builder, entry = self._builder, tensors["entry"]
        old = self._load(buffer, entry)
        weight, step, moments = self._step(buffer, old, tensors)
        weight = builder.ops.scaled_add(weight, step, b=-tensors["learning_rate"])
        # In float16 this cast is where stochastic rounding keeps small steps from being lost.
        weight = builder.cast(weight, old[WEIGHTS].dtype)
        # Chosen, not multiplied by zero: a skipped update is full of NaN.
        new = {
            kind: builder.ops.where(tensors["applies"], value, old[kind])
            for kind, value in zip((WEIGHTS, *self._optimizer.moments), (weight, *moments))
        }
        with builder.one_exchange():
            for kind, value in new.items():
                builder.ops.remote_store(buffer.remote[kind], entry, value)
        return []

    def _load(self, buffer: ShardedBuffer, entry: DeviceTensor) -> Tensors:
        with self._builder.one_exchange():
            load = self._builder.ops.remote_load
            return {kind: load(remote, entry) for kind, remote in buffer.remote.items()}

    def _step(
        self, buffer: ShardedBuffer, old: Tensors, tensors: Tensors
    ) -> tuple[DeviceTensor, DeviceTensor, list[DeviceTensor]]:
        """The float32 weight, what a rate of 1 would take from it, and the new moments."""
        builder, optimizer, number = self._builder, self._optimizer, self._builder.float32
        # Its factors are tensors: the SDK takes both, or `b` alone.
        scaled_add = builder.ops.scaled_add
        weight = builder.cast(old[WEIGHTS], builder.popxl.float32)
        gradient = buffer.summed_gradient(old[GRADIENTS]) * tensors["gradient_factor"]
        decay = optimizer.decay_for(buffer.shape)
        if decay and optimizer.decays_gradient:
            gradient = scaled_add(gradient, weight, b=number(decay))
        moments = [old[moment] for moment in optimizer.moments]
        if optimizer.name == "sgd":
            moments = [scaled_add(gradient, each, b=number(optimizer.momentum)) for each in moments]
            return weight, moments[0] if moments else gradient, moments

        betas, samples = (optimizer.beta1, optimizer.beta2), (gradient, gradient * gradient)
        first, second = moments = [
            scaled_add(moment, sample, a=number(beta), b=number(1 - beta))
            for moment, beta, sample in zip(moments, betas, samples)
        ]
        if optimizer.bias_correction:
            first, second = (
                first / tensors["first_correction"],
                second / tensors["second_correction"],
            )
        step = first / (builder.ops.sqrt(second) + number(optimizer.epsilon))
        if decay and not optimizer.decays_gradient:
            step = scaled_add(step, weight, b=number(decay))
        return weight, step, moments


class BlockUpdate:
    """Builds the update of one block's parameters. It has the same interface as a Phase."""

    controls = _FACTORS
    carried = ()

    def __init__(self, updater: Updater, store: ParameterStore, block: Block) -> None:
        self._updater, self._store, self._names = updater, store, block.updates
        self.name = f"{block.name}_update"

    def signature(self) -> Hashable:
        return tuple(self._store.buffers[name] for name in self._names)

    def numbers(self) -> dict[str, int]:
        return {f"offset {name}": self._store.offsets[name] for name in self._names}

    def build(self, tensors: Tensors) -> Tensors:
        for name in self._names:
            self._updater.update(self._store.buffers[name], tensors[f"offset {name}"], tensors)
        return {}
