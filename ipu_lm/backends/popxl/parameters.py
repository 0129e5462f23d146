"""Weights, gradients and moments in Streaming Memory, sharded across the replicas.

A tensor is flattened and cut into slices, and each slice into a shard for every replica. The shards
are ordinary variables that differ by replica. PopXL's own sharded tensors reorder their elements
and allow only a few operations, of which `where`, needed to skip an update, is not one.
"""

from __future__ import annotations

import math
from typing import Any, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from graphs import Graph
from ipu_lm.backends.popxl.builder import Builder, DeviceTensor, Tensors, identifier
from ipu_lm.core.state import State
from ipu_lm.program.program import Program

WEIGHTS, GRADIENTS = "weights", "gradients"

# Elements that a replica updates at once. An update holds about ten float32 tensors of this size.
LARGEST_SHARD = 2**21


class ShardedBuffer:
    """Remote buffers for all parameters of one shape, so that an offset alone tells them apart.

    A parameter's slices lie in consecutive entries, at the same offset in each buffer.
    """

    def __init__(
        self, builder: Builder, shape: tuple[int, ...], dtype: Any, count: int, kinds: Sequence[str]
    ) -> None:
        """`kinds` are what a parameter has besides its weights: nothing, if it isn't trained."""
        self._builder, self.shape, self.trained = builder, shape, bool(kinds)
        self.size = math.prod(shape)
        self.slices = math.ceil(self.size / (builder.replicas * LARGEST_SHARD))
        self.shard = math.ceil(self.size / (builder.replicas * self.slices))
        dtypes = {WEIGHTS: dtype, **dict.fromkeys(kinds, builder.popxl.float32)}
        self.remote = {
            kind: builder.popxl.remote_buffer((self.shard,), dtype, count * self.slices)
            for kind, dtype in dtypes.items()
        }

    def entries(self, offset: DeviceTensor) -> list[DeviceTensor]:
        return [offset, *(offset + self._builder.int32(index) for index in range(1, self.slices))]

    def assemble(self, shards: list[DeviceTensor]) -> DeviceTensor:
        """The whole tensor, from this replica's shard of each slice."""
        builder = self._builder
        flat = builder.concat([builder.join_replicas(shard) for shard in shards])
        return builder.reshape(builder.narrow(flat, 0, 0, self.size), self.shape)

    def scatter_sum(self, tensor: DeviceTensor) -> Iterator[DeviceTensor]:
        """This replica's shard of each slice of a tensor's sum over the replicas."""
        builder, ops = self._builder, self._builder.ops
        flat, length = builder.reshape(tensor, (self.size,)), self.shard * builder.replicas
        for start in range(0, self.slices * length, length):
            stop = min(start + length, self.size)
            piece = builder.narrow(flat, 0, start, stop)
            if stop - start < length:
                piece = ops.concat([piece, ops.init((length - stop + start,), piece.dtype)])
            yield (
                ops.collectives.replicated_reduce_scatter(piece) if builder.replicas > 1 else piece
            )

    def to_host_slices(self, kind: str, tensor: Tensor | None) -> np.ndarray:
        """The data of a tensor's variables, or zeros for None. A lone replica has no axis."""
        replicas = self._builder.replicas
        shape = (self.slices, replicas, self.shard) if replicas > 1 else (self.slices, self.shard)
        data = np.zeros(shape, self.remote[kind].tensor_dtype.as_numpy())
        if tensor is not None:
            torch.from_numpy(data).view(-1)[: self.size] = tensor.detach().reshape(-1)
        return data


class ParameterStore:
    """The place of every parameter in a ShardedBuffer, and the host's variables for it."""

    def __init__(self, builder: Builder, graph: Graph, program: Program, state: State) -> None:
        self._builder = builder
        alike: dict[tuple[tuple[int, ...], Any, bool], list[str]] = {}
        for name, tensor in graph.named_parameters():
            dtype = builder.popxl.float32 if name in graph.float32_parameters else builder.precision
            dtype = dtype if tensor.is_floating_point() else builder.popxl.int32
            key = (tuple(tensor.shape), dtype, program.training and tensor.requires_grad)
            alike.setdefault(key, []).append(name)
        self.buffers: dict[str, ShardedBuffer] = {}
        self.offsets: dict[str, int] = {}
        for (shape, dtype, trained), names in alike.items():
            buffer = ShardedBuffer(
                builder, shape, dtype, len(names), (GRADIENTS, *program.moments) if trained else ()
            )
            for position, name in enumerate(names):
                self.buffers[name], self.offsets[name] = buffer, position * buffer.slices

        self._types = {name: tensor.dtype for name, tensor in graph.named_parameters()}
        self.names = list(self._types)
        self.trained = [name for name in self.names if self.buffers[name].trained]
        self._variables: dict[tuple[str, str], list[Any]] = {}
        for name in self.names:
            self._add_variables(WEIGHTS, name, state.weights[name])
        for moment in program.moments:
            for name in self.trained:
                saved = state.moments[f"{moment}/{name}"] if state.moments else None
                self._add_variables(moment, name, saved)

    def load_weights(self, offsets: Mapping[str, DeviceTensor]) -> Tensors:
        """Whole weights, for the parameters that share buffers with those named."""
        builder, buffers = self._builder, self.buffers
        entries = {name: buffers[name].entries(offset) for name, offset in offsets.items()}
        if not entries:
            return {}
        with builder.one_exchange():
            shards = {
                name: [builder.ops.remote_load(buffers[name].remote[WEIGHTS], at) for at in places]
                for name, places in entries.items()
            }
        return {name: buffers[name].assemble(shards[name]) for name in offsets}

    def read(self, session: Any, kind: str, name: str) -> Tensor:
        variables, buffer = self._variables[kind, name], self.buffers[name]
        flat = np.concatenate([session.get_tensor_data(each).reshape(-1) for each in variables])
        tensor = torch.from_numpy(flat[: buffer.size]).reshape(buffer.shape)
        return tensor.float() if tensor.is_floating_point() else tensor.to(self._types[name])

    def write_weights(self, session: Any, weights: Mapping[str, Tensor]) -> None:
        data: dict[Any, np.ndarray] = {}
        for name in self.names:
            slices = self.buffers[name].to_host_slices(WEIGHTS, weights[name])
            data.update(zip(self._variables[WEIGHTS, name], slices))
        session.write_variables_data(data)

    def _add_variables(self, kind: str, name: str, tensor: Tensor | None) -> None:
        builder, buffer = self._builder, self.buffers[name]
        self._variables[kind, name] = [
            builder.popxl.remote_variable(
                data,
                buffer.remote[kind],
                self.offsets[name] + index,
                name=identifier(f"{kind}_{name}_{index}"),
                replica_grouping=builder.ir.replica_grouping(group_size=1),
            )
            for index, data in enumerate(buffer.to_host_slices(kind, tensor))
        ]
