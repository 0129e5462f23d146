"""An IPU's number types, computed with a CPU's."""

from __future__ import annotations

import torch

_ON_DEVICE = {
    torch.int64: torch.int32,
    torch.float64: torch.float32,
    torch.bfloat16: torch.float32,
}
# torch 2.0 has no float16 kernels on a CPU, and takes only int64 for most indices.
_FOR_KERNELS = {torch.float16: torch.float32, torch.int32: torch.int64}


def device_dtype(dtype: torch.dtype) -> torch.dtype:
    return _ON_DEVICE.get(dtype, dtype)


def kernel_dtype(dtype: torch.dtype) -> torch.dtype:
    dtype = device_dtype(dtype)
    return _FOR_KERNELS.get(dtype, dtype)


def to_device(tensor: torch.Tensor) -> torch.Tensor:
    """Return the device's own copy of a host tensor."""
    return tensor.detach().to(device_dtype(tensor.dtype), copy=True)


class Rounding:
    """Stores float32 results in variables, with stochastic rounding if it is enabled."""

    def __init__(self, stochastic: bool) -> None:
        self._stochastic = stochastic

    def __call__(self, value: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        nearest = value.to(dtype)
        if dtype != torch.float16 or not self._stochastic:
            return nearest
        # float16 has 11 significant bits, and below 2**-14 its spacing stops shrinking.
        exponent = torch.frexp(value).exponent.clamp(min=-13)
        spacing = torch.exp2(exponent.float() - 11)
        steps = value / spacing
        below = steps.floor()
        rounded = (below + (torch.rand_like(value) < steps - below)) * spacing
        return torch.where(value.isfinite(), rounded, value).to(dtype)
