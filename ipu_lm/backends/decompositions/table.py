"""Operations that IPUs lack or differentiate in another way, written in simpler torch operations.

Each function takes the arguments of the aten operation of its name, and returns NotImplemented for
a call that is simple enough already. It is recorded, so whatever it computes from constants alone
is computed once, on the host. `.double()` here means float32 even in half precision.
"""

from __future__ import annotations

from typing import Any, Callable, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


class Unsupported(Exception):
    """Raised for arguments that cannot be lowered. Its message follows the operation's name."""


# For these, torch's own decomposition has the right gradient and makes a sane IPU program.
BY_TORCH = (
    *("addcdiv", "addcmul", "binary_cross_entropy", "glu", "hardsigmoid", "hardswish"),
    *("huber_loss", "leaky_relu", "mish", "native_batch_norm", "_prelu_kernel"),
    *("_native_batch_norm_legit_no_training", "threshold"),
)
# By the operation's name. None stands for torch's own.
DECOMPOSITIONS: dict[str, Callable[..., Any] | None] = dict.fromkeys(BY_TORCH)


def decomposes(*names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        DECOMPOSITIONS.update(dict.fromkeys(names, function))
        return function

    return register
