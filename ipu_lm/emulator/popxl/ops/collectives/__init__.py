"""Operations across the replicas of a group."""

from __future__ import annotations

import functools
import math
from typing import Callable

import torch

from ....unsupported import missing_names
from ... import dtypes
from ..._engine.op import Collective, Kernel
from ..._engine.values import Replicated
from ..._engine.weights import join_shards, split_evenly
from ...context import gir
from ...errors import refusal
from ...replica_grouping import ReplicaGrouping
from ...tensor import Tensor, TensorSpec
from .._rules import axis_of, check_floats, check_operands


def _sum(values: Replicated) -> torch.Tensor:
    if len(values) == 1:
        return values[0]
    return functools.reduce(torch.Tensor.add_, values[2:], values[0] + values[1])


_REDUCERS: dict[str, Callable[[Replicated], torch.Tensor]] = {
    "add": _sum,
    "mean": lambda values: _sum(values) / len(values),
    "min": lambda values: functools.reduce(torch.minimum, values),
    "max": lambda values: functools.reduce(torch.maximum, values),
    "and": lambda values: functools.reduce(torch.logical_and, values),
    "or": lambda values: functools.reduce(torch.logical_or, values),
    "square_add": lambda values: _sum([x * x for x in values]),
}


def _check_reduction(t: Tensor, op: str) -> None:
    check_operands(t)
    if op == "mul":
        raise refusal("The SDK computes the mean when asked for 'mul'.", ValueError)
    if op not in _REDUCERS:
        raise refusal(f"{op!r} is none of {', '.join(_REDUCERS)}.", ValueError)
    if op == "mean":
        check_floats("A mean", t)
    if (op in ("and", "or")) != (t.dtype is dtypes.bool):
        raise refusal(f"Cannot reduce {t} with {op!r}.")


def _group_or_all(group: ReplicaGrouping | None) -> ReplicaGrouping:
    if group is not None and not group.is_const:
        raise refusal(f"A collective needs a constant stride, unlike {group}.", NotImplementedError)
    return group or gir().replica_grouping()


def _collective(kind: str, kernel: Kernel, t: Tensor, group: ReplicaGrouping | None) -> Collective:
    groups = _group_or_all(group)._groups
    op = Collective(kind, [t])
    op.kernel, op.groups = kernel, groups
    return op


def _all_reduce(t: Tensor, op: str, group: ReplicaGrouping | None) -> Collective:
    _check_reduction(t, op)
    return _collective("replicated_all_reduce", lambda xs: [_REDUCERS[op](xs)] * len(xs), t, group)


def replicated_all_reduce(
    t: Tensor, op: str = "add", group: ReplicaGrouping | None = None
) -> Tensor:
    return _all_reduce(t, op, group).add_output(t.spec)


def replicated_all_reduce_(
    t: Tensor, op: str = "add", group: ReplicaGrouping | None = None
) -> Tensor:
    return _all_reduce(t, op, group).add_updated_output()


def _shard_spec(t: Tensor, group: ReplicaGrouping | None, remember_shape: bool) -> TensorSpec:
    length = math.ceil(t.nelms / _group_or_all(group).group_size)
    return TensorSpec((length,), t.dtype, t.shape if remember_shape else ())


def replicated_reduce_scatter(
    t: Tensor,
    op: str = "add",
    group: ReplicaGrouping | None = None,
    configure_output_for_replicated_tensor_sharding: bool = False,
) -> Tensor:
    """Reduce, and give each replica one flat shard of the result."""
    _check_reduction(t, op)
    spec = _shard_spec(t, group, configure_output_for_replicated_tensor_sharding)
    return _collective(
        "replicated_reduce_scatter", lambda xs: split_evenly(_REDUCERS[op](xs), len(xs)), t, group
    ).add_output(spec)


