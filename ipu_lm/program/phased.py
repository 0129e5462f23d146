"""The phased schedule: one device runs a few stages at a time over all of a step's rows."""

from __future__ import annotations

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


def phased_instructions(phases: int, training: bool) -> tuple[Instruction, ...]:
    if not training:
        return tuple(_forward_pass(phases))
    return (*_forward_pass(phases - 1), *_backward_pass(phases), Clip(), *_update_pass(phases))


def _forward_pass(phases: int) -> Iterator[Instruction]:
    for phase in range(phases):
        yield Load(phase, ("weights",))
        yield Repeat((Forward(phase, keep=False),))
        yield Store(phase, ())


def _backward_pass(phases: int) -> Iterator[Instruction]:
    for phase in reversed(range(phases)):
        yield Load(phase, ("weights", "gradients"))
        if phase == phases - 1:
            # The last phase turns round at once, so a single phase recomputes nothing.
            yield Repeat((Forward(phase, keep=True), Backward(phase, recompute=False)))
        else:
            yield Repeat((Backward(phase, recompute=True),))
        yield Reduce(phase)
        yield Store(phase, ("gradients",))


def _update_pass(phases: int) -> Iterator[Instruction]:
    """A pass of its own, since clipping needs every gradient first."""
    for phase in range(phases):
        yield Load(phase, ("weights", "gradients", "moments"))
        yield Update(phase)
        yield Store(phase, ("weights", "moments"))
