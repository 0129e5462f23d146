"""Which part of a program this process plays, and how it reaches the other parts.

Several processes keep to NCCL's rules, whatever the transport. Any two start the calls that they
share in the same order, and each waits for its calls on one group before it uses another.
"""

from __future__ import annotations

import math
import zlib
from abc import ABC, abstractmethod
from collections import deque
from typing import Any, Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor
from torch import distributed as dist

from graphs.graph import flatten_boundary
from ipu_lm.backends.torch.device import Processor
from ipu_lm.backends.torch.replicas import Buckets
from ipu_lm.backends.torch.store import Boundaries, boundary_key
from ipu_lm.core import distributed
from ipu_lm.core.errors import UserError
from ipu_lm.core.state import Shards
from ipu_lm.program.instructions import Operation, Receive, Send
from ipu_lm.program.program import Program
from ipu_lm.program.replay import linearise, transfer_order


class Communicator(ABC):
    """A process's link to the others. Methods that involve them are collective."""

    devices: Sequence[int]  # those that this process plays
    operations: Sequence[Operation]  # theirs, in the order to run them
    survives_failed_step: bool
    shards = Shards()  # of each weight, for its update

    @abstractmethod
    def replicas(self, rows: int) -> Sequence[int]:
        """Return the replicas that this process computes in a step of `rows` rows."""

    @abstractmethod
    def owns(self, parameter: str) -> bool:
        """True on exactly one of the devices that update the parameter."""

    @abstractmethod
    def begin_step(self, is_idle: Callable[[Send], bool]) -> None:
        """Say which transfers this step leaves out, for want of rows."""

    @abstractmethod
    def send(self, send: Send) -> None:
        """Start moving a boundary out of this process's store."""

    @abstractmethod
    def receive(self, receive: Receive) -> None:
        """Wait until a boundary is in this process's store."""

    @abstractmethod
    def start_sums(self, gradients: Iterable[Tensor]) -> None:
        """Start adding complete gradients over the replicas, after this device's last transfer."""

    @abstractmethod
    def finish_sums(self, shards: Mapping[str, Tensor]) -> None:
        """Wait until this process's shards of those gradients hold the sum over all holders."""

    @abstractmethod
    def sum_over_replicas(self, values: Tensor) -> None:
        """Sum a tensor over the replicas, in place."""

    @abstractmethod
    def share_weights(self, weights: Iterable[Tensor]) -> None:
        """Give every replica the shards that the others have updated."""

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

    def begin_step(self, is_idle: Callable[[Send], bool]) -> None:
        pass

    def send(self, send: Send) -> None:
        pass

    def receive(self, receive: Receive) -> None:
        pass

    def start_sums(self, gradients: Iterable[Tensor]) -> None:
        """Do nothing, since replicas and tied blocks have been adding to the same tensors."""

    def finish_sums(self, shards: Mapping[str, Tensor]) -> None:
        pass

    def sum_over_replicas(self, values: Tensor) -> None:
        pass

    def share_weights(self, weights: Iterable[Tensor]) -> None:
        pass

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
        digest = f"{zlib.crc32(repr(program).encode()):08x}"
        remedy = "give each the same model, with the same weights frozen, and the same ipu-lm"
        distributed.agree({"the program's checksum": digest}, remedy)
        self._boundaries, processor = boundaries, boundaries.store.processor
        length, count = len(program.devices), distributed.world_size()
        self._replica, self._device = divmod(distributed.rank(), length)
        self.devices = [self._device]
        self.operations = list(program.operations(self._device))
        self.shards = Shards(program.batch.replicas, self._replica)
        self._first = distributed.rank() - self._device  # this replica's first process
        self._transfers = [
            (source, send)
            for source, send in (transfer_order(program) if length > 1 else ())
            if self._device in (source, send.peer)
        ]
        self._to_start: deque[tuple[int, Send]] = deque()
        self._arriving: dict[str, Callable[[], Any]] = {}

        def groups(members: Iterable[Sequence[int]], transport: str, purpose: str) -> Any:
            """Make a process group of each list of members, and return this process's, if any."""
            made = [(m, distributed.group_of(m, transport, purpose)) for m in members if len(m) > 1]
            return next((group for each, group in made if distributed.rank() in each), None)

        firsts, transport = range(0, count, length), processor.transport
        pipelines = [range(first, first + length) for first in firsts]
        self._channel = Channel(
            groups(pipelines, "gloo", "shapes"),
            groups(pipelines, transport, "boundaries"),
            processor,
            capacity=len(program.blocks),
        )
        peers = (range(device, count, length) for device in range(length))
        self._replicas = groups(peers, transport, "replicas")
        self._sums = Buckets(self.shards, self._replicas, sums=True)
        ties = {devices for each in range(length) for devices in program.shared_updates(each)}
        tie_groups = {
            devices: groups(([i + d for d in devices] for i in firsts), transport, "ties")
            for devices in sorted(ties)
        }
        shared = program.shared_updates(self._device).items()
        self._tied = {name: tie_groups[devices] for devices, names in shared for name in names}
        self._counted_elsewhere = {
            name for devices, names in shared if devices[0] != self._device for name in names
        }

    def replicas(self, rows: int) -> Sequence[int]:
        """Return this process's replica, which joins the sums and the update even with no rows."""
        return [self._replica]

    def owns(self, parameter: str) -> bool:
        return parameter not in self._counted_elsewhere

    def begin_step(self, is_idle: Callable[[Send], bool]) -> None:
        self._to_start = deque(each for each in self._transfers if not is_idle(each[1]))

    def send(self, send: Send) -> None:
        boundary = self._boundaries.take(_key(send))
        with distributed.peer_errors():
            while self._to_start[0][1] != send:
                self._start_receiving()
            self._to_start.popleft()
            self._channel.send(boundary, self._first + send.peer)

    def receive(self, receive: Receive) -> None:
        with distributed.peer_errors():
            while _key(receive) not in self._arriving:
                self._start_receiving()
            boundary = self._arriving.pop(_key(receive))()
        self._boundaries.put(_key(receive), boundary)

    def _start_receiving(self) -> None:
        """Start the next receive.

        A receive may start long before it is needed, to keep its place in the agreed order.
        """
        source, send = self._to_start.popleft()
        self._arriving[_key(send)] = self._channel.receive(self._first + source)

    @distributed.peer_errors()
    def start_sums(self, gradients: Iterable[Tensor]) -> None:
        self._channel.finish()
        if self._replicas:
            self._sums.add(gradients)

    @distributed.peer_errors()
    def finish_sums(self, shards: Mapping[str, Tensor]) -> None:
        self._channel.finish()
        self._sums.finish()
        for name, group in self._tied.items():
            if shards[name].numel():
                dist.all_reduce(shards[name], group=group)

    @distributed.peer_errors()
    def sum_over_replicas(self, values: Tensor) -> None:
        if self._replicas:
            dist.all_reduce(values, group=self._replicas)

    @distributed.peer_errors()
    def share_weights(self, weights: Iterable[Tensor]) -> None:
        if self._replicas:
            buckets = Buckets(self.shards, self._replicas, sums=False)
            buckets.add(weights)
            buckets.finish()

    @distributed.peer_errors()
    def total(self, value: float) -> float:
        tensor = torch.tensor([value], dtype=torch.float64)
        dist.all_reduce(tensor, group=distributed.everyone())
        return tensor.item()

    @distributed.peer_errors()
    def end_step(self, outputs: Mapping[str, Tensor]) -> None:
        self._channel.finish()
        for tensor in outputs.values():
            # Only one process wrote each byte, so adding bytes is exact for every dtype.
            dist.all_reduce(tensor.view(-1).view(torch.uint8), group=distributed.everyone())


