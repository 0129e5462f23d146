"""Building a graph that has shapes but no weights yet."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Any, Iterator

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode


@contextmanager
def meta_init() -> Iterator[None]:
    """Build modules on the meta device, and skip their initialisers.

    To draw random values there, torch would import its whole compiler.
    """
    with torch.device("meta"), _WithoutInitialisers():
        yield


@contextmanager
def meta_parameters() -> Iterator[None]:
    """Put parameters alone on the meta device, for a model whose buffers hold constants."""

    def without_data(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        if parameter.is_meta:  # It is being tied.
            return parameter
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    hook = register_module_parameter_registration_hook(without_data)  # type: ignore[arg-type]
    with hook, _WithoutInitialisers():
        yield


class _WithoutInitialisers(TorchFunctionMode):
    """A mode that skips `torch.nn.init` for tensors that hold no values."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__module__", None) == "torch.nn.init" and kwargs["tensor"].is_meta:
            return kwargs["tensor"]
        return func(*args, **(kwargs or {}))
