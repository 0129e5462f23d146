"""Keeps a stage's calls of PopTorch's own functions in its recording.

Outside a trace these do their plain part or nothing, so a recording would lose a serialised
product's slices, and hold zeros for a custom operation.
"""

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from typing import Any, Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from graphs.capture.recording import leaves

SDK_FUNCTIONS = (
    "custom_op",
    "dynamic_slice",
    "dynamic_update",
    "ipu_print_tensor",
    "nop",
    "recomputationCheckpoint",
    "serializedMatMul",
    "set_available_memory",
)


@contextmanager
def as_on_an_ipu(poptorch: Any, callers: Iterable[Any]) -> Iterator[None]:
    """Make `SDK_FUNCTIONS` torch functions, which a recording can keep whole, and take IPU paths.

    The change reaches the package, and the names that the modules of `callers` imported from it.
    """
    is_recording = True

    def as_torch_function(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            tensors = leaves((args, kwargs), Tensor)
            if is_recording and has_torch_function(tensors):
                return handle_torch_function(call, tensors, *args, **kwargs)
            return function(*args, **kwargs)

        call.__name__ = function.__name__
        return call

    own = vars(poptorch)
    others = {id(own[name]): as_torch_function(own[name]) for name in SDK_FUNCTIONS if name in own}
    others.update({id(poptorch.isRunningOnIpu): lambda: True, id(poptorch.cond): _both_branches})
    spaces = [own, *(getattr(caller, "__globals__", {}) for caller in callers)]
    with ExitStack() as stack:
        for names in {id(names): names for names in spaces}.values():
            for name, value in list(names.items()):
                if id(value) in others:
                    names[name] = others[id(value)]
                    stack.callback(names.__setitem__, name, value)
        yield
    is_recording = False


def _both_branches(
    condition: Tensor,
    then_body: Callable[..., Any],
    then_inps: Sequence[Tensor],
    else_body: Callable[..., Any],
    else_inps: Sequence[Tensor],
) -> list[Tensor]:
    """Stand in for `poptorch.cond` by computing both branches, so that they can be recorded."""
    pairs = zip(leaves(then_body(*then_inps), Tensor), leaves(else_body(*else_inps), Tensor))
    return [torch.where(condition.reshape(()).bool(), *pair) for pair in pairs]
