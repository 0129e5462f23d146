"""Which part of a program this process plays, and how it reaches the other parts."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import Callable, Mapping, Sequence

from torch import Tensor

from ipu_lm.backends.torch.interleave import interleave
from ipu_lm.program.instructions import Operation, Receive, Send
from ipu_lm.program.program import Program


class Peers(ABC):
    """Methods that involve the others are collective."""

    devices: Sequence[int]  # those that this process plays
    operations: Sequence[Operation]  # theirs, in the order to run them
    survives_failed_step: bool

    @abstractmethod
    def replicas(self, rows: int) -> Sequence[int]:
        """Those that this process plays in a step of so many rows."""

    @abstractmethod
    def owns(self, parameter: str) -> bool:
        """True in exactly one of the processes that hold the parameter."""

    @abstractmethod
    def send(self, send: Send) -> None:
        """Start moving a boundary tensor out of this process's store."""

    @abstractmethod
    def receive(self, receive: Receive) -> None:
        """Wait until a boundary tensor is in this process's store."""

    @abstractmethod
    def sum_gradients(self, gradients: Mapping[str, Tensor]) -> None:
        """Sum each parameter's, in place, over all who hold it."""

    @abstractmethod
    def total(self, value: float) -> float:
        """The sum over all processes."""

    @abstractmethod
    def end_step(self, outputs: Mapping[str, Tensor]) -> None:
        """Fill in, on the host, the rows that others computed. They hold zeros until then."""

    @abstractmethod
    def fetch(self, parameter: str, shape: Sequence[int], read: Callable[[], Tensor]) -> Tensor:
        """Give every process what `read` returns in the parameter's owner."""


class Alone(Peers):
    """One process plays everything. Its blocks share one store, so nothing has to travel."""

    survives_failed_step = True

    def __init__(self, program: Program) -> None:
        self._batch = program.batch
        self.devices = range(len(program.devices))
        self.operations = interleave(program)

    def replicas(self, rows: int) -> Sequence[int]:
        return range(min(self._batch.replicas, math.ceil(rows / self._batch.micro_batch_size)))

    def owns(self, parameter: str) -> bool:
        return True

    def send(self, send: Send) -> None:
        pass

    def receive(self, receive: Receive) -> None:
        pass

    def sum_gradients(self, gradients: Mapping[str, Tensor]) -> None:
        """Replicas and tied blocks have been adding to the same tensors."""

    def total(self, value: float) -> float:
        return value

    def end_step(self, outputs: Mapping[str, Tensor]) -> None:
        pass

    def fetch(self, parameter: str, shape: Sequence[int], read: Callable[[], Tensor]) -> Tensor:
        return read()
