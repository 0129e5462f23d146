"""Simulates a Program's devices together, to find deadlocks, a serial order and a timeline."""

from __future__ import annotations

from collections import Counter, deque
from dataclasses import dataclass
from typing import Callable, Iterator, NamedTuple, Sequence

from ipu_lm.program.costs import BACKWARD_COST, GraphCosts
from ipu_lm.program.instructions import (
    Backward,
    Clip,
    Forward,
    Operation,
    Payload,
    Receive,
    Reduce,
    Send,
    WeightGradients,
)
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
    """Yield a device's operations, with the collectives in which it waits for others.

    Devices that share weights meet after their last Reduce, whichever blocks hold those.
    """
    reduces = [each for each in program.devices[device] if isinstance(each, Reduce)]
    for operation in program.operations(device):
        if isinstance(operation, Clip):
            yield _Collective("Clip", tuple(range(len(program.devices))))
            continue
        yield operation
        if reduces and operation is reduces[-1]:
            for devices, names in program.shared_updates(device).items():
                yield _Collective(f"Reduce of {', '.join(names)}", devices)


def most_in_flight(program: Program) -> list[int]:
    """For each block, the most micro-batches that it has begun and not finished."""
    held, most = [0] * len(program.blocks), [0] * len(program.blocks)
    for operation in linearise(program):
        if isinstance(operation, Forward):
            held[operation.block] += 1
            most[operation.block] = max(most[operation.block], held[operation.block])
        elif isinstance(operation, (Backward, WeightGradients)):
            held[operation.block] -= not getattr(operation, "defer", False)
    return most


class PassTimes(NamedTuple):
    """How long a block takes over one micro-batch."""

    forward: float
    recompute: float
    backward: float  # all of it
    weights: float  # the part of `backward` that can be deferred


def nominal_times(program: Program, costs: GraphCosts) -> list[PassTimes]:
    """Each block's work as its time. A stage with matrices spends half of its backward on them."""
    times = []
    for block in program.blocks:
        trained = program.differentiated(block.stages)
        work, stages = max(1, costs.work(trained)), [costs.stages[i] for i in trained]
        backward = max(BACKWARD_COST, costs.backward_work(trained))
        weights = sum(cost.backward_work - cost.work for cost in stages if cost.weight_flops)
        times.append(PassTimes(max(1, costs.work(block.stages)), work, backward, weights))
    return times


@dataclass(frozen=True)
class Span:
    """A stretch of a simulated step in which a block works on a micro-batch."""

    kind: str  # forward, recompute, backward or weights
    device: int
    block: int
    micro_batch: int
    start: float
    end: float


def simulate(
    program: Program,
    times: Sequence[PassTimes],
    micro_batches: int | None = None,
    transfer: Callable[[Receive], float] = lambda receive: 0,
) -> list[Span]:
    """Time the passes of a step, or of its first `micro_batches` alone."""
    count = micro_batches or program.batch.micro_batches
    free: list[float] = [0] * len(program.devices)  # when each device ends its last span
    ready: list[float] = [0] * count  # when each micro-batch can go on
    spans = []
    for operation in linearise(program):
        if not isinstance(operation, (Receive, Forward, Backward, WeightGradients)):
            continue
        micro_batch, block = operation.micro_batch, operation.block
        if micro_batch is None or micro_batch >= count:
            continue
        if isinstance(operation, Receive):
            ready[micro_batch] += transfer(operation)
            continue
        device = program.blocks[block].device
        for kind, time in _parts(operation, times[block]).items():
            start = free[device] if kind == "weights" else max(free[device], ready[micro_batch])
            free[device] = start + time
            if kind != "weights":  # Nothing waits for those.
                ready[micro_batch] = free[device]
            spans.append(Span(kind, device, block, micro_batch, start, free[device]))
    return spans


def _parts(work: Forward | Backward | WeightGradients, times: PassTimes) -> dict[str, float]:
    if isinstance(work, Forward):
        return {"forward": times.forward}
    if isinstance(work, WeightGradients):
        return {"weights": times.weights}
    again = {"recompute": times.recompute} if work.recompute else {}
    return {**again, "backward": times.backward - work.defer * times.weights}


def transfer_order(program: Program) -> list[tuple[int, Send]]:
    """Every Send with its device, in the order that they come when all layers take equally long.

    All that a Send depends on is before it. So if every device starts its sends and receives in
    this order, none can deadlock, even where each call waits for its other end.
    """
    sizes = (max(1, block.layers) for block in program.blocks)
    times = [PassTimes(size, size, BACKWARD_COST * size, size) for size in sizes]
    sends = []
    for span in sorted(simulate(program, times), key=lambda span: span.end):
        block = span.block + {"forward": 1, "backward": -1}.get(span.kind, 0)
        exists = block < len(times) if span.kind == "forward" else program.runs_backward(block)
        if exists and (peer := program.blocks[block].device) != span.device:
            payload: Payload = "activations" if span.kind == "forward" else "gradients"
            sends.append((span.device, Send(block, payload, peer, span.micro_batch)))
    return sends


def idle_share(spans: list[Span]) -> float:
    """The share of all devices' time in which they wait."""
    devices = len({span.device for span in spans})
    busy = sum(span.end - span.start for span in spans)
    return 1 - busy / (devices * max(span.end for span in spans))
