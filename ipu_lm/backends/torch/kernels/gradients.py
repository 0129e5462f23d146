"""What the kernels' backward passes share: sums kept in place, and second derivatives."""

from __future__ import annotations

from contextvars import ContextVar
from types import FunctionType
from typing import Any, Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ipu_lm.backends.torch.kernels.library import can_take

# A mode must stay on inside these, since checkpointing recomputes there.
BACKWARD_FUNCTIONS = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
_NO_DISPATCH = dict.fromkeys(("has_torch_function", "has_torch_function_unary"), lambda _: False)
# Whether a backward pass is for chosen tensors, and so must leave the accumulators alone.
_returning: ContextVar[bool] = ContextVar("returning_gradients", default=False)


def set_accumulator(parameter: Tensor, total: Tensor | None) -> None:
    """Let kernels add a parameter's gradient straight to the float32 `total`, whatever its type."""
    vars(parameter)["accumulator"] = total


def accumulator_of(parameter: Tensor | None) -> Tensor | None:
    if parameter is None or not parameter.requires_grad or parameter._backward_hooks:
        return None
    return vars(parameter).get("accumulator")


def call_inside(mode: TorchFunctionMode, func: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
    """Run one of torch's Python functions with `mode` on for the calls that it makes.

    The function itself would only call the mode again, so this runs a copy that sees none.
    """
    scope = {**func.__globals__, **_NO_DISPATCH}
    copy = FunctionType(func.__code__, scope, None, func.__defaults__, func.__closure__)
    copy.__kwdefaults__ = func.__kwdefaults__
    token = _returning.set(func is torch.autograd.grad or kwargs.get("inputs") is not None)
    try:
        with mode:
            return copy(*args, **kwargs)
    finally:
        _returning.reset(token)


def may_accumulate(total: Tensor | None) -> bool:
    return total is not None and not _returning.get() and not torch.is_grad_enabled()


def kernel_backward(backward: Callable[[Any, Any, Tensor], Any]) -> Callable[[Any, Tensor], Any]:
    """Give a backward pass its saved tensors, and spare its many small calls the kernels' mode.

    The tensors are read first, since that may recompute a checkpointed forward pass. Where
    grad mode is on, a backward pass must compute in torch. So it is turned on for a gradient that
    C can't read, such as the zeros with no memory that `sgn` gives.
    """

    def run(ctx: Any, gradient: Tensor) -> Any:
        saved = ctx.saved_tensors
        with torch._C.DisableTorchFunction():
            if torch.is_grad_enabled() or can_take(gradient):
                return backward(ctx, saved, gradient)
            with torch.enable_grad():
                found = backward(ctx, saved, gradient)
            return tuple(t.detach() if t is not None and t.requires_grad else t for t in found)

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
