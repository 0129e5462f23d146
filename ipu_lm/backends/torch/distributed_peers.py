"""One process for each device of each replica, over `torch.distributed`."""

from __future__ import annotations

from collections import defaultdict
from typing import Callable, Mapping, Sequence

import torch
from torch import Tensor, distributed

from ipu_lm.backends import processes
from ipu_lm.backends.torch.channel import Channel
from ipu_lm.backends.torch.peers import Peers
from ipu_lm.backends.torch.store import Store, boundary_key
from ipu_lm.errors import UserError
from ipu_lm.program.instructions import Receive, Send
from ipu_lm.program.program import Program


class DistributedPeers(Peers):
    """A replica's devices are consecutive processes, so a pipeline tends to stay on one machine."""

    survives_failed_step = False  # Messages may be left on their way.

    @processes.contact()
    def __init__(self, program: Program, store: Store) -> None:
        _check_fit(program)
        self._store = store
        length, count = len(program.devices), processes.process_count()
        self._index = processes.process_index()
        self._replica, self._device = divmod(self._index, length)
        self.devices = [self._device]
        self.operations = list(program.operations(self._device))
        # One-forward-one-backward has up to `length` micro-batches under way.
        self._channels = {
            ends: Channel(*ends, store.processor, capacity=length)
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
            name: processes.group_of(holders, store.processor.transport, "gradients")
            for name, holders in self._holders.items()
            if len(holders) > 1
        }

    def replicas(self, rows: int) -> Sequence[int]:
        """Even with no rows, a replica takes part in the sums and the update."""
        return [self._replica]

    def owns(self, parameter: str) -> bool:
        return self._holders[parameter][0] == self._index

    def send(self, send: Send) -> None:
        tensor = self._store.take(boundary_key(send.payload, send.block, send.micro_batch))
        with processes.contact():
            self._channels[self._index, self._process_of(send.peer)].send(tensor)

    def receive(self, receive: Receive) -> None:
        with processes.contact():
            tensor = self._channels[self._process_of(receive.peer), self._index].receive()
        self._store.put(boundary_key(receive.payload, receive.block, receive.micro_batch), tensor)

    @processes.contact()
    def sum_gradients(self, gradients: Mapping[str, Tensor]) -> None:
        # In the graph's order, since devices that share parameters may each list them otherwise.
        sums = [
            distributed.all_reduce(gradients[name], group=group, async_op=True)
            for name, group in self._groups.items()
            if name in gradients
        ]
        for work in sums:
            work.wait()

    @processes.contact()
    def total(self, value: float) -> float:
        tensor = torch.tensor([value], dtype=torch.float64)
        distributed.all_reduce(tensor, group=processes.everyone())
        return tensor.item()

    @processes.contact()
    def end_step(self, outputs: Mapping[str, Tensor]) -> None:
        for channel in self._channels.values():
            channel.finish()
        for tensor in outputs.values():
            # Only one process wrote each byte, so adding bytes is exact for every dtype.
            distributed.all_reduce(tensor.view(-1).view(torch.uint8), group=processes.everyone())

    def fetch(self, parameter: str, shape: Sequence[int], read: Callable[[], Tensor]) -> Tensor:
        tensor = read() if self.owns(parameter) else torch.empty(tuple(shape), dtype=torch.float32)
        with processes.contact():
            distributed.broadcast(tensor, self._holders[parameter][0], processes.everyone())
        return tensor

    def _process_of(self, device: int) -> int:
        return self._index - self._device + device


def _check_fit(program: Program) -> None:
    length, replicas = len(program.devices), program.batch.replicas
    if length * replicas != processes.process_count():
        raise UserError(
            f"{replicas} replica(s) of {length} device(s) need {length * replicas} processes or "
            f"just one, and there are {processes.process_count()}: change torchrun's "
            "--nproc_per_node, --data_parallel or --layers_per_ipu"
        )
    # Channels have no tags: with one block a device, both ends list the messages in one order.
    if length > 1 and [block.device for block in program.blocks] != list(range(length)):
        raise ValueError("a pipeline over several processes needs one block on each, in order")
