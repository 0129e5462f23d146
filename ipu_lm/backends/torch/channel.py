"""Tensors of any shape, in order, from one process to another."""

from __future__ import annotations

from collections import deque
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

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

    def send(self, tensor: Tensor) -> None:
        while len(self._pending) >= self._capacity:
            self._finish_oldest()
        fields = [_DTYPES.index(tensor.dtype), tensor.ndim, *tensor.shape]
        header = torch.tensor(fields + [0] * (_HEADER_LENGTH - len(fields)))
        parts = (header, self._headers), (tensor.contiguous(), self._data)
        self._pending.append(
            [(dist.isend(part, self._destination, group), part) for part, group in parts]
        )

    def receive(self) -> Tensor:
        header = torch.empty(_HEADER_LENGTH, dtype=torch.int64)
        dist.recv(header, self._source, self._headers)
        dtype, dimensions, *sizes = header.tolist()
        tensor = torch.empty(sizes[:dimensions], dtype=_DTYPES[dtype], device=self._device)
        dist.recv(tensor, self._source, self._data)
        return tensor

    def finish(self) -> None:
        """Wait until all that was sent has gone."""
        while self._pending:
            self._finish_oldest()

    def _finish_oldest(self) -> None:
        for work, _ in self._pending.popleft():
            work.wait()