def _own_shard(t: Tensor, group: ReplicaGrouping | None, spec: TensorSpec) -> Tensor:
    def keep_own(values: Replicated) -> Replicated:
        shards = [split_evenly(value, len(values))[rank] for rank, value in enumerate(values)]
        return [shard.reshape(spec.shape) for shard in shards]

    op = _collective("replicated_slice", keep_own, t, group)
    op.exact = True
    op.reverse = lambda grad: _joined(grad, group, t.spec)
    return op.add_output(spec)


def _joined(t: Tensor, group: ReplicaGrouping | None, spec: TensorSpec) -> Tensor:
    shape = spec.shape
    op = _collective(
        "replicated_all_gather", lambda xs: [join_shards(xs, shape)] * len(xs), t, group
    )
    op.exact = True
    # As in the SDK, each replica keeps its part of its own gradient: nothing is summed.
    op.reverse = lambda grad: _own_shard(grad, group, t.spec)
    return op.add_output(spec)


def replica_sharded_slice(t: Tensor, group: ReplicaGrouping | None = None) -> Tensor:
    """Keep this replica's shard of its own value, as a sharded variable would hold it."""
    check_operands(t)
    return _own_shard(t, group, _shard_spec(t, group, remember_shape=True))


def _move_axis(t: Tensor, source: int, destination: int) -> Tensor:
    if source == destination:
        return t
    order = [axis for axis in range(t.rank) if axis != source]
    return t.transpose([*order[:destination], source, *order[destination:]])


def _check_axis(t: Tensor, axis: int) -> None:
    if axis:
        axis_of(t, axis)
    if axis < 0:
        raise refusal("The SDK takes a negative axis for axis 0 here: count from 0.", ValueError)


def replicated_slice(t: Tensor, axis: int = 0, group: ReplicaGrouping | None = None) -> Tensor:
    """Keep this replica's part of an axis, dropping the axis if one element is left."""
    check_operands(t)
    _check_axis(t, axis)
    length, remainder = divmod(t.shape[axis], _group_or_all(group).group_size)
    if remainder:
        raise refusal(f"The group does not divide axis {axis} of {t}.", ValueError)
    moved = _move_axis(t, axis, 0)
    shape = moved.shape[1:] if length == 1 else (length, *moved.shape[1:])
    return _move_axis(_own_shard(moved, group, TensorSpec(shape, t.dtype)), 0, axis)


def replicated_all_gather(
    t: Tensor, axis: int = 0, group: ReplicaGrouping | None = None, output_shape: str = "auto"
) -> Tensor:
    """Join the replicas' values: a shard into its meta shape, anything else along `axis`."""
    check_operands(t)
    if not isinstance(axis, int):
        raise refusal(f"The axis is an int, not {axis}.", ValueError)
    size = _group_or_all(group).group_size
    if output_shape == "meta_shape" or (output_shape == "auto" and t.meta_shape):
        if not t.meta_shape and t.nelms == 1:  # The SDK reads an empty shape as "flat".
            return _joined(t, group, TensorSpec((size,), t.dtype))
        if math.ceil(math.prod(t.meta_shape) / size) != t.nelms:
            raise refusal(f"{size} shards like {t} do not make the meta shape {t.meta_shape}.")
        return _joined(t, group, TensorSpec(t.meta_shape, t.dtype))
    if output_shape not in ("auto", "concat", "new_axis"):
        raise refusal(f"Unknown output_shape {output_shape!r}.", ValueError)
    if not t.rank:
        raise refusal(f"Cannot gather the scalar {t}: reshape it to (1,).", IndexError)
    _check_axis(t, axis)
    moved = _move_axis(t, axis, 0)
    new_axis = output_shape == "new_axis"
    shape = (size, *t.shape) if new_axis else (size * moved.shape[0], *moved.shape[1:])
    return _move_axis(_joined(moved, group, TensorSpec(shape, t.dtype)), 0, axis)


__getattr__ = missing_names("popxl.ops.collectives")
