"""An IPU's number types, computed with a CPU's."""

from __future__ import annotations

import torch

from ipu_lm.emulator.rounding import StochasticRounding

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
        self._stochastic = StochasticRounding(_randrange) if stochastic else None

    def __call__(self, value: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        if dtype == torch.float16 and self._stochastic:
            value = value.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
            self._stochastic.round_(value)
        return value.to(dtype)


def _randrange(count: int) -> int:
    """From torch's generator, which is the one that the executable seeds."""
    return int(torch.randint(count, ()))