def _key(transfer: Send | Receive) -> str:
    return boundary_key(transfer.payload, transfer.block, transfer.micro_batch)


def _check_fit(program: Program) -> None:
    length, replicas = len(program.devices), program.batch.replicas
    if length * replicas != distributed.world_size():
        raise UserError(
            f"{replicas} replica(s) of {length} device(s) need {length * replicas} processes or "
            f"just one, and there are {distributed.world_size()}: change torchrun's "
            "--nproc_per_node, --data_parallel or --layers_per_ipu"
        )


_DTYPES = (
    *(torch.float32, torch.float16, torch.bfloat16, torch.float64),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
)
_HEADER_LENGTH = 16


class Channel:
    """Carries boundaries between a pipeline's processes. NCCL has no tags, so order is all.

    Shapes travel ahead between the hosts, since reading them from a GPU would stall it. A tensor
    is held until its transfer is waited for, so at most `capacity` sends are on their way.
    """

    def __init__(self, shapes: Any, data: Any, processor: Processor, capacity: int) -> None:
        self._shapes, self._data, self._device = shapes, data, processor.device
        self._capacity = capacity
        self._pending: deque[list[tuple[Any, Tensor]]] = deque()

    def send(self, boundary: Any, destination: int) -> None:
        """Start sending a tensor, or a tuple of tensors and Nones."""
        while len(self._pending) >= self._capacity:
            self._finish_oldest()
        tensors = flatten_boundary(boundary)
        form = torch.tensor([isinstance(boundary, tuple), len(tensors)], dtype=torch.int64)
        parts = [(form, self._shapes), (torch.tensor(list(map(_header, tensors))), self._shapes)]
        parts += [(tensor.contiguous(), self._data) for tensor in tensors if tensor is not None]
        self._pending.append(
            [(dist.isend(part, destination, group), part) for part, group in parts]
        )

    def receive(self, source: int) -> Callable[[], Any]:
        """Wait for a boundary's shapes and start receiving it. The result waits for the rest."""
        is_tuple, count = self._numbers([2], source)
        tensors = tuple(
            torch.empty(sizes[:rank], dtype=_DTYPES[dtype], device=self._device)
            if dtype >= 0
            else None
            for dtype, rank, *sizes in self._numbers([count, _HEADER_LENGTH], source)
        )
        works: list[Any] = [dist.irecv(t, source, self._data) for t in tensors if t is not None]

        def arrival() -> Any:
            for work in works:
                work.wait()
            return tensors if is_tuple else tensors[0]

        return arrival

    def finish(self) -> None:
        """Wait until all that was sent has gone."""
        while self._pending:
            self._finish_oldest()

    def _numbers(self, shape: list[int], source: int) -> list[Any]:
        tensor = torch.empty(shape, dtype=torch.int64)
        dist.recv(tensor, source, self._shapes)
        return tensor.tolist()

    def _finish_oldest(self) -> None:
        for work, _ in self._pending.popleft():
            work.wait()


def _header(tensor: Tensor | None) -> list[int]:
    fields = [-1] if tensor is None else [_DTYPES.index(tensor.dtype), tensor.ndim, *tensor.shape]
    return fields + [0] * (_HEADER_LENGTH - len(fields))
