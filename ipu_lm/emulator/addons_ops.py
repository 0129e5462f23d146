"""Stand-ins for the C++ operations of Graphcore's popxl-addons.

Its Python wrappers call `createOpInGraph` with the ids of the inputs and outputs, the operation's
attributes and its settings. The settings are those of the open `with` blocks, which the emulator's
operations read for themselves.
"""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any, Mapping

from .popxl import ReplicaGrouping, Tensor, TensorSpec, float32, gir, ops
from .popxl._engine.op import compute
from .popxl.errors import refusal
from .popxl.ops import collectives


def _check_reduction(op: str, *offered: str) -> None:
    if op not in offered:
        raise refusal(f"This collective of popxl-addons takes {' or '.join(offered)}, not {op}.")


def _all_reduce(
    t: Tensor, op: str, group: ReplicaGrouping, same_inputs: bool, same_gradients: bool
) -> Tensor:
    """Reduce, unless the replicas are said to agree already. The gradient does likewise."""
    result = ops.identity(t) if same_inputs else collectives.replicated_all_reduce(t, op, group)
    assert result._producer
    result._producer.awaits_pattern = same_inputs
    result._producer.reverse = lambda grad: _all_reduce(
        grad, op, group, same_gradients, same_inputs
    )
    return result


def _all_reduce_strided(t: Tensor, op: str, stride: int, size: int, *identical: bool) -> Tensor:
    _check_reduction(op, "add", "mean")
    return _all_reduce(t, op, gir().replica_grouping(stride, size), *identical)


def _all_reduce_tensor_parallel(
    t: Tensor, op: str, group: ReplicaGrouping, *identical: bool
) -> Tensor:
    _check_reduction(op, "add")
    return _all_reduce(t, op, group, *identical)


def _all_gather_strided(t: Tensor, stride: int, size: int) -> Tensor:
    flat = TensorSpec((size * t.nelms,), t.dtype)
    return collectives._joined(t, gir().replica_grouping(stride, size), flat)


def _reduce_scatter_strided(t: Tensor, op: str, stride: int, size: int, sharded: bool) -> Tensor:
    _check_reduction(op, "add", "mean")
    group = gir().replica_grouping(stride, size)
    return collectives.replicated_reduce_scatter(t, op, group, sharded)


def _scaled_sum_of_squares(t: Tensor, scale: Tensor) -> Tensor:
    return compute(
        "grad_reduce_square_add",
        lambda x, factor: x.square().sum() * factor.reshape(()),
        [t, scale],
        TensorSpec((), float32),
    )


def _op_class(build: Any) -> SimpleNamespace:
    def create(graph: Any, inputs: Mapping[int, str], outputs: object, *attributes: Any) -> Any:
        operands = [graph._target.get_tensor(inputs[index]) for index in sorted(inputs)]
        return build(*operands, *attributes[:-1])._pb_tensor.getProducer()

    return SimpleNamespace(createOpInGraph=create)


# The contents of each compiled module, by its name.
BINDINGS = {
    f"{module}_binding": {name: _op_class(build)}
    for module, name, build in [
        ("grad_reduce_square_add", "GradReduceSquareAddOp", _scaled_sum_of_squares),
        ("replicated_all_gather_strided", "ReplicatedAllGatherStridedOp", _all_gather_strided),
        ("replicated_all_reduce_strided", "ReplicatedAllReduceStridedOp", _all_reduce_strided),
        ("replicated_all_reduce_TP", "ReplicatedAllReduceTPOp", _all_reduce_tensor_parallel),
        (
            "replicated_reduce_scatter_strided",
            "ReplicatedReduceScatterStridedOp",
            _reduce_scatter_strided,
        ),
    ]
}
