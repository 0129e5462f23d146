"""Matrix products whose partial sums are float16, forward and backward."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor

from ipu_lm.emulator.rounding import product_with_half_partials

from .graph import Graph


def use_half_partials(graph: Graph) -> None:
    """Replace the kernel of each float16 matrix product."""
    for node in graph.nodes:
        dtypes = {result.dtype for result in node.results.values()}
        if node.name in _KERNELS and dtypes == {torch.float16}:
            node.kernel = _KERNELS[node.name]


class _Product(torch.autograd.Function):
    """The product of two matrices, or of two batches of them."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(a, b)
        return product_with_half_partials(a, b)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        a, b = ctx.saved_tensors
        return (
            product_with_half_partials(grad, b.mT).sum_to_size(a.shape),
            product_with_half_partials(a.mT, grad).sum_to_size(b.shape),
        )


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    if b.dim() == 1:
        return _matmul(a, b.unsqueeze(1)).squeeze(-1)
    if b.dim() == 2:  # The gradient of b is then one product, which sums over the batch too.
        return _Product.apply(a.reshape(-1, a.shape[-1]), b).reshape(*a.shape[:-1], -1)
    if a.dim() == 1:
        return _Product.apply(a.unsqueeze(0), b).squeeze(-2)
    return _Product.apply(a, b)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = _matmul(x, weight.t())
    return product if bias is None else product + bias


def _added_product(term: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    return beta * term + alpha * _matmul(a, b)


_KERNELS: dict[str, Callable[..., Tensor]] = {"linear": _linear}
_KERNELS.update(dict.fromkeys(("bmm", "dot", "matmul", "mm", "mv"), _matmul))
_KERNELS.update(dict.fromkeys(("addmm", "addmv", "baddbmm"), _added_product))
