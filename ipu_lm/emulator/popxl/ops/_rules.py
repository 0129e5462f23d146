"""The checks on operands, and the inference of results, that many operations share."""

from __future__ import annotations

from typing import Any, Callable, Sequence, Union

import torch

from .. import dtypes
from .._engine.op import Gradient, Kernel, compute, update
from ..context import gcg
from ..errors import refusal
from ..tensor import Tensor, TensorSpec, check_in_graph

OUTPUT = 0  # In Gradient.saved: the operation's own output.
Factor = Union[float, Tensor]

PASS_THROUGH = Gradient(lambda grad: grad, exact=True)


def check_operands(*tensors: Any) -> None:
    check_in_graph(gcg(), *tensors)


def check_floats(kind: str, *tensors: Tensor) -> None:
    check_operands(*tensors)
    for tensor in tensors:
        if not tensor.dtype.is_floating_point:
            raise refusal(f"{kind} needs floating-point values, not {tensor}.")


def check_indices(kind: str, tensor: Tensor) -> None:
    check_operands(tensor)
    if not tensor.dtype.is_int:
        raise refusal(f"{kind} needs integer indices, not {tensor}.")


def check_same_dtype(kind: str, *tensors: Tensor) -> None:
    check_operands(*tensors)
    if len({tensor.dtype for tensor in tensors}) > 1:
        listed = " and ".join(map(str, tensors))
        raise refusal(f"{kind} cannot mix dtypes, as in {listed}: cast one of them.")


def check_summands(kind: str, first: Tensor, second: Tensor) -> None:
    """Scaled sums may mix dtypes, so long as the result is floating-point."""
    check_operands(first, second)
    if not (first.dtype.is_int and first.dtype is second.dtype):
        check_floats(kind, first)
    check_same_shape(kind, first, second)


def check_same_shape(kind: str, *tensors: Tensor) -> None:
    if len({tensor.shape for tensor in tensors}) > 1:
        raise refusal(f"{kind} does not broadcast {' and '.join(map(str, tensors))}.")
    _common_meta_shape(kind, tensors)


def axis_of(tensor: Tensor, axis: int) -> int:
    if not -tensor.rank <= axis < tensor.rank:
        raise refusal(f"{tensor} has no axis {axis}.")
    return int(axis) % tensor.rank


def broadcast_shapes(kind: str, shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    result = []
    for axis in range(-max(map(len, shapes)), 0):
        sizes = {shape[axis] for shape in shapes if len(shape) >= -axis} - {1}
        if len(sizes) > 1:
            raise refusal(f"{kind} cannot broadcast {' with '.join(map(str, shapes))}.")
        result.append(sizes.pop() if sizes else 1)
    return tuple(result)


def broadcast(kind: str, tensors: Sequence[Tensor], dtype: dtypes.dtype) -> TensorSpec:
    shape = broadcast_shapes(kind, [tensor.shape for tensor in tensors])
    return TensorSpec(shape, dtype, _common_meta_shape(kind, tensors))


def _common_meta_shape(kind: str, tensors: Sequence[Tensor]) -> tuple[int, ...]:
    meta_shapes = {tensor.meta_shape for tensor in tensors} - {()}
    if len(meta_shapes) > 1:
        raise refusal(f"{kind} cannot mix shards with the meta shapes {sorted(meta_shapes)}.")
    return meta_shapes.pop() if meta_shapes else ()


def float_map(kind: str, kernel: Kernel, t: Tensor, gradient: Gradient) -> Tensor:
    """Add an elementwise function of one floating-point tensor."""
    check_floats(kind, t)
    return compute(kind, kernel, [t], t.spec, [gradient])


def float_map_(kind: str, kernel: Kernel, t: Tensor) -> Tensor:
    check_floats(kind, t)
    return update(kind, kernel, [t])


def with_factors(
    kind: str, formula: Kernel, tensors: Sequence[Tensor], factors: Sequence[Factor]
) -> tuple[Callable[..., torch.Tensor], list[Tensor]]:
    """Return the kernel and the inputs for `formula(*tensors, *factors)`.

    A factor is either a number, which is compiled in, or a tensor of one element.
    """
    variable = [factor for factor in factors if isinstance(factor, Tensor)]
    check_operands(*variable)
    for factor in variable:
        if factor.nelms != 1 or factor.dtype.is_int != tensors[0].dtype.is_int:
            raise refusal(f"{kind} cannot take {factor} as a factor for {tensors[0]}.")
    number = int if tensors[0].dtype.is_int else float
    fixed = [None if isinstance(factor, Tensor) else number(factor) for factor in factors]
    count = len(tensors)

    def kernel(*values: torch.Tensor) -> torch.Tensor:
        given = iter(values[count:])
        return formula(*values[:count], *(next(given).item() if f is None else f for f in fixed))

    return kernel, [*tensors, *variable]
