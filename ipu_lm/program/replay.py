"""Plays a Program's devices against each other, and reads the step's course from that one order."""

from __future__ import annotations

from collections import Counter, deque
from dataclasses import dataclass
from typing import Iterator, NamedTuple

from ipu_lm.program.costs import BACKWARD_COST, GraphCosts
from ipu_lm.program.instructions import Backward, Clip, Forward, Operation, Receive, Reduce, Send
from ipu_lm.program.program import Program


class ProgramError(ValueError):
    """A fault in a schedule, which no setting should be able to cause."""


class _Collective(NamedTuple):
    """A meeting that ends only when all of `devices` are waiting in it."""

    name: str
    devices: tuple[int, ...]

    def __str__(self) -> str:
        return self.name


def linearise(program: Program) -> Iterator[Operation]:
    """Merge the devices' operations into an order that one process can run, with a single Clip.

    Devices take turns, as they would overlap in reality. No operation disables another, so if this
    order deadlocks, which raises ProgramError, then every order does.
    """
    queues = [deque(_with_collectives(program, device)) for device in range(len(program.devices))]
    posted: Counter[tuple[int, Receive]] = Counter()
    while any(queues):
        left = sum(map(len, queues))
        for device, queue in enumerate(queues):
            if not queue or isinstance(head := queue[0], _Collective):
                continue
            if isinstance(head, Send):
                posted[head.peer, Receive(head.block, head.payload, device, head.micro_batch)] += 1
            elif isinstance(head, Receive):
                if not posted[device, head]:
                    continue
                posted[device, head] -= 1
            queue.popleft()
            yield head
        for queue in queues:
            if queue and isinstance(meeting := queue[0], _Collective):
                members = [queues[device] for device in meeting.devices]
                if all(member and member[0] == meeting for member in members):
                    for member in members:
                        member.popleft()
                    if meeting.name == "Clip":
                        yield Clip()
        if left == sum(map(len, queues)):
            waits = (f"device {i} waits in {queue[0]}" for i, queue in enumerate(queues) if queue)
            raise ProgramError(f"deadlock: {'; '.join(waits)}")


def _with_collectives(program: Program, device: int) -> Iterator[Operation | _Collective]:
    for operation in program.operations(device):
        if isinstance(operation, Clip):
            yield _Collective("Clip", tuple(range(len(program.devices))))
            continue
        yield operation
        if isinstance(operation, Reduce):
            for devices, names in program.shared_updates(operation.block).items():
                yield _Collective(f"Reduce of {', '.join(names)}", devices)


def most_in_flight(program: Program) -> list[int]:
    """For each block, the most micro-batches that it has run forward and not yet backward."""
    held, most = [0] * len(program.blocks), [0] * len(program.blocks)
    for operation in linearise(program):
        if isinstance(operation, (Forward, Backward)):
            block = operation.block
            held[block] += 1 if isinstance(operation, Forward) else -1
            most[block] = max(most[block], held[block])
    return most


@dataclass(frozen=True)
class Span:
    """A stretch of a simulated step in which a block works on a micro-batch."""

    kind: str  # forward, recompute or backward
    device: int
    block: int
    micro_batch: int
    start: int
    end: int


def simulate(program: Program, costs: GraphCosts, micro_batches: int) -> list[Span]:
    """Time the first `micro_batches` alone, if costs were times and transfers were free."""
    free = [0] * len(program.devices)  # when each device ends its last span
    ready = [0] * micro_batches  # when each micro-batch does
    spans = []
    for operation in linearise(program):
        if not isinstance(operation, (Forward, Backward)):
            continue
        micro_batch, block = operation.micro_batch, program.blocks[operation.block]
        if micro_batch is None or micro_batch >= micro_batches:
            continue
        if isinstance(operation, Forward):
            parts = {"forward": max(1, costs.work(block.stages))}
        else:
            work = max(1, costs.work(program.differentiated(block.stages)))
            parts = {"recompute": work} if operation.recompute else {}
            parts["backward"] = BACKWARD_COST * work
        for kind, time in parts.items():
            start = max(free[block.device], ready[micro_batch])
            free[block.device] = ready[micro_batch] = start + time
            spans.append(
                Span(kind, block.device, operation.block, micro_batch, start, start + time)
            )
    return spans


def idle_share(spans: list[Span]) -> float:
    """The share of all devices' time in which they wait."""
    devices = len({span.device for span in spans})
    busy = sum(span.end - span.start for span in spans)
    return 1 - busy / (devices * max(span.end for span in spans))
