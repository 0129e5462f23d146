"""Turns a Layout into each device's instructions.

A schedule gives only the compute steps of full training, in each device's order. Three passes that
all schedules share then drop the dead work, add loads and stores, and add sends and receives.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections import defaultdict
from typing import Callable, Iterable, Iterator, Sequence

from ipu_lm.program.instructions import (
    Backward,
    Clip,
    Forward,
    Instruction,
    Kind,
    Load,
    Payload,
    Receive,
    Reduce,
    Repeat,
    Send,
    Store,
    Update,
    WeightGradients,
)
from ipu_lm.program.program import Layout

Steps = Iterable[Instruction]


def schedule(layout: Layout) -> tuple[tuple[Instruction, ...], ...]:
    """Write out the instructions for each device of one replica."""
    devices = []
    for device in range(layout.depth):
        steps = _pipelined(layout, device) if layout.order else _phased(layout)
        steps = _drop_dead_work(layout, steps)
        steps = _add_loads_and_stores(layout, steps)
        devices.append(tuple(_add_transfers(layout, steps)))
    return tuple(devices)


def _phased(layout: Layout) -> Steps:
    """One device runs a few stages at a time over all of a step's rows."""
    *earlier, last = phases = range(len(layout.blocks))
    for phase in earlier:
        yield Repeat((Forward(phase, keep=False),))
    yield Repeat((Forward(last, keep=True), Backward(last, recompute=False)))
    yield Reduce(last)
    for phase in reversed(earlier):
        yield Repeat((Backward(phase, recompute=True),))
        yield Reduce(phase)
    # The updates are a pass of their own, since clipping needs every gradient first.
    yield Clip()
    yield from map(Update, phases)


def _pipelined(layout: Layout, device: int) -> Steps:
    """Blocks stay on their devices, and micro-batches flow through them; see `PipelineOrder`."""
    blocks, ticks = layout.stages_on(device), layout.ticks
    timed: list[tuple[int, Instruction]] = []
    for block in blocks:
        again, defer = layout.recomputes(block), layout.defers(block)
        each = range(layout.batch.micro_batches)
        timed += [(ticks.forward(block, i), Forward(block, not again, i)) for i in each]
        timed += [(ticks.backward(block, i), Backward(block, again, i, defer)) for i in each]
        if defer:
            timed += [(ticks.weight_gradients(block, i), WeightGradients(block, i)) for i in each]
    yield from (work for _, work in sorted(timed, key=lambda pair: pair[0]))
    yield from map(Reduce, blocks)
    yield Clip()
    yield from map(Update, blocks)


def _drop_dead_work(layout: Layout, steps: Steps) -> Steps:
    """Drop the backward passes and updates that no trainable weight needs."""

    def if_needed(step: Instruction) -> Steps:
        if isinstance(step, Clip):
            return [step] if layout.training else []
        if isinstance(step, Update):
            return [step] if layout.training and layout.blocks[step.block].updates else []
        if layout.runs_backward(step.block):
            return [step]
        return [dataclasses.replace(step, keep=False)] if isinstance(step, Forward) else []

    return _rewritten(steps, if_needed)


def _add_loads_and_stores(layout: Layout, steps: Steps) -> Steps:
    """Add each block's Load and Store.

    A pipeline's blocks stay loaded for the whole step, and a phase only until the next runs.
    """
    if layout.order:
        yield from _keeping_loaded(list(steps))
        return
    for _, visit in itertools.groupby(steps, lambda step: isinstance(step, Clip) or (step.block,)):
        yield from _keeping_loaded(list(visit))


def _keeping_loaded(steps: Sequence[Instruction]) -> Steps:
    """Load each block before its first step, and store what has changed after its last."""
    last_steps = {step.block: step for step in steps if not isinstance(step, Clip)}
    changed: dict[int, tuple[Kind, ...]] = {}
    for step in steps:
        if isinstance(step, (Reduce, Update)):
            is_update = isinstance(step, Update)
            changed[step.block] = ("weights", "moments") if is_update else ("gradients",)
    loaded: dict[int, list[Kind]] = defaultdict(list)
    for step in steps:
        if isinstance(step, Clip):
            yield step
            continue
        needed: list[Kind] = ["weights", "gradients"] if step.block in changed else ["weights"]
        if isinstance(step, Update):
            needed.append("moments")
        if missing := tuple(kind for kind in needed if kind not in loaded[step.block]):
            loaded[step.block] += missing
            yield Load(step.block, missing)
        yield step
        if step is last_steps[step.block]:
            yield Store(step.block, changed.get(step.block, ()))


def _add_transfers(layout: Layout, steps: Steps) -> Steps:
    """Receive a step's input just before it, and send its result just after it."""
    devices = {index: block.device for index, block in enumerate(layout.blocks)}
    trained = {index: device for index, device in devices.items() if layout.runs_backward(index)}

    def with_transfers(step: Instruction) -> Steps:
        if not isinstance(step, (Forward, Backward)):
            yield step
            return
        is_forward = isinstance(step, Forward)
        payload: Payload = "activations" if is_forward else "gradients"
        direction, places = (1, devices) if is_forward else (-1, trained)
        source, consumer, here = step.block - direction, step.block + direction, places[step.block]
        if places.get(source, here) != here:
            yield Receive(step.block, payload, places[source], step.micro_batch)
        yield step
        if places.get(consumer, here) != here:
            yield Send(consumer, payload, places[consumer], step.micro_batch)

    return _rewritten(steps, with_transfers)


def _rewritten(steps: Steps, rewrite: Callable[[Instruction], Steps]) -> Iterator[Instruction]:
    """Replace each step, also inside a Repeat, with any number of others."""
    for step in steps:
        if not isinstance(step, Repeat):
            yield from rewrite(step)
        elif body := tuple(_rewritten(step.body, rewrite)):
            yield Repeat(body)  # type: ignore[arg-type]
