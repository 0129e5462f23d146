"""Calls the rules that users register with `popxl_rule`."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any, Mapping

import torch
from torch import Tensor, fx, nn

from ipu_lm.backends.custom import POPXL_RULES
from ipu_lm.backends.popxl.rules import Lowering
from ipu_lm.core.errors import UserError


class WholeModule:
    """In a trace, a module that has a rule and so is not traced into."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __repr__(self) -> str:
        """Stages share a graph if their traces read the same, and a rule may read any attribute."""
        return f"module {id(self.module)}"


def call_whole(whole: WholeModule, tensors: Mapping[str, Tensor], *args: Any, **kwargs: Any) -> Any:
    """The operation that stands for a WholeModule. `tensors` are its parameters and buffers."""
    return torch.func.functional_call(whole.module, dict(tensors), args, kwargs)


def apply_custom_rule(low: Lowering, node: fx.Node, args: Any, kwargs: Any) -> Any:
    def on_device(value: Any) -> Any:
        return low.tensor(value) if isinstance(value, Tensor) else value

    args, kwargs = fx.node.map_aggregate((args, kwargs), on_device)
    key: Any = getattr(node.target, "__name__", node.target)
    if node.target is call_whole:
        whole, tensors, *rest = args
        key, args = type(whole.module), (_view(whole.module, tensors, ""), *rest)
    result = POPXL_RULES[key](low.popxl, *args, **kwargs)
    if low.on_device(result) and tuple(result.shape) != low.result.shape:
        raise UserError(
            f"{node.meta['place']}: the rule {POPXL_RULES[key].__name__} gives the shape "
            f"{list(result.shape)}, where torch gives {list(low.result.shape)}"
        )
    return result


def _view(module: nn.Module, tensors: Mapping[str, Any], prefix: str) -> SimpleNamespace:
    fields = {name: value for name, value in vars(module).items() if not name.startswith("_")}
    for name in (*module._parameters, *module._buffers):
        fields[name] = tensors.get(prefix + name)
    for name, child in module.named_children():
        fields[name] = _view(child, tensors, f"{prefix}{name}.")
    return SimpleNamespace(**fields)
