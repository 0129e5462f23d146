"""Users' own forms of operations and modules, for the IPU back ends."""

from __future__ import annotations

from types import MethodType
from typing import Any, Callable, TypeVar

from torch import nn

Function = TypeVar("Function", bound=Callable[..., Any])

IPU_BACKENDS = ("popxl", "poptorch")

# Keyed by a module's class, or by the name that a torch function shares with its method.
SUBSTITUTES: dict[str, dict[Any, Callable[..., Any]]] = {name: {} for name in IPU_BACKENDS}
POPXL_RULES: dict[Any, Callable[..., Any]] = {}


def substitute(operation: Any, backend: str | None = None) -> Callable[[Function], Function]:
    """Decorate the same computation in other torch operations, for both IPU back ends or one.

    `operation` is a torch function, which covers the method of that name, or a module's class.
    The decorated function takes the call's arguments; for a module, those of its `forward`.
    """
    if backend not in (None, *IPU_BACKENDS):
        raise ValueError(f"backend must be one of {IPU_BACKENDS} or None, not {backend!r}")
    key = _key(operation)

    def register(function: Function) -> Function:
        for name in [backend] if backend else IPU_BACKENDS:
            SUBSTITUTES[name][key] = function
        return function

    return register


def popxl_rule(operation: Any) -> Callable[[Function], Function]:
    """Decorate a function that builds a torch function, or a module's class, from PopXL's own.

    It takes the `popxl` package and then the call's arguments, with PopXL tensors for torch's.
    A module arrives as an object with the same attributes, parameters and buffers.
    """
    key = _key(operation)

    def register(function: Function) -> Function:
        POPXL_RULES[key] = function
        return function

    return register


def substitute_modules(model: nn.Module, backend: str) -> None:
    """Change a back end's copy of a model in place. A subclass keeps its own definition."""
    for module in model.modules():
        if type(module) in SUBSTITUTES[backend]:
            module.forward = MethodType(SUBSTITUTES[backend][type(module)], module)


def _key(operation: Any) -> Any:
    if isinstance(operation, type) and issubclass(operation, nn.Module):
        return operation
    owner = getattr(operation, "__objclass__", operation)
    if not callable(operation) or (owner.__module__ or "torch").partition(".")[0] != "torch":
        raise TypeError(
            f"expected a torch function or a subclass of nn.Module, not {operation!r}; call your "
            "own function from a module, and register the module's class"
        )
    return operation.__name__
