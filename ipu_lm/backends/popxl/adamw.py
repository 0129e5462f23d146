"""Clipping and AdamW, on one replica's shard of one slice at a time."""

from __future__ import annotations

from functools import partial
from typing import Any, Hashable

from ipu_lm.backends.popxl.builder import Builder, DeviceTensor, Tensors
from ipu_lm.backends.popxl.parameters import GRADIENTS, WEIGHTS, ParameterStore, Shelf
from ipu_lm.program.optimizer import MOMENTS, Optimizer
from ipu_lm.program.program import Block

_FACTORS = ("applies", "gradient_factor", "learning_rate", "first_correction", "second_correction")


class AdamW:
    def __init__(self, builder: Builder, optimizer: Optimizer) -> None:
        self._builder, self._optimizer = builder, optimizer
        self._graphs: dict[Shelf, Any] = {}

    def clip(self, tensors: Tensors) -> Tensors:
        """From `squared_norm` and the controls: `grad_norm`, the new `updates` and the factors."""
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

    def update(self, shelf: Shelf, offset: DeviceTensor, tensors: Tensors) -> None:
        for entry in shelf.entries(offset):
            inputs = {"entry": entry, **{name: tensors[name] for name in _FACTORS}}
            if shelf not in self._graphs:
                body = partial(self._update_slice, shelf)
                self._graphs[shelf] = self._builder.subgraph("adamw", body, inputs)
            self._builder.ops.call(self._graphs[shelf], *inputs.values())

    def _update_slice(self, shelf: Shelf, tensors: Tensors) -> list[DeviceTensor]:
        builder, ops, number = self._builder, self._builder.ops, self._builder.float32
        optimizer, entry = self._optimizer, tensors["entry"]
        with builder.one_exchange():
            old = {kind: ops.remote_load(buffer, entry) for kind, buffer in shelf.buffers.items()}

        gradient = old[GRADIENTS] * tensors["gradient_factor"]
        first, second = (
            old[moment] * number(beta) + sample * number(1 - beta)
            for moment, beta, sample in zip(
                MOMENTS, (optimizer.beta1, optimizer.beta2), (gradient, gradient * gradient)
            )
        )
        root = ops.sqrt(second / tensors["second_correction"]) + number(optimizer.epsilon)
        step = first / tensors["first_correction"] / root
        weight = builder.cast(old[WEIGHTS], builder.popxl.float32)
        decay = optimizer.decay_for(shelf.shape)
        if decay:
            step = step + weight * number(decay)
        # In float16 this cast is where stochastic rounding keeps small steps from being lost.
        weight = builder.cast(weight - step * tensors["learning_rate"], builder.precision)

        # Chosen, not multiplied by zero: a skipped update is full of NaN.
        new = {
            kind: ops.where(tensors["applies"], value, old[kind])
            for kind, value in zip((WEIGHTS, *MOMENTS), (weight, first, second))
        }
        with builder.one_exchange():
            for kind, value in new.items():
                ops.remote_store(shelf.buffers[kind], entry, value)
        return []


class BlockUpdate:
    """A Visit that updates its block. It offers what a Phase offers."""

    controls = _FACTORS
    carried = ()

    def __init__(self, adamw: AdamW, store: ParameterStore, block: Block) -> None:
        self._adamw, self._store, self._names = adamw, store, block.updates
        self.name = f"{block.name}_update"

    def signature(self) -> Hashable:
        return tuple(self._store.shelves[name] for name in self._names)

    def numbers(self) -> dict[str, int]:
        return {f"offset {name}": self._store.offsets[name] for name in self._names}

    def build(self, tensors: Tensors) -> Tensors:
        for name in self._names:
            self._adamw.update(self._store.shelves[name], tensors[f"offset {name}"], tensors)
        return {}
