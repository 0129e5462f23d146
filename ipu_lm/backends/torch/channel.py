"""Tensors of any shape, in order, from one process to another."""

from __future__ import annotations

from collections import deque
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from graphs.graph import flatten_boundary
from ipu_lm.backends.torch.device import Processor
from ipu_lm.core import distributed

_DTYPES = (
    *(torch.float32, torch.float16, torch.bfloat16, torch.float64),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
)
_HEADER_LENGTH = 16


class Channel:
    """One direction between two processes. Every process constructs it, in the same order.

    NCCL has no tags, and runs a group's transfers one after another. Were both directions in one
    group, two neighbours that each send before they receive would wait for ever. Shapes travel
    ahead between the hosts, since reading them from a GPU would stall it.

    A tensor is held until its transfer is waited for, so at most `capacity` are on their way.
    """

    def __init__(self, source: int, destination: int, processor: Processor, capacity: int) -> None:
        self._source, self._destination, self._device = source, destination, processor.device
        self._capacity = capacity
        self._pending: deque[list[tuple[Any, Tensor]]] = deque()
        ends, purpose = (source, destination), f"from {source}"
        self._headers = distributed.group_of(ends, "gloo", purpose)
        self._data = distributed.group_of(ends, processor.transport, purpose)
        # NCCL connects on first use, and blocks the sender until the receiver is there too.
        if distributed.rank() == source:
            self.send(torch.zeros(1, device=self._device))
            self.finish()
        elif distributed.rank() == destination:
            self.receive()

    def send(self, boundary: Any) -> None:
        """Send a tensor, or a tuple of tensors and Nones."""
        while len(self._pending) >= self._capacity:
            self._finish_oldest()
        tensors = flatten_boundary(boundary)
        form = torch.tensor([isinstance(boundary, tuple), len(tensors)], dtype=torch.int64)
        parts = [(form, self._headers), (torch.tensor(list(map(_header, tensors))), self._headers)]
        parts += [(tensor.contiguous(), self._data) for tensor in tensors if tensor is not None]
        self._pending.append(
            [(dist.isend(part, self._destination, group), part) for part, group in parts]
        )

    def receive(self) -> Any:
        is_tuple, count = self._receive(self._headers, [2], torch.int64).tolist()
        headers = self._receive(self._headers, [count, _HEADER_LENGTH], torch.int64).tolist()
        tensors = tuple(
            self._receive(self._data, sizes[:rank], _DTYPES[dtype], self._device)
            if dtype >= 0
            else None
            for dtype, rank, *sizes in headers
        )
        return tensors if is_tuple else tensors[0]

    def finish(self) -> None:
        """Wait until all that was sent has gone."""
        while self._pending:
            self._finish_oldest()

    def _receive(
        self, group: Any, shape: list[int], dtype: torch.dtype, device: Any = "cpu"
    ) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=device)
        dist.recv(tensor, self._source, group)
        return tensor

    def _finish_oldest(self) -> None:
        for work, _ in self._pending.popleft():
            work.wait()


def _header(tensor: Tensor | None) -> list[int]:
    fields = [-1] if tensor is None else [_DTYPES.index(tensor.dtype), tensor.ndim, *tensor.shape]
    return fields + [0] * (_HEADER_LENGTH - len(fields))
