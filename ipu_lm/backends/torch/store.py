"""Where tensors wait while no block has them loaded."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, Iterable, Sequence

import torch
from torch import Tensor

from graphs.graph import flatten_boundary
from ipu_lm.backends.torch.device import Arrival, Processor
from ipu_lm.program.instructions import Payload


def boundary_key(payload: Payload, block: int, micro_batch: int | None) -> str:
    """Names what `block` needs from its neighbour."""
    return f"boundary/{payload}/{block}/{micro_batch}"


class Store(ABC):
    """Tensors by key, kept somewhere from which they can be brought to the device."""

    def __init__(self, processor: Processor) -> None:
        self.processor = processor

    @abstractmethod
    def get(self, key: str) -> Tensor:
        """The tensor, on the device. Changes to it are sure to last only once it is `put`."""

    @abstractmethod
    def read(self, key: str) -> Tensor:
        """The tensor, on the host."""

    @abstractmethod
    def put(self, key: str, tensor: Tensor) -> None:
        """The store takes the tensor over, from the host or the device."""

    @abstractmethod
    def prefetch(self, keys: Iterable[str]) -> None:
        """Start bringing to the device those of the keys that the store has."""

    @abstractmethod
    def discard(self, key: str) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    def settle(self) -> None:  # noqa: B027 - optional
        """Called when a block has been stored and its memory freed."""

    def zeros(self, key: str, shape: Sequence[int]) -> Tensor:
        """A float32 tensor of zeros on the device, in place of whatever `key` holds."""
        return torch.zeros(tuple(shape), dtype=torch.float32, device=self.processor.device)


class Boundaries:
    """Keeps in a store what passes between blocks: a tensor, or a tuple of tensors and Nones."""

    def __init__(self, store: Store) -> None:
        self.store = store
        # Whether each is a tuple, and the store's key for each of its tensors.
        self._forms: dict[str, tuple[bool, list[str | None]]] = {}

    def put(self, key: str, boundary: Any) -> None:
        self.discard(key)
        parts: list[str | None] = []
        for index, tensor in enumerate(flatten_boundary(boundary)):
            parts.append(None if tensor is None else f"{key}/{index}")
            if tensor is not None:
                self.store.put(f"{key}/{index}", tensor.detach())
        self._forms[key] = isinstance(boundary, tuple), parts

    def get(self, key: str) -> Any:
        is_tuple, parts = self._forms[key]
        tensors = tuple(None if part is None else self.store.get(part) for part in parts)
        return tensors if is_tuple else tensors[0]

    def take(self, key: str) -> Any:
        boundary = self.get(key)
        self.discard(key)
        return boundary

    def prefetch(self, key: str) -> None:
        self.store.prefetch(self._parts(key))

    def discard(self, key: str) -> None:
        for part in self._parts(key):
            self.store.discard(part)
        self._forms.pop(key, None)

    def _parts(self, key: str) -> list[str]:
        return list(filter(None, self._forms[key][1])) if key in self._forms else []


class DeviceStore(Store):
    """Keeps everything where it is computed, so loading and storing copy nothing."""

    def __init__(self, processor: Processor) -> None:
        super().__init__(processor)
        self._tensors: dict[str, Tensor] = {}

    def get(self, key: str) -> Tensor:
        return self._tensors[key]

    def read(self, key: str) -> Tensor:
        return self._tensors[key].cpu()

    def put(self, key: str, tensor: Tensor) -> None:
        self._tensors[key] = tensor.to(self.processor.device)

    def prefetch(self, keys: Iterable[str]) -> None:
        """They are there already."""

    def discard(self, key: str) -> None:
        self._tensors.pop(key, None)

    def close(self) -> None:
        self._tensors.clear()

    def zeros(self, key: str, shape: Sequence[int]) -> Tensor:
        if key in self._tensors:
            return self._tensors[key].zero_()
        return super().zeros(key, shape)


class HostStore(Store):
    """Keeps everything in the host's memory, for a device that has too little of its own."""

    def __init__(self, processor: Processor) -> None:
        super().__init__(processor)
        self._tensors: dict[str, Tensor] = {}
        self._arrivals: dict[str, Arrival] = {}

    def get(self, key: str) -> Tensor:
        arrival = self._arrivals.pop(key, None) or self.processor.upload(self._tensors[key])
        return arrival()

    def read(self, key: str) -> Tensor:
        self.processor.finish_transfers()
        return self._tensors[key]

    def put(self, key: str, tensor: Tensor) -> None:
        self.discard(key)
        self._tensors[key] = self.processor.download(tensor)

    def prefetch(self, keys: Iterable[str]) -> None:
        for key in keys:
            if key in self._tensors and key not in self._arrivals:
                self._arrivals[key] = self.processor.upload(self._tensors[key])

    def discard(self, key: str) -> None:
        self._arrivals.pop(key, None)
        self._tensors.pop(key, None)

    def close(self) -> None:
        self._arrivals.clear()
        self._tensors.clear()
