"""Lets a layer put off its weight's gradient, which nothing else in the backward pass waits for."""

from __future__ import annotations

from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Callable, Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

Job = Callable[[], object]

_jobs: ContextVar[list[Job] | None] = ContextVar("deferred_jobs", default=None)


def weight_gradient_runner() -> Callable[[Job], object]:
    """Return the function that runs, or defers, the job of adding a weight's gradient.

    Ask for it in the forward pass, since a GPU's backward pass has a thread of its own. Nothing
    may overwrite the tensors that the job reads.
    """
    jobs = _jobs.get()
    return (lambda job: job()) if jobs is None else jobs.append


@contextmanager
def deferring(jobs: list[Job]) -> Iterator[None]:
    """Run a forward pass whose backward pass will leave its weight gradients in `jobs`."""
    token, products = _jobs.set(jobs), _SplitProducts()
    try:
        with products:
            yield
    finally:
        products.is_in_forward = False
        _jobs.reset(token)


class _SplitProducts(TorchFunctionMode):
    """Splits the linear layers that torch's own functions compute, as on a GPU.

    Any other use of a weight gets its gradient in the backward pass itself, as it always does.
    """

    is_in_forward = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "").partition(".")[0]
        if name in ("linear", "addmm") and len(args) > 1 and not kwargs:
            is_linear = name == "linear"
            operands: Any = (*args, None)[:3] if is_linear else (*args[1:], args[0])
            inputs, weight, bias = operands
            if _is_trained_matrix(weight) and _is_dense(inputs) and not _is_checkpointed():
                rows = inputs.reshape(-1, inputs.shape[-1])
                product = _Product.apply(rows, weight, bias, is_linear, self)
                return product.view(*inputs.shape[:-1], product.shape[-1])
        return func(*args, **(kwargs or {}))


def _is_trained_matrix(weight: Tensor) -> bool:
    is_matrix = type(weight) is nn.Parameter and weight.ndim == 2
    return is_matrix and weight.requires_grad and torch.is_grad_enabled()


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and tensor.numel() > 0


def _is_checkpointed() -> bool:
    """Whether this runs inside `torch.utils.checkpoint`, whose second run would not be split."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


class _Product(torch.autograd.Function):
    """Rows times a weight, or its transpose, plus any bias."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, bias: Any, transposed: bool, mode: _SplitProducts
    ) -> Tensor:
        ctx.save_for_backward(rows, weight)
        ctx.transposed, ctx.mode, ctx.run = transposed, mode, weight_gradient_runner()
        ctx.bias_shape = None if bias is None else bias.shape
        if transposed:
            return functional.linear(rows, weight, bias)
        return torch.addmm(bias, rows, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = ctx.saved_tensors
        rows, gradient = rows.to(weight.dtype), gradient.to(weight.dtype)  # after autocast
        operands = (gradient.t(), rows) if ctx.transposed else (rows.t(), gradient)

        def add_to_weight() -> None:
            if weight.grad is None:
                weight.grad = torch.mm(*operands)
            else:
                weight.grad.addmm_(*operands)

        for_rows = for_weight = for_bias = None
        if ctx.needs_input_grad[0]:
            for_rows = gradient @ (weight if ctx.transposed else weight.t())
        if ctx.needs_input_grad[2]:
            for_bias = gradient.sum_to_size(ctx.bias_shape)
        if ctx.mode.is_in_forward:  # The stage itself has called `autograd.grad`.
            for_weight = torch.mm(*operands)
        else:
            ctx.run(add_to_weight)
        return for_rows, for_weight, for_bias, None, None
