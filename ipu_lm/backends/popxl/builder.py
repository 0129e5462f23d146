"""Finds the IPUs, builds an Ir from a few shared idioms, and compiles it."""

from __future__ import annotations

import contextlib
import hashlib
import math
from typing import Any, Callable, Collection, Dict, Iterator, Mapping

import numpy as np

from ipu_lm.backends.sdk import import_sdk, instance_position, make_cache_folder
from ipu_lm.core.errors import UserError
from ipu_lm.program.program import Program
from ipu_lm.program.target import Target

# The SDK is imported at run time, so its classes cannot be named in annotations.
DeviceTensor = Any
Tensors = Dict[str, DeviceTensor]

# An IPU reaches more Streaming Memory only with an option that slows it down.
_UNEXTENDED_MEMORY = 16 * 10**9


class Builder:
    """A PopXL Ir under construction, with the idioms that every part of a program is built from.

    `replication` is a number of replicas, or "popdist" to take it from `poprun`.
    """

    def __init__(self, target: Target, replication: int | str = 1, io_tiles: int = 0) -> None:
        self.target, self.io_tiles = target, io_tiles
        self.remote_bytes = 0  # in each IPU's Streaming Memory
        self.popxl = import_sdk("popxl", target.emulated)
        self.ops = import_sdk("popxl.ops", target.emulated)
        self.transforms = import_sdk("popxl.transforms", target.emulated)
        self.ir = self.popxl.Ir(replication=replication)
        self.replicas: int = self.ir.replication_factor
        _, self.instances = instance_position(target.emulated)
        self.precision = getattr(self.popxl, target.precision)

    def constant(self, value: Any, dtype: Any) -> DeviceTensor:
        """A constant named after its data.

        The executable cache hashes tensors' names and shapes but not their values, so under a
        plain name a changed constant would bring back a stale program.
        """
        data = np.asarray(value, dtype.as_numpy())
        digest = hashlib.sha256(data.tobytes()).hexdigest()[:12]
        return self.popxl.constant(data, dtype, name=f"constant_{digest}")

    def remote_buffer(self, shape: tuple[int, ...], dtype: Any, entries: int) -> Any:
        self.remote_bytes += entries * math.prod(shape) * np.dtype(dtype.as_numpy()).itemsize
        return self.popxl.remote_buffer(shape, dtype, entries)

    def partials_for(self, dtype: Any) -> Any:
        """The type in which to add up numbers of `dtype`."""
        return dtype if self.target.ipu.half_partials else self.popxl.float32

    def int32(self, value: Any) -> DeviceTensor:
        return self.constant(value, self.popxl.int32)

    def float32(self, value: Any) -> DeviceTensor:
        return self.constant(value, self.popxl.float32)

    def cast(self, tensor: DeviceTensor, dtype: Any) -> DeviceTensor:
        return tensor if tensor.dtype == dtype else self.ops.cast(tensor, dtype)

    def reshape(self, tensor: DeviceTensor, shape: Collection[int]) -> DeviceTensor:
        return tensor if tensor.shape == tuple(shape) else self.ops.reshape(tensor, tuple(shape))

    def narrow(self, tensor: DeviceTensor, axis: int, start: int, stop: int) -> DeviceTensor:
        if (start, stop) == (0, tensor.shape[axis]):
            return tensor
        return self.ops.slice(tensor, start=start, stop=stop, axis=axis)

    def concat(self, tensors: list[DeviceTensor], axis: int = 0) -> DeviceTensor:
        return tensors[0] if len(tensors) == 1 else self.ops.concat(tensors, axis)

    def sum_over_replicas(self, tensor: DeviceTensor) -> DeviceTensor:
        return self.ops.collectives.replicated_all_reduce(tensor) if self.replicas > 1 else tensor

    def join_replicas(self, shard: DeviceTensor) -> DeviceTensor:
        """Every replica's flat tensor, end to end."""
        return self.ops.collectives.replicated_all_gather(shard) if self.replicas > 1 else shard

    @contextlib.contextmanager
    def one_exchange(self) -> Iterator[None]:
        """Merge independent transfers, which then share one synchronisation with the host."""
        with self.transforms.merge_exchange(), self.popxl.in_sequence(False):
            yield

    def subgraph(
        self,
        name: str,
        body: Callable[[Tensors], Collection[DeviceTensor]],
        like: Mapping[str, DeviceTensor],
        modified: Collection[str] = (),
    ) -> Any:
        """A graph with inputs shaped like `like`, whose operations run in the order written."""
        graph = self.ir.create_empty_graph(name)
        with graph, self.popxl.in_sequence():
            inputs = {
                key: self.popxl.graph_input(
                    tensor.shape, tensor.dtype, identifier(key), by_ref=key in modified
                )
                for key, tensor in like.items()
            }
            for output in body(inputs):
                self.popxl.graph_output(output)
        return graph

    def loop(
        self,
        name: str,
        count: int,
        body: Callable[[DeviceTensor, Tensors], Tensors | None],
        shared: Mapping[str, DeviceTensor],
        *,
        carried: Mapping[str, DeviceTensor] | None = None,
        modified: Collection[str] = (),
    ) -> Tensors:
        """Repeat `body(index, tensors)` on the device, building it once.

        A graph cannot use its parent's tensors, so `body` gets its own for `shared` and `carried`.
        It returns the next value of each carried one, and may change those in `modified` in place.
        """
        carried = carried or {}

        def iteration(inputs: Tensors) -> list[DeviceTensor]:
            index = inputs.pop("loop_index")
            results = body(index, inputs) or {}
            return [index + self.int32(1), *(results[key] for key in carried)]

        inputs = {"loop_index": self.int32(0), **carried, **shared}
        graph = self.subgraph(f"{name}_x{count}", iteration, inputs, modified)
        _, *results = self.ops.repeat(graph, count, *inputs.values())
        return dict(zip(carried, results))


