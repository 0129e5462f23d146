"""Weights, gradients and moments in Streaming Memory, sharded across the replicas.

A tensor is flattened and cut into slices, and each slice into a shard for every replica. The shards
are ordinary variables that differ by replica. PopXL's own sharded tensors reorder their elements
and allow only a few operations, of which `where`, needed to skip an update, is not one.
"""

from __future__ import annotations

import math
from typing import Any, Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from graphs import Graph
from ipu_lm.backends.popxl.builder import Builder, DeviceTensor, Tensors, identifier
from ipu_lm.core.errors import UnsupportedStage
from ipu_lm.core.state import State
from ipu_lm.program.program import Program

WEIGHTS, GRADIENTS = "weights", "gradients"

# Elements that a replica updates at once. An update holds about ten float32 tensors of this size.
LARGEST_SHARD = 2**21


class ShardedBuffer:
    """Remote buffers for all parameters of one shape, so that an offset alone tells them apart.

    A parameter's slices lie in consecutive entries, at the same offset in each buffer. Slices and
    reshapes here are views, since a copy of a vocabulary's table is tens of megabytes.
    """

    def __init__(
        self,
        builder: Builder,
        program: Program,
        kind: tuple[tuple[int, ...], Any, bool],
        count: int,
    ) -> None:
        """Make the buffers for one kind of parameter.

        `kind` is the parameters' shape, their type, and whether they are trained.
        """
        self._builder = builder
        self.shape, dtype, self.trained = kind
        self.size = math.prod(self.shape)
        self.slices = math.ceil(self.size / (builder.replicas * LARGEST_SHARD))
        self.shard = math.ceil(self.size / (builder.replicas * self.slices))
        if dtype == builder.popxl.float16:
            self.shard += self.shard % 2  # Transfers and collectives move whole 32-bit words.
        dtypes = {WEIGHTS: dtype}
        if self.trained:
            dtypes[GRADIENTS] = builder.partials_for(dtype)
            dtypes.update(dict.fromkeys(program.moments, builder.popxl.float32))
        self.remote = {
            key: builder.remote_buffer((self.shard,), each, count * self.slices)
            for key, each in dtypes.items()
        }
        self._micro_batches = program.batch.micro_batches

    def entries(self, offset: DeviceTensor) -> list[DeviceTensor]:
        return [offset, *(offset + self._builder.int32(index) for index in range(1, self.slices))]

    def assemble(self, shards: list[DeviceTensor]) -> DeviceTensor:
        """The whole tensor, from this replica's shard of each slice."""
        ops = self._builder.ops
        slices = [self._builder.join_replicas(shard) for shard in shards]
        flat = ops.concat_(slices) if len(slices) > 1 else slices[0]
        return ops.reshape_(self._part(flat, 0, self.size), self.shape)

    def scatter_gradient(self, gradient: DeviceTensor) -> Iterator[DeviceTensor]:
        """This replica's shard of each slice of a gradient, combined over the replicas.

        In float16 it is the mean over all micro-batches, since their sum could overflow.
        """
        builder, ops = self._builder, self._builder.ops
        flat, length = ops.reshape_(gradient, (self.size,)), self.shard * builder.replicas
        as_mean = self.remote[GRADIENTS].tensor_dtype == builder.popxl.float16
        for start in range(0, self.slices * length, length):
            pieces = []
            if start < self.size:
                pieces.append(self._part(flat, start, min(start + length, self.size)))
            if missing := length - sum(piece.nelms for piece in pieces):
                pieces.append(ops.init((missing,), gradient.dtype))
            piece = ops.concat_(pieces) if len(pieces) > 1 else pieces[0]
            if as_mean:
                piece = ops.cast(
                    piece / builder.float32(self._micro_batches), builder.popxl.float16
                )
            if builder.replicas > 1:
                piece = ops.collectives.replicated_reduce_scatter(
                    piece, "mean" if as_mean else "add"
                )
            yield piece

    def summed_gradient(self, shard: DeviceTensor) -> DeviceTensor:
        """What `scatter_gradient` gave, as the float32 sum over all micro-batches."""
        builder = self._builder
        if shard.dtype == builder.popxl.float32:
            return shard
        count = builder.float32(self._micro_batches * builder.replicas)
        return builder.cast(shard, builder.popxl.float32) * count

    def _part(self, flat: DeviceTensor, start: int, stop: int) -> DeviceTensor:
        return flat if stop - start == flat.nelms else self._builder.ops.slice_(flat, start, stop)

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
            if not tensor.numel():
                raise UnsupportedStage(f"The popxl back end cannot keep {name}, which is empty")
            dtype = builder.popxl.float32 if name in graph.float32_parameters else builder.precision
            dtype = dtype if tensor.is_floating_point() else builder.popxl.int32
            key = (tuple(tensor.shape), dtype, program.training and tensor.requires_grad)
            alike.setdefault(key, []).append(name)
        self.buffers: dict[str, ShardedBuffer] = {}
        self.offsets: dict[str, int] = {}
        for kind, names in alike.items():
            buffer = ShardedBuffer(builder, program, kind, len(names))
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
        for name in weights:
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
                # In several poprun instances, the default would add the old values to the new.
                retrieval_mode="all_replicas",
            )
            for index, data in enumerate(buffer.to_host_slices(kind, tensor))
        ]
