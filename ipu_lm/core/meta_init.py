"""Building a graph that has shapes but no weights yet."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Any, Iterator

import torch
from torch.overrides import TorchFunctionMode


@contextmanager
def meta_init() -> Iterator[None]:
    """Build modules on the meta device, and skip their initialisers.

    To draw random values there, torch would import its whole compiler.
    """
    with torch.device("meta"), _WithoutInitialisers():
        yield


class _WithoutInitialisers(TorchFunctionMode):
    """A mode that skips `torch.nn.init` for tensors that hold no values."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__module__", None) == "torch.nn.init" and kwargs["tensor"].is_meta:
            return kwargs["tensor"]
        return func(*args, **(kwargs or {}))
