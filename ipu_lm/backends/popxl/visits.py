"""A device's instructions as visits to blocks, each from a Load to its Store."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Iterator

from ipu_lm.program.instructions import (
    Backward,
    Clip,
    Forward,
    Instruction,
    Load,
    Reduce,
    Repeat,
    Store,
    Update,
)
from ipu_lm.program.program import Program


@dataclass(frozen=True)
class Visit:
    """What happens to a block while it is on the device."""

    block: int
    forward: bool = False  # runs it on every micro-batch and passes the result on
    backward: bool = False  # runs it on every micro-batch, again if need be, and sums the gradients
    update: bool = False
    resumed: frozenset[str] = frozenset()  # parameters that an earlier visit gave a gradient


def visits(program: Program) -> Iterator[Visit | Clip]:
    (instructions,) = program.devices
    stored: set[str] = set()
    pending: list[Instruction] = []
    for instruction in instructions:
        if isinstance(instruction, Clip):
            yield instruction
        elif isinstance(instruction, Store):
            parameters = program.blocks[instruction.block].parameters
            yield _visit(instruction.block, pending, frozenset(stored.intersection(parameters)))
            stored.update(parameters if "gradients" in instruction.kinds else ())
            pending = []
        else:
            pending.append(instruction)


def _visit(block: int, instructions: list[Instruction], resumed: frozenset[str]) -> Visit:
    first, *rest = instructions
    if isinstance(first, Load) and first.block == block:
        if rest == [Repeat((Forward(block, keep=False),))]:
            return Visit(block, forward=True)
        if rest == [Repeat((Backward(block, recompute=True),)), Reduce(block)]:
            return Visit(block, backward=True, resumed=resumed)
        turn = Repeat((Forward(block, keep=True), Backward(block, recompute=False)))
        if rest == [turn, Reduce(block)]:
            return Visit(block, forward=True, backward=True, resumed=resumed)
        if rest == [Update(block)]:
            return Visit(block, update=True)
    raise ValueError(f"not a visit of the phased schedule: {instructions}")
