"""When each block would run, if its time were its cost and transfers were free."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass

from ipu_lm.program.costs import GraphCosts
from ipu_lm.program.instructions import Backward, Forward
from ipu_lm.program.layout import BACKWARD_COST
from ipu_lm.program.program import Program


@dataclass(frozen=True)
class Span:
    kind: str  # forward, recompute or backward
    device: int
    block: int
    micro_batch: int
    start: int
    end: int


def simulate(program: Program, costs: GraphCosts, micro_batches: int) -> list[Span]:
    """The first `micro_batches` of a checked program, as if the step had no others."""
    work = [max(1, costs.work(block.stages)) for block in program.blocks]
    queues = [
        deque(
            (operation, operation.micro_batch)
            for operation in program.operations(device)
            if isinstance(operation, (Forward, Backward))
            and operation.micro_batch is not None
            and operation.micro_batch < micro_batches
        )
        for device in range(len(program.devices))
    ]
    free = [0] * len(queues)
    ended: dict[tuple[str, int, int], int] = {}
    spans = []
    while any(queues):
        for device, queue in enumerate(queues):
            while queue:
                operation, micro_batch = queue[0]
                block = operation.block
                kind, source = _kind_and_source(operation)
                has_source = 0 <= source < len(work)
                if has_source and (kind, source, micro_batch) not in ended:
                    break
                start = max(free[device], ended[kind, source, micro_batch] if has_source else 0)
                for part, passes in _parts(operation):
                    end = start + passes * work[block]
                    spans.append(Span(part, device, block, micro_batch, start, end))
                    start = end
                free[device] = ended[kind, block, micro_batch] = start
                queue.popleft()
    return spans


def idle_share(spans: list[Span]) -> float:
    """The share of all devices' time in which they wait."""
    devices = len({span.device for span in spans})
    busy = sum(span.end - span.start for span in spans)
    return 1 - busy / (devices * max(span.end for span in spans))


def _kind_and_source(operation: Forward | Backward) -> tuple[str, int]:
    if isinstance(operation, Forward):
        return "forward", operation.block - 1
    return "backward", operation.block + 1


def _parts(operation: Forward | Backward) -> list[tuple[str, int]]:
    if isinstance(operation, Forward):
        return [("forward", 1)]
    return [("recompute", 1)] * operation.recompute + [("backward", BACKWARD_COST)]
