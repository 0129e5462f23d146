"""A model's arguments: nested tensors, and everything else frozen at the first call."""

from __future__ import annotations

import inspect
from typing import Any, Iterable, NamedTuple

import torch

from .errors import refusal, require


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def bind(signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    """Write the call in one way only, whether its arguments came by position or by name."""
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        message = f"These arguments do not fit forward{signature}: {error}."
        require("missing" in str(error), message)
        raise refusal(message) from None
    bound.apply_defaults()
    return Call(bound.args, bound.kwargs)


def tensors_in(nested: Any) -> list[torch.Tensor]:
    if isinstance(nested, torch.Tensor):
        return [nested]
    if isinstance(nested, dict):
        return tensors_in(list(nested.values()))
    if isinstance(nested, (list, tuple)):
        return [tensor for item in nested for tensor in tensors_in(item)]
    return []


def replace_tensors(nested: Any, tensors: Iterable[torch.Tensor]) -> Any:
    """Return a copy of `nested` that holds `tensors`, in the order of `tensors_in`."""
    supply = iter(tensors)
    if isinstance(nested, torch.Tensor):
        return next(supply)
    if isinstance(nested, dict):
        return type(nested)({key: replace_tensors(item, supply) for key, item in nested.items()})
    if isinstance(nested, (list, tuple)):
        items = [replace_tensors(item, supply) for item in nested]
        return type(nested)(*items) if hasattr(nested, "_fields") else type(nested)(items)
    return nested


def first_micro_batch(call: Call, micro_batches: int) -> Call:
    firsts = []
    for tensor in tensors_in(call):
        rows = len(tensor) if tensor.dim() else 1
        require(
            rows % micro_batches == 0,
            f"Invalid batch dimension: an input of shape {tuple(tensor.shape)} does not divide "
            f"into deviceIterations × gradientAccumulation × replicationFactor = {micro_batches} "
            "micro-batches along dimension 0.",
        )
        firsts.append(tensor[: rows // micro_batches] if tensor.dim() else tensor)
    return replace_tensors(call, firsts)


def matching_tensors(compiled: Any, given: Any, name: str) -> list[torch.Tensor]:
    """Return the tensors of `given` in the order of `compiled`, if nothing else differs."""

    def same(aspect: str, expected: Any, found: Any) -> None:
        if expected != found:
            raise refusal(
                f"{aspect} mismatch for {name}: the model was compiled for {expected}, not "
                f"{found}. To compile it again, call destroy() or wrap it anew."
            )

    same("Type", type(compiled), type(given))
    if isinstance(compiled, torch.Tensor):
        same("Data type", compiled.dtype, given.dtype)
        same("Shape", compiled.shape, given.shape)
        return [given]
    if isinstance(compiled, dict):
        same("Keys", set(compiled), set(given))
        keys: Iterable[Any] = compiled
    elif isinstance(compiled, (list, tuple)):
        same("Length", len(compiled), len(given))
        keys = range(len(compiled))
    else:
        same("Value", compiled, given)
        keys = ()
    return [
        tensor
        for key in keys
        for tensor in matching_tensors(compiled[key], given[key], f"{name}[{key!r}]")
    ]
