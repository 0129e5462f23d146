"""Copies of a model that have other tensors in the place of its parameters and buffers."""

from __future__ import annotations

import copy
from typing import Any, Callable, TypeVar

from torch import Tensor, nn

from graphs.closures import redirect_functions

Model = TypeVar("Model", bound=nn.Module)

_NEED_THEIR_WEIGHTS_TYPE = (nn.Linear, nn.modules.conv._ConvNd, nn.LayerNorm, nn.GroupNorm, nn.LSTM)


def copy_module(model: Model, convert: Callable[[str, Tensor], Tensor]) -> Model:
    """Copy the modules, with `convert(name, tensor)` for each parameter and buffer.

    Ties survive, and no data is copied unless `convert` does so. Hooks and lambdas that refer to
    the model's layers get the copy's. A frozen normalisation layer in evaluation mode stays so.
    """
    memo: dict[int, Any] = {}
    for module in model.modules():
        memo.update({id(tensor): tensor for tensor in module.parameters(recurse=False)})
        for value in vars(module).values():
            # The older weight_norm keeps its last result, which torch refuses to copy.
            if isinstance(value, Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach()
    for name, buffer in model.named_buffers():
        memo[id(buffer)] = convert(name, buffer)
    for name, parameter in model.named_parameters():
        data = convert(name, parameter.detach())
        memo[id(parameter)] = nn.Parameter(data, parameter.requires_grad)
    copied = copy.deepcopy(model, memo)
    redirect_functions(copied, memo)
    for module in frozen_norms(copied):
        vars(module)["train"] = keep_mode
    return copied


def frozen_norms(model: nn.Module) -> list[nn.Module]:
    """The layers with running statistics that are in evaluation mode and have nothing to train."""
    return [
        module
        for module in model.modules()
        if isinstance(module, nn.modules.batchnorm._NormBase) and not module.training
        if not any(tensor.requires_grad for tensor in module.parameters())
    ]


def keep_mode(mode: bool = True) -> None:
    """Stands in for the `train` method of a layer whose mode must not change."""


def convert_layer_inputs(model: nn.Module) -> None:
    """Make the model's layers convert their inputs to their weights' type.

    They must, because float streams and buffers stay float32 in half precision.
    """
    for module in model.modules():
        if isinstance(module, _NEED_THEIR_WEIGHTS_TYPE):
            module.register_forward_pre_hook(match_weights)


def match_weights(layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    weight = next(layer.parameters(), None)
    if weight is None or not args or not isinstance(args[0], Tensor):
        return args
    return (args[0].type_as(weight), *args[1:])
