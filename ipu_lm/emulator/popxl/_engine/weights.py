"""Copies variables between the host and the device, sharding and joining them on the way."""

from __future__ import annotations

import math
import warnings
from typing import TYPE_CHECKING

import numpy as np
import torch

from ... import poprun
from ...unsupported import not_emulated
from ..context import ExecutionContext
from ..tensor import Variable
from .values import Cell, Replicated, from_host

if TYPE_CHECKING:
    from ..ir import Ir
    from .device import Device

_STALE_SUM = (
    "As in the SDK, fetching an unsharded remote variable in several instances adds the host's old "
    'values to the new ones. Create it with retrieval_mode="all_replicas".'
)


def is_read_only(variable: Variable) -> bool:
    return isinstance(variable._data, np.memmap) and not variable._data.flags.writeable


def is_read_per_replica(variable: Variable) -> bool:
    return variable.retrieval_mode == "all_replicas" and variable.replica_grouping.group_size > 1


def host_copy(variable: Variable) -> np.ndarray:
    """Return the host's array, giving broadcast data memory of its own on first use."""
    if not variable._data.flags.writeable and not is_read_only(variable):
        variable._data = variable._data.copy()
    return variable._data


def upload(ir: Ir, device: Device) -> None:
    for variable in ir.main_graph.variables:
        spread = _spread(variable)
        values = [spread[replica] for replica in device.replicas]
        if variable._remote:
            for replica, value in zip(device.replicas, values):
                device.remote[(*variable._remote, replica)] = value
        else:
            device.on_chip[variable] = Cell(values)
    device.run_fragment(ExecutionContext.WeightsFromHostFragment)


def download(ir: Ir, device: Device) -> dict[Variable, np.ndarray]:
    """Update the host's copies, and return every replica's value of variables that ask so."""
    device.run_fragment(ExecutionContext.WeightsToHostFragment)
    by_replica = {}
    for variable in ir.main_graph.variables:
        values, groups = _on_all_replicas(variable, device), variable.replica_grouping._groups
        host = host_copy(variable)
        is_summed = _is_summed_over_instances(variable)
        for index, members in enumerate(groups):
            place = (index, ...) if len(groups) > 1 else (...,)
            if members[0] in device.replicas or not is_summed:
                host[place] = _whole(variable, values, members[0])
        if is_summed:
            warnings.warn(_STALE_SUM, stacklevel=1)
            host[...] = sum(poprun.all_gather(f"the sum of {variable}", np.asarray(host)))
        if isinstance(host, np.memmap):
            host.flush()
        if is_read_per_replica(variable):
            wholes = [_whole(variable, values, replica) for replica in range(len(values))]
            by_replica[variable] = np.stack(wholes).astype(host.dtype)
    return by_replica


def _on_all_replicas(variable: Variable, device: Device) -> Replicated:
    if variable._remote:
        own = [device.remote[(*variable._remote, replica)] for replica in device.replicas]
        return list(device.everywhere(f"the fetch of {variable}", own).values())
    own, replicas = device.on_chip[variable].read(), variable.ir.replication_factor
    if len(own) == replicas:
        return own
    if variable.replica_grouping.num_groups > 1 or is_read_per_replica(variable):
        raise not_emulated("Fetching an on-chip variable by replica or group in several instances")
    return own[:1] * replicas  # Each instance reads its own first replica.


def _is_summed_over_instances(variable: Variable) -> bool:
    """Whether each instance writes only its own groups into its copy, and all copies are added."""
    return (
        variable.ir._options.enableDistributedReplicatedGraphs
        and variable.retrieval_mode == "one_per_group"
        and variable._remote is not None
        and not variable._remote[0].meta_shape
    )


def split_evenly(value: torch.Tensor, shards: int) -> Replicated:
    """Cut a value into flat shards of one length, padding the end with zeros."""
    flat = value.reshape(-1)
    padding = -len(flat) % shards
    if padding:
        flat = torch.cat([flat, flat.new_zeros(padding)])
    return list(flat.reshape(shards, -1))


def join_shards(shards: Replicated, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.cat([shard.reshape(-1) for shard in shards])[: math.prod(shape)].view(shape)


def _spread(variable: Variable) -> Replicated:
    groups = variable.replica_grouping._groups
    data = from_host(variable._data)
    values = {}
    for members, whole in zip(groups, data if len(groups) > 1 else [data]):
        pieces = [whole]
        if variable._remote:
            shape = variable._remote[0].tensor_shape
            pieces = [piece.reshape(shape) for piece in split_evenly(whole, variable._shards)]
        values.update({r: pieces[rank % len(pieces)] for rank, r in enumerate(members)})
    return [values[replica] for replica in sorted(values)]


def _whole(variable: Variable, values: Replicated, replica: int) -> np.ndarray:
    """Return the variable as one replica sees it, with the shards of its neighbours."""
    members = next(group for group in variable.replica_grouping._groups if replica in group)
    first = members.index(replica) // variable._shards * variable._shards
    shards = [values[member] for member in members[first : first + variable._shards]]
    return join_shards(shards, variable.shape).numpy()
