"""The pipelined schedules: blocks stay on their devices and micro-batches flow through them.

An order is a clock that says at which tick each block runs each micro-batch, forward and backward.
For three blocks, with micro-batches 0 to 3 forward and a to d backward:

              1f1b                      afab
    block 0   0 . 1 . 2 a 3 b . c . d   0 1 2 3 . . . . a b c d
    block 1   . 0 . 1 a 2 b 3 c . d .   . 0 1 2 3 . . a b c d .
    block 2   . . 0 a 1 b 2 c 3 d . .   . . 0 1 2 3 a b c d . .

Ticks only sort a device's work, which starts as soon as its input is there. Every input is made at
an earlier tick, so nothing can deadlock, even where a device holds two blocks.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Iterator, Sequence

from ipu_lm.program.instructions import (
    Backward,
    Clip,
    Forward,
    Instruction,
    Load,
    Payload,
    Receive,
    Reduce,
    Send,
    Store,
    Update,
)


@dataclass(frozen=True)
class Clock:
    """`order` is `1f1b`, `afab`, or `lockstep`, which is how PopTorch runs a pipeline.

    In lockstep, each cycle moves every micro-batch on by one block, in both directions at once,
    and a block recomputes one layer at a time.
    """

    order: str
    blocks: int
    micro_batches: int

    def forward(self, block: int, micro_batch: int) -> int:
        if self.order == "1f1b":
            return block + 2 * micro_batch
        if self.order == "afab":
            return block + micro_batch
        return 2 * (block + micro_batch)

    def backward(self, block: int, micro_batch: int) -> int:
        last = self.blocks - 1
        turn = self.micro_batches - 1 if self.order == "afab" else 0
        way_back = self.forward(last - block, micro_batch)
        return self.forward(last, turn) + 1 + way_back

    def in_flight(self, block: int) -> int:
        """The most micro-batches that a block has run forward and not yet backward."""
        pace = self.forward(block, 1) - self.forward(block, 0)
        wait = self.backward(block, 0) - self.forward(block, 0)
        return min(self.micro_batches, wait // pace + 1)

    def gains_by_recomputing(self, block: int) -> bool:
        """Not if each Backward directly follows its Forward, unless it goes layer by layer."""
        if self.order == "lockstep":
            return self.blocks > 1
        return self.backward(block, 0) > self.forward(block, 0) + 1


def pipelined_instructions(
    placement: Sequence[int], clock: Clock, training: bool, recompute: bool
) -> tuple[tuple[Instruction, ...], ...]:
    """Each device's instructions, where `placement` gives the device of each block."""
    return tuple(
        tuple(_device_instructions(device, placement, clock, training, recompute))
        for device in range(max(placement) + 1)
    )


def _device_instructions(
    device: int, placement: Sequence[int], clock: Clock, training: bool, recompute: bool
) -> Iterator[Instruction]:
    blocks = [block for block, place in enumerate(placement) if place == device]
    timed: list[tuple[int, Forward | Backward]] = []
    for block in blocks:
        yield Load(block, ("weights", "gradients") if training else ("weights",))
        again = recompute and clock.gains_by_recomputing(block)
        for micro_batch in range(clock.micro_batches):
            forward = Forward(block, training and not again, micro_batch)
            timed.append((clock.forward(block, micro_batch), forward))
            if training:
                backward = Backward(block, again, micro_batch)
                timed.append((clock.backward(block, micro_batch), backward))
    for _, work in sorted(timed, key=lambda pair: pair[0]):
        yield from _with_transfers(work, placement)
    if training:
        yield from _update(blocks)
    else:
        yield from (Store(block, ()) for block in blocks)


def _with_transfers(work: Forward | Backward, placement: Sequence[int]) -> Iterator[Instruction]:
    direction = 1 if isinstance(work, Forward) else -1
    payload: Payload = "activations" if isinstance(work, Forward) else "gradients"
    source, consumer = work.block - direction, work.block + direction
    if 0 <= source < len(placement):
        yield Receive(work.block, payload, placement[source], work.micro_batch)
    yield work
    if 0 <= consumer < len(placement):
        yield Send(consumer, payload, placement[consumer], work.micro_batch)


def _update(blocks: Sequence[int]) -> Iterator[Instruction]:
    yield from (Reduce(block) for block in blocks)
    yield Clip()
    for block in blocks:
        yield Load(block, ("moments",))
        yield Update(block)
        yield Store(block, ("weights", "moments"))
