"""A digest of the values that a trace compiles in."""

from __future__ import annotations

import hashlib
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


class Constants:
    """The executable cache hashes operations' names and shapes, but not the values of constants.

    Unless an operation is named after them, changing `x * 0.5` to `x * 0.3` brings back the old
    program.
    """

    def __init__(self, model: nn.Module) -> None:
        """Parameters and buffers are uploaded; a module's other tensors are compiled in."""
        self._attributes = hashlib.sha256()
        for module in model.modules():
            for value in vars(module).values():
                if isinstance(value, Tensor):
                    flat = value.detach().reshape(-1).contiguous()
                    self._attributes.update(flat.view(torch.uint8).numpy().tobytes())
        self.start_trace()

    def start_trace(self) -> None:
        self._digest = self._attributes.copy()

    def add(self, argument: Any) -> None:
        """Take in the numbers among a call's arguments."""
        if isinstance(argument, (list, tuple)):
            for item in argument:
                self.add(item)
        elif isinstance(argument, slice):
            self.add((argument.start, argument.stop, argument.step))
        elif isinstance(argument, np.ndarray):
            self._digest.update(argument.tobytes())
        elif isinstance(argument, (int, float, np.generic)):
            self._digest.update(f"{argument!r},".encode())

    @property
    def name(self) -> str:
        return f"constants_{self._digest.hexdigest()[:12]}"
