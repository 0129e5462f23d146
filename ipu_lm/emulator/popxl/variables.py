"""Creates variables: on the chip, in Streaming Memory, and sharded across replicas."""

from __future__ import annotations

import math

import numpy as np

from . import dtypes, ops
from .context import ExecutionContext, _execution_context, gcg, gir
from .errors import refusal
from .remote_buffer import RemoteBuffer
from .replica_grouping import ReplicaGrouping
from .tensor import HostScalarTensor, Tensor, TensorSpec, Variable
from .utils import to_numpy


def variable(
    data: HostScalarTensor,
    dtype: dtypes.dtype | None = None,
    name: str | None = None,
    downcast: bool = True,
    replica_grouping: ReplicaGrouping | None = None,
    retrieval_mode: str | None = None,
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> Variable:
    """Add a variable. With several replica groups, `data` starts with an axis of groups."""
    graph = gcg()
    graph.ir._check_not_compiled()
    if graph is not graph.main_graph:
        raise refusal("Variables can be created only in the main graph.", ValueError)
    if retrieval_mode not in (None, "one_per_group", "all_replicas"):
        raise refusal(f"Unknown retrieval_mode {retrieval_mode!r}.", ValueError)
    copy = not isinstance(data, np.memmap)
    array = to_numpy(data, dtype, downcast, copy, log2_scale, nan_on_overflow)
    grouping = replica_grouping or graph.ir.replica_grouping()
    spec = TensorSpec(_replica_shape(array.shape, grouping), dtypes.dtype.as_dtype(array))
    tensor = Variable._create(graph, spec, name)
    tensor._data = array
    tensor._replica_grouping = grouping
    tensor._retrieval_mode = retrieval_mode or "one_per_group"
    return tensor


def remote_variable(
    data: HostScalarTensor,
    remote_buffer: RemoteBuffer,
    offset: int = 0,
    dtype: dtypes.dtype | None = None,
    name: str | None = None,
    downcast: bool = True,
    replica_grouping: ReplicaGrouping | None = None,
    retrieval_mode: str | None = "one_per_group",
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> Variable:
    """Add a variable that lives in one entry of a remote buffer."""
    tensor = variable(
        data, dtype, name, downcast, replica_grouping, retrieval_mode, log2_scale, nan_on_overflow
    )
    if tensor.nelms != math.prod(remote_buffer.tensor_shape):
        raise refusal(f"{tensor} does not fill an entry of {remote_buffer}.", ValueError)
    _place(tensor, remote_buffer, offset)
    return tensor


def remote_replica_sharded_variable(
    data: HostScalarTensor,
    remote_buffer: RemoteBuffer,
    offset: int = 0,
    dtype: dtypes.dtype | None = None,
    name: str | None = None,
    downcast: bool = True,
    replica_grouping: ReplicaGrouping | None = None,
    retrieval_mode: str | None = "one_per_group",
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> Variable:
    """Add a remote variable of which each replica holds one flat shard."""
    if gir().replication_factor < 2:
        raise refusal("A sharded variable needs more than one replica.", ValueError)
    tensor = variable(
        data, dtype, name, downcast, replica_grouping, retrieval_mode, log2_scale, nan_on_overflow
    )
    if remote_buffer.meta_shape not in ((), tensor.shape):
        problem = f"{remote_buffer} holds shards of {remote_buffer.meta_shape}, not of {tensor}."
        raise refusal(problem, ValueError)
    remote_buffer.meta_shape = tensor.shape
    tensor._shards = _shard_count(tensor, remote_buffer)
    _place(tensor, remote_buffer, offset)
    return tensor


def replica_sharded_buffer(
    shape: tuple[int, ...],
    dtype: dtypes.dtype,
    replica_grouping: ReplicaGrouping | None = None,
    shard_over: int | None = None,
    entries: int = 1,
) -> RemoteBuffer:
    """Make a buffer for shards of variables whose shape on the host is `shape`."""
    grouping = replica_grouping or gir().replica_grouping()
    shards = grouping.group_size if shard_over is None else shard_over
    if grouping.group_size % shards:
        problem = f"shard_over={shards} must divide the group size, {grouping.group_size}."
        raise refusal(problem, ValueError)
    whole = tuple(shape[1:] if grouping.num_groups > 1 else shape)
    buffer = RemoteBuffer((math.ceil(math.prod(whole) / shards),), dtype, entries)
    buffer.meta_shape = whole
    buffer._shard_over = shards
    return buffer


def replica_sharded_variable(
    data: HostScalarTensor,
    dtype: dtypes.dtype | None = None,
    name: str | None = None,
    downcast: bool = True,
    replica_grouping: ReplicaGrouping | None = None,
    shard_over: int | None = None,
    retrieval_mode: str | None = "one_per_group",
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> tuple[Variable, Tensor]:
    """Add a sharded variable. Return its handle for the host and its shard on the chip."""
    array = to_numpy(data, dtype, downcast, False, log2_scale, nan_on_overflow)
    element = dtypes.dtype.as_dtype(array)
    buffer = replica_sharded_buffer(array.shape, element, replica_grouping, shard_over)
    handle = remote_replica_sharded_variable(
        array, buffer, 0, dtype, name, downcast, replica_grouping, retrieval_mode
    )
    with _execution_context(ExecutionContext.WeightsFromHostFragment):
        shard = ops.remote_load(buffer, 0, f"{handle.name}_rts")
    with _execution_context(ExecutionContext.WeightsToHostFragment):
        ops.remote_store(buffer, 0, shard)
    return handle, shard


def _replica_shape(host_shape: tuple[int, ...], grouping: ReplicaGrouping) -> tuple[int, ...]:
    groups = grouping.num_groups
    if groups == 1:
        return host_shape
    if host_shape[:1] != (groups,):
        raise refusal(f"Data for {groups} replica groups cannot have the shape {host_shape}.")
    return host_shape[1:]


def _shard_count(tensor: Variable, buffer: RemoteBuffer) -> int:
    size = tensor.replica_grouping.group_size
    candidates = [buffer._shard_over] if buffer._shard_over else range(size, 0, -1)
    for shards in candidates:
        fits = math.ceil(tensor.nelms / shards) == math.prod(buffer.tensor_shape)
        if fits and size % shards == 0:
            return shards
    raise refusal(f"Shards of {tensor} in groups of {size} do not fit {buffer}.", ValueError)


def _place(tensor: Variable, buffer: RemoteBuffer, offset: int) -> None:
    if tensor.dtype is not buffer.tensor_dtype:
        raise refusal(f"{tensor} does not have the dtype of {buffer}.", ValueError)
    if offset in buffer._variables:
        raise refusal(f"Entry {offset} of {buffer} already holds {buffer._variables[offset]}.")
    buffer._variables[offset] = tensor
    tensor._remote = (buffer, offset)
