"""Matrix multiplication."""

from __future__ import annotations

import math

import torch

from ipu_lm.emulator.rounding import product_with_half_partials

from .. import dtypes
from .._engine.op import Gradient, Product, compute
from ..errors import refusal
from ..tensor import Tensor, TensorSpec
from ._rules import broadcast_shapes, check_floats, check_same_dtype


def matmul(
    lhs: Tensor,
    rhs: Tensor,
    available_memory_proportion: float | None = None,
    output_type: dtypes.dtype | None = None,
    partials_type: dtypes.dtype | None = None,
) -> Tensor:
    """Multiply as NumPy does, broadcasting batches and promoting vectors."""
    check_same_dtype("matmul", lhs, rhs)
    check_floats("matmul", lhs)
    if not lhs.rank or not rhs.rank or lhs.shape[-1] != rhs.shape[-min(2, rhs.rank)]:
        raise refusal(f"Cannot multiply {lhs} by {rhs}.")
    left = (1, *lhs.shape) if lhs.rank == 1 else lhs.shape
    right = (*rhs.shape, 1) if rhs.rank == 1 else rhs.shape
    batch = broadcast_shapes("matmul", [left[:-2], right[:-2]])
    full = (*batch, left[-2], right[-1])
    shape = (*batch, *lhs.shape[-2:-1], *(rhs.shape[-1:] if rhs.rank > 1 else ()))
    half = _has_half_partials(lhs, partials_type) and lhs.dtype is dtypes.float16
    product = product_with_half_partials if half else torch.matmul

    def lhs_gradient(grad: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return product(grad.reshape(full), b.reshape(right).mT).sum_to_size(left).reshape(lhs.shape)

    def rhs_gradient(grad: torch.Tensor, a: torch.Tensor) -> torch.Tensor:
        if len(right) == 2:  # One product then sums over the batch as well.
            result = product(a.reshape(-1, right[0]).mT, grad.reshape(-1, right[1]))
        else:
            result = product(a.reshape(left).mT, grad.reshape(full)).sum_to_size(right)
        return result.reshape(rhs.shape)

    return compute(
        "matmul",
        lambda a, b: product(a.reshape(left), b.reshape(right)).reshape(shape),
        [lhs, rhs],
        TensorSpec(shape, output_type or lhs.dtype),
        [Gradient(lhs_gradient, (rhs,)), Gradient(rhs_gradient, (lhs,))],
        tuning=available_memory_proportion,
        product=Product(2 * math.prod(full) * left[-1], half),
    )


def _has_half_partials(lhs: Tensor, partials_type: dtypes.dtype | None) -> bool:
    chosen = partials_type or lhs.ir._options.partialsTypeMatMuls.lower() or "float"
    if chosen not in ("float", "half", dtypes.float32, dtypes.float16):
        raise refusal(f"Partials are 'float' or 'half', not {chosen!r}.", ValueError)
    return chosen in ("half", dtypes.float16)
