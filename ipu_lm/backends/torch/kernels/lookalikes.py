"""Other libraries' modules that spell out, in many small calls, what one kernel computes.

A class's name only makes it a candidate. It gets the kernel if it gives the kernel's definition on
made-up weights, so no library's version or option can change a result unnoticed.
"""

from __future__ import annotations

import copy
from contextlib import suppress
from types import MethodType
from typing import Any, Callable

import torch
from torch import Tensor, nn

from ipu_lm.backends.torch.kernels import linear, rows

Kernel = Callable[[Any, Tensor], Any]  # takes the module and its input
_WIDTH = 8


def substitute(module: nn.Module) -> None:
    """Give a module a kernel, if it is an RMSNorm or a linear layer with one LoRA adapter."""
    kind, kernel = type(module), None
    if "forward" in vars(module):
        return
    # A candidate that turns out to be something else may fail in any way.
    with suppress(Exception), torch.no_grad(), torch.random.fork_rng(devices=[]):
        if kind.__name__.endswith(("RMSNorm", "LayerNorm")):
            kernel = _rms_norm_kernel(module)
        elif kind.__module__.startswith("peft.") and kind.__name__ == "Linear":
            kernel = _lora_kernel(module)
    if kernel is None:
        return

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs:
            with torch._C.DisableTorchFunction():
                result = kernel(self, *args)
            if result is not NotImplemented:
                return result
        return kind.forward(self, *args, **kwargs)

    module.forward = MethodType(forward, module)


def _made_up(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float32, device="cpu")


def _agree(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first, second, rtol=1e-4, atol=1e-5)


def _rms_norm_kernel(module: Any) -> Kernel | None:
    """Return a kernel for a module that computes RMSNorm, or None.

    The gain may be the weight or, as in Gemma, 1 + the weight.
    """
    if list(module.state_dict()) != ["weight"] or list(module.children()) or list(module.buffers()):
        return None
    epsilon = vars(module).get("variance_epsilon") or module.eps
    (width,) = vars(module).get("normalized_shape", [_WIDTH])
    probe, weight = copy.copy(module), _made_up(width)
    probe._parameters = {"weight": weight}
    # Small rows show the epsilon, and large ones any cap.
    inputs = _made_up(2, 2, 3, width) * torch.tensor([[epsilon**0.5], [1], [1e4]])
    normalised = inputs * (inputs.square().mean(-1, keepdim=True) + epsilon).rsqrt()
    found = type(module).forward(probe, inputs)
    offset = next((each for each in (0, 1) if _agree(found, normalised * (weight + each))), None)

    def kernel(norm: Any, values: Tensor) -> Any:
        if values.dtype != norm.weight.dtype:
            return NotImplemented
        return rows.rms_norm(values, norm.weight.float() + 1 if offset else norm.weight, epsilon)

    return None if offset is None else kernel


def _lora_kernel(module: Any) -> Kernel | None:
    (name,) = module.active_adapters
    scale, dropout = float(module.scaling[name]), module.lora_dropout[name]
    layers = module.base_layer, module.lora_A[name], module.lora_B[name]
    if not all(rows.is_plain(layer, nn.Linear) for layer in layers):
        return None
    if any(layer.bias is not None for layer in layers[1:]):
        return None
    base, down, up = (nn.Linear(_WIDTH, _WIDTH, False, "cpu", torch.float32) for _ in layers)
    probe, inputs = copy.copy(module), _made_up(2, 3, _WIDTH)
    parts = {"lora_A": down, "lora_B": up, "lora_dropout": nn.Identity()}
    probe._modules = {**module._modules, "base_layer": base}
    probe._modules.update({key: nn.ModuleDict({name: part}) for key, part in parts.items()})
    if not _agree(type(module).forward(probe, inputs), base(inputs) + up(down(inputs)) * scale):
        return None

    def kernel(_: Any, inputs: Tensor) -> Any:
        if not rows.is_plain(dropout, nn.Identity) and rows.dropout_rate(dropout) != 0:
            return NotImplemented
        frozen, first, second = layers
        return linear.low_rank_linear(
            inputs, frozen.weight, frozen.bias, first.weight, second.weight, scale
        )

    return kernel
