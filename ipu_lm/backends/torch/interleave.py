"""One order in which a single process can play every device of a program."""

from __future__ import annotations

from collections import deque

from ipu_lm.program.instructions import Clip, Operation, Receive, Send
from ipu_lm.program.program import Program


def interleave(program: Program) -> list[Operation]:
    """Merge the devices' instructions, with each Receive after its Send and a single Clip."""
    queues = [deque(program.operations(device)) for device in range(len(program.devices))]
    order: list[Operation] = []
    sent = set()
    while any(queues):
        before = len(order)
        # One instruction from each device in turn, as they would overlap on real devices.
        for queue in filter(None, queues):
            head = queue[0]
            if isinstance(head, Send):
                sent.add((head.block, head.payload, head.micro_batch))
            waiting = isinstance(head, Clip) or (
                isinstance(head, Receive)
                and (head.block, head.payload, head.micro_batch) not in sent
            )
            if not waiting:
                order.append(queue.popleft())
        if all(queue and isinstance(queue[0], Clip) for queue in queues):
            order.append(Clip())
            for queue in queues:
                queue.popleft()
        if len(order) == before:
            raise ValueError(f"the program deadlocks at {[queue[0] for queue in queues if queue]}")
    return order
