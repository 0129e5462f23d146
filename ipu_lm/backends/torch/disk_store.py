"""A store in a scratch file, for a model that is larger than the host's memory."""

from __future__ import annotations

import errno
import os
import tempfile
from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Iterable, Iterator

import torch
from torch import Tensor

from ipu_lm.backends import heap
from ipu_lm.backends.torch.device import Processor
from ipu_lm.backends.torch.store import Store
from ipu_lm.core.errors import UserError


@dataclass(frozen=True)
class _Slot:
    offset: int
    size: int
    shape: torch.Size
    dtype: torch.dtype


class DiskStore(Store):
    """The file has no name, so the system frees it however the process ends.

    It is read and written, never mapped: mapped pages would count as the process's memory, and a
    full disk would kill it with a signal. Slots are reused, so it stops growing after a few steps.
    """

    def __init__(self, processor: Processor, folder: str | None) -> None:
        super().__init__(processor)
        self._folder = Path(folder or tempfile.gettempdir()).expanduser()
        self._size = 0
        with self._explained():
            self._folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115
        self._slots: dict[str, _Slot] = {}
        self._free_offsets: dict[int, list[int]] = defaultdict(list)  # by size
        self._reader = ThreadPoolExecutor(1, "prefetch")
        self._arrivals: dict[str, Future[Tensor]] = {}

    def get(self, key: str) -> Tensor:
        arrival = self._arrivals.pop(key, None)
        # A read that hasn't begun is quicker done here than behind the next phase's.
        tensor = self.read(key) if arrival is None or arrival.cancel() else arrival.result()
        return self.processor.upload(tensor)()

    def read(self, key: str) -> Tensor:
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

    def prefetch(self, keys: Iterable[str]) -> None:
        for key in keys:
            slot = self._slots.get(key)
            if slot and key not in self._arrivals:
                # Allocated here, since another thread would grow a heap of its own.
                tensor = torch.empty(slot.shape, dtype=slot.dtype)
                self._arrivals[key] = self._reader.submit(self._fill, tensor, slot.offset)

    def discard(self, key: str) -> None:
        self._arrivals.pop(key, None)
        slot = self._slots.pop(key, None)
        if slot:
            self._free_offsets[slot.size].append(slot.offset)

    def settle(self) -> None:
        """glibc would keep the freed memory, and the next phase's shapes seldom fit its holes."""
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
