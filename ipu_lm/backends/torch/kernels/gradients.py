"""What the kernels' backward passes share: sums kept in place, and second derivatives."""

from __future__ import annotations

from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Callable, Iterator, Sequence

import torch
from torch import Tensor

_returning: ContextVar[bool] = ContextVar("returning_gradients", default=False)


def set_accumulator(parameter: Tensor, total: Tensor | None) -> None:
    """Let kernels add a parameter's gradient straight to the float32 `total`, whatever its type."""
    vars(parameter)["accumulator"] = total


def accumulator_of(parameter: Tensor | None) -> Tensor | None:
    if parameter is None or not parameter.requires_grad:
        return None
    return vars(parameter).get("accumulator")


@contextmanager
def returning_gradients() -> Iterator[None]:
    """Make backward passes inside return their gradients and leave the accumulators alone."""
    token = _returning.set(True)
    try:
        yield
    finally:
        _returning.reset(token)


def may_accumulate(total: Tensor | None) -> bool:
    return total is not None and not _returning.get() and not torch.is_grad_enabled()


def kernel_backward(backward: Callable[[Any, Any, Tensor], Any]) -> Callable[[Any, Tensor], Any]:
    """Give a backward pass its saved tensors, and spare its many small calls the kernels' mode.

    The tensors are read first, since that may recompute a checkpointed forward pass.
    """

    def run(ctx: Any, gradient: Tensor) -> Any:
        saved = ctx.saved_tensors
        with torch._C.DisableTorchFunction():
            return backward(ctx, saved, gradient)

    return run


def differentiate(
    definition: Callable[..., Tensor], inputs: Sequence[Tensor], gradient: Tensor
) -> list[Any]:
    """The gradients of a kernel's definition, for a backward pass that is itself differentiated."""
    # A tensor that is given twice would otherwise get its whole gradient twice.
    own = [each.view_as(each) if _trains(each) else each for each in inputs]
    wanted = [each for each in own if _trains(each)]
    found = iter(torch.autograd.grad(definition(*own), wanted, gradient, create_graph=True))
    return [next(found) if _trains(each) else None for each in own]


def _trains(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad
