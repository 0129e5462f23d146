"""Copies of a model that have other tensors in the place of its parameters and buffers."""

from __future__ import annotations

import copy
from typing import Any, Callable, TypeVar

from torch import Tensor, nn

Model = TypeVar("Model", bound=nn.Module)


def copy_module(model: Model, convert: Callable[[str, Tensor], Tensor]) -> Model:
    """Copy the modules, with `convert(name, tensor)` for each parameter and buffer.

    Ties survive, and no data is copied unless `convert` does so.
    """
    memo: dict[int, Any] = {
        id(buffer): convert(name, buffer) for name, buffer in model.named_buffers()
    }
    for name, parameter in model.named_parameters():
        data = convert(name, parameter.detach())
        memo[id(parameter)] = nn.Parameter(data, parameter.requires_grad)
    for module in model.modules():
        for value in vars(module).values():
            # The older weight_norm keeps its last result, which torch refuses to copy.
            if isinstance(value, Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach()
    return copy.deepcopy(model, memo)
