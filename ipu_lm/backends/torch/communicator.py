"""Which part of a program this process plays, and how it reaches the other parts."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from typing import Any, Mapping, Sequence

import torch
from torch import Tensor
from torch import distributed as dist

from graphs.graph import flatten_boundary
from ipu_lm.backends.torch.device import Processor
from ipu_lm.backends.torch.store import Boundaries, boundary_key
from ipu_lm.core import distributed
from ipu_lm.core.errors import UserError
from ipu_lm.program.instructions import Operation, Receive, Send
from ipu_lm.program.program import Program
from ipu_lm.program.replay import linearise


class Communicator(ABC):
    """A process's link to the others. Methods that involve them are collective."""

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
        """Start moving a boundary out of this process's store."""

    @abstractmethod
    def receive(self, receive: Receive) -> None:
        """Wait until a boundary is in this process's store."""

    @abstractmethod
    def sum_gradients(self, gradients: Mapping[str, Tensor]) -> None:
        """Sum each parameter's, in place, over all who hold it."""

    @abstractmethod
    def total(self, value: float) -> float:
        """The sum over all processes."""

    @abstractmethod
    def end_step(self, outputs: Mapping[str, Tensor]) -> None:
        """Fill in, on the host, the rows that others computed. They hold zeros until then."""


class SingleProcess(Communicator):
    """One process plays everything. Its blocks share one store, so nothing has to travel."""

    survives_failed_step = True

    def __init__(self, program: Program) -> None:
        self._batch = program.batch
        self.devices = range(len(program.devices))
        self.operations = list(linearise(program))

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


class ProcessGroupCommunicator(Communicator):
    """Plays one device of one replica, among the processes that torchrun started.

    A replica's devices are consecutive processes, so a pipeline tends to stay on one machine.
    """

    survives_failed_step = False  # Messages may be left on their way.

    @distributed.peer_errors()
    def __init__(self, program: Program, boundaries: Boundaries) -> None:
        _check_fit(program)
        self._boundaries, processor = boundaries, boundaries.store.processor
        length, count = len(program.devices), distributed.world_size()
        self._index = distributed.rank()
        self._replica, self._device = divmod(self._index, length)
        self.devices = [self._device]
        self.operations = list(program.operations(self._device))
        # One-forward-one-backward has up to `length` micro-batches under way.
        self._channels = {
            ends: Channel(*ends, processor, capacity=length)
            for process in range(count)
            if process % length
            for ends in [(process - 1, process), (process, process - 1)]
        }
        self._holders: dict[str, list[int]] = defaultdict(list)
        for device in range(length):
            blocks = (block for block in program.blocks if block.device == device)
            for name in dict.fromkeys(name for block in blocks for name in block.parameters):
                self._holders[name] += range(device, count, length)
        self._groups = {
            name: distributed.group_of(holders, processor.transport, "gradients")
            for name, holders in self._holders.items()
            if len(holders) > 1
        }

    def replicas(self, rows: int) -> Sequence[int]:
        """Even with no rows, a replica takes part in the sums and the update."""
        return [self._replica]

    def owns(self, parameter: str) -> bool:
        return self._holders[parameter][0] == self._index

    def send(self, send: Send) -> None:
        key = boundary_key(send.payload, send.block, send.micro_batch)
        boundary = self._boundaries.take(key)
        with distributed.peer_errors():
            self._channels[self._index, self._process_of(send.peer)].send(boundary)

    def receive(self, receive: Receive) -> None:
        with distributed.peer_errors():
            boundary = self._channels[self._process_of(receive.peer), self._index].receive()
        key = boundary_key(receive.payload, receive.block, receive.micro_batch)
        self._boundaries.put(key, boundary)

    @distributed.peer_errors()
    def sum_gradients(self, gradients: Mapping[str, Tensor]) -> None:
        # In the graph's order, since devices that share parameters may each list them otherwise.
        sums = [
            dist.all_reduce(gradients[name], group=group, async_op=True)
            for name, group in self._groups.items()
            if name in gradients
        ]
        for work in sums:
            work.wait()

    @distributed.peer_errors()
    def total(self, value: float) -> float:
        tensor = torch.tensor([value], dtype=torch.float64)
        dist.all_reduce(tensor, group=distributed.everyone())
        return tensor.item()

    @distributed.peer_errors()
    def end_step(self, outputs: Mapping[str, Tensor]) -> None:
        for channel in self._channels.values():
            channel.finish()
        for tensor in outputs.values():
            # Only one process wrote each byte, so adding bytes is exact for every dtype.
            dist.all_reduce(tensor.view(-1).view(torch.uint8), group=distributed.everyone())

    def _process_of(self, device: int) -> int:
        return self._index - self._device + device


def _check_fit(program: Program) -> None:
    length, replicas = len(program.devices), program.batch.replicas
    if length * replicas != distributed.world_size():
        raise UserError(
            f"{replicas} replica(s) of {length} device(s) need {length * replicas} processes or "
            f"just one, and there are {distributed.world_size()}: change torchrun's "
            "--nproc_per_node, --data_parallel or --layers_per_ipu"
        )
    # Channels have no tags: with one block a device, both ends list the messages in one order.
    if length > 1 and [block.device for block in program.blocks] != list(range(length)):
        raise ValueError("a pipeline over several processes needs one block on each, in order")


_DTYPES = (
    *(torch.float32, torch.float16, torch.bfloat16, torch.float64),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
)
_HEADER_LENGTH = 16


class Channel:
    """Carries boundaries, in order, from one process to another. Every process constructs it.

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
