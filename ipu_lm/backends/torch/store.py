"""Where tensors wait while no block has them loaded."""

from __future__ import annotations

from typing import Sequence

import torch
from torch import Tensor


class DeviceStore:
    """Keeps everything where it is computed, so loading and storing copy nothing."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._tensors: dict[str, Tensor] = {}

    def get(self, key: str) -> Tensor:
        return self._tensors[key]

    def zeros(self, key: str, shape: Sequence[int]) -> Tensor:
        """A float32 tensor of zeros, in place of whatever `key` holds."""
        if key in self._tensors:
            return self._tensors[key].zero_()
        return torch.zeros(tuple(shape), device=self.device)

    def put(self, key: str, tensor: Tensor) -> None:
        """The store takes the tensor over."""
        self._tensors[key] = tensor.to(self.device)

    def discard(self, key: str) -> None:
        self._tensors.pop(key, None)

    def close(self) -> None:
        self._tensors.clear()
