"""Where tensors wait while no block has them loaded: on the device, in RAM or on disk."""

from __future__ import annotations

import errno
import os
import tempfile
from abc import ABC, abstractmethod
from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from graphs.graph import flatten_boundary
from ipu_lm.backends import heap
from ipu_lm.backends.torch.device import Arrival, Processor
from ipu_lm.core.errors import UserError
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

    def refer(self, key: str, read: Callable[[], Tensor]) -> None:
        """Hold a tensor that never changes, and that `read` can fetch at any time."""
        self.put(key, read())

    def settle(self) -> None:  # noqa: B027 - optional
        """Tidy up after a block has been stored and its memory freed."""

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
        """Do nothing, since the tensors are on the device already."""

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


@dataclass(frozen=True)
class _Slot:
    """Where a tensor lies in the scratch file."""

    offset: int
    size: int
    shape: torch.Size
    dtype: torch.dtype


class DiskStore(Store):
    """Keeps everything in a scratch file, for a model that is larger than the host's memory.

    The file has no name, so the system frees it however the process ends. It is read and written,
    never mapped: mapped pages would count as the process's memory, and a full disk would kill it
    with a signal. Slots are reused, so it stops growing after a few steps.
    """

    def __init__(self, processor: Processor, folder: str | None) -> None:
        super().__init__(processor)
        self._folder = Path(folder or tempfile.gettempdir()).expanduser()
        self._size = 0
        with self._explained():
            self._folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115
        self._slots: dict[str, _Slot] = {}
        self._elsewhere: dict[str, Callable[[], Tensor]] = {}  # in files of their own
        self._free_offsets: dict[int, list[int]] = defaultdict(list)  # by size
        self._reader = ThreadPoolExecutor(1, "prefetch")
        self._arrivals: dict[str, Future[Tensor]] = {}

    def get(self, key: str) -> Tensor:
        arrival = self._arrivals.pop(key, None)
        # A read that hasn't begun is quicker done here than behind the next phase's.
        tensor = self.read(key) if arrival is None or arrival.cancel() else arrival.result()
        return self.processor.upload(tensor)()

    def read(self, key: str) -> Tensor:
        if key in self._elsewhere:
            return self._elsewhere[key]()
        slot = self._slots[key]
        return self._fill(torch.empty(slot.shape, dtype=slot.dtype), slot.offset)

    def put(self, key: str, tensor: Tensor) -> None:
        self.discard(key)
        data = _bytes_of(tensor.detach().cpu().contiguous())
        slot = _Slot(self._allocate(len(data)), len(data), tensor.shape, tensor.dtype)
        self._slots[key] = slot
        done = 0
        with self._explained():
            while done < slot.size:
                done += os.pwrite(self._file.fileno(), data[done:], slot.offset + done)

    def refer(self, key: str, read: Callable[[], Tensor]) -> None:
        self.discard(key)
        self._elsewhere[key] = read

    def prefetch(self, keys: Iterable[str]) -> None:
        for key in keys:
            if key in self._arrivals:
                continue
            if key in self._elsewhere:
                self._arrivals[key] = self._reader.submit(self._elsewhere[key])
            elif slot := self._slots.get(key):
                # Allocated here, since another thread would grow a heap of its own.
                tensor = torch.empty(slot.shape, dtype=slot.dtype)
                self._arrivals[key] = self._reader.submit(self._fill, tensor, slot.offset)

    def discard(self, key: str) -> None:
        self._arrivals.pop(key, None)
        self._elsewhere.pop(key, None)
        slot = self._slots.pop(key, None)
        if slot:
            self._free_offsets[slot.size].append(slot.offset)

    def settle(self) -> None:
        """Return freed memory to the system, since the next phase seldom fits its holes."""
        heap.trim()

    def close(self) -> None:
        self._reader.shutdown()
        self._arrivals.clear()
        self._slots.clear()
        self._file.close()

    def _allocate(self, size: int) -> int:
        if self._free_offsets[size]:
            return self._free_offsets[size].pop()
        self._size += size
        return self._size - size

    def _fill(self, tensor: Tensor, offset: int) -> Tensor:
        data, done = _bytes_of(tensor), 0
        with self._explained():
            while done < len(data):
                count = os.preadv(self._file.fileno(), [data[done:]], offset + done)
                if count == 0:
                    raise OSError(errno.EIO, "the scratch file is cut short")
                done += count
        return tensor

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(
                f"cannot offload to {self._folder}: {error.strerror}, with "
                f"{self._size / 2**20:,.0f} MiB needed so far. Make room there, or offload to "
                "another disk; saved checkpoints are untouched"
            ) from error


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data