def identifier(name: str) -> str:
    """A name without the separators that PopXL reads as scopes."""
    return "".join(character if character.isalnum() else "_" for character in name)


def make_builder(program: Program, target: Target) -> Builder:
    """Start an Ir with the program's replicas and the compiler's options."""
    replicas = program.batch.replicas
    under_poprun = import_sdk("popdist", target.emulated).isPopdistEnvSet()
    io_tiles = target.ipu.io_tiles_for(program.batch.micro_batches)
    builder = Builder(target, "popdist" if under_poprun else replicas, io_tiles)
    if builder.replicas != replicas:
        raise UserError(
            f"poprun started {builder.replicas} replicas, but the program has {replicas}: "
            "give --data_parallel the same number, or auto"
        )

    # PopXL has no public way to set these; its own examples reach them like this.
    options = builder.ir._pb_ir.getSessionOptions()
    options.numIOTiles = io_tiles
    options.enableStableNorm = True
    if program.training and target.precision == "float16":
        options.enableStochasticRounding = target.ipu.stochastic_rounding
        # By default an IPU saturates float16, which would hide an overflow from the gradient norm.
        options.engineOptions = {**options.engineOptions, "debug.nanOverflowMode": "true"}
    options.enableEngineCaching = target.ipu.cache_dir is not None
    if target.ipu.cache_dir is not None:
        options.cachePath = make_cache_folder(target.ipu.cache_dir)
    return builder


def compile_session(builder: Builder, program: Program) -> Any:
    """A `popxl.Session`. It compiles for the IPUs that it finds, without attaching to them."""
    if builder.remote_bytes > _UNEXTENDED_MEMORY:
        options = builder.ir._pb_ir.getSessionOptions()
        options.engineOptions = {**options.engineOptions, "target.extendedMemory": "true"}
    try:
        return builder.popxl.Session(builder.ir, "ipu_hw", weights_to_host_on_exit=program.training)
    except Exception as error:
        if type(error).__name__ == "OutOfMemoryException":
            raise UserError(
                "the program does not fit in an IPU's memory: lower --micro_batch_size, "
                "--layers_per_phase or --available_memory_proportion"
            ) from error
        # The SDK has no class of its own for this one.
        if isinstance(error, RuntimeError) and "IPUs" in str(error):
            raise UserError(
                f"found no device of {builder.replicas} IPU(s) to compile for. Check `gc-monitor`; "
                "on a host without IPUs, name Poplar's target system in POPXL_OFFLINE_DEVICE"
            ) from error
        raise
