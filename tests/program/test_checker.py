"""Each test spoils a good program and expects the checker to say how."""

from dataclasses import replace

import pytest

from ipu_lm.program import planner
from ipu_lm.program.checker import ProgramError, check_program
from ipu_lm.program.instructions import (
    Backward,
    Clip,
    Forward,
    Load,
    Receive,
    Reduce,
    Repeat,
    Send,
    Store,
    Update,
    WeightGradients,
)
from tests.program.planning import ipus, planned
from tests.support import tied_graph

GRAPH = tied_graph(layers=2)
PIPELINE = planned(GRAPH, layers_per_ipu=1, rows=12)
PHASED = planned(GRAPH, layers_per_phase=1, rows=40)
INFERENCE = planned(GRAPH, layers_per_ipu=1, optimizer=None, rows=8)
ZERO_BUBBLE = planned(GRAPH, layers_per_ipu=1, pipeline_order="zero_bubble", rows=12)
PROGRAMS = {
    "zero_bubble": ZERO_BUBBLE,
    "interleaved": planned(GRAPH, layers_per_ipu=1, pipeline_order="interleaved", rows=12),
    "1f1b": PIPELINE,
    "afab": planned(GRAPH, layers_per_ipu=1, pipeline_order="afab", recompute=True, rows=8),
    "returning head": planned(GRAPH, ipus("poptorch", 2), layers_per_ipu=1),
    "inference": INFERENCE,
    "phased": PHASED,
}
ACTIVATIONS, GRADIENTS = Send(1, "activations", 1, 0), Send(0, "gradients", 0, 0)


def with_steps(program, device, steps):
    devices = list(program.devices)
    devices[device] = tuple(steps)
    return replace(program, devices=tuple(devices))


def swapped(program, device, old, *new):
    steps = list(program.devices[device])
    index = steps.index(old)
    return with_steps(program, device, [*steps[:index], *new, *steps[index + 1 :]])


def moved(program, device, step, before):
    return swapped(swapped(program, device, step), device, before, step, before)


def with_block(program, index, **changes):
    blocks = list(program.blocks)
    blocks[index] = replace(blocks[index], **changes)
    return replace(program, blocks=tuple(blocks))


@pytest.mark.parametrize("copies", [0, 2])
@pytest.mark.parametrize("name", PROGRAMS)
def test_any_instruction_dropped_or_doubled_is_caught(name, copies):
    program = PROGRAMS[name]
    check_program(program, GRAPH)
    for device, steps in enumerate(program.devices):
        for index, step in enumerate(steps):
            if copies and step == Store(getattr(step, "block", None), ()):
                continue  # Freeing nothing does no harm.
            spoiled = [*steps[:index], *[step] * copies, *steps[index + 1 :]]
            with pytest.raises(ProgramError):
                check_program(with_steps(program, device, spoiled), GRAPH)


FAULTS = {
    "deadlock: device 0 waits in Receive": moved(
        PIPELINE, 0, Receive(0, "gradients", 1, 0), before=ACTIVATIONS
    ),
    "a Send has no Receive": swapped(PIPELINE, 0, ACTIVATIONS, replace(ACTIVATIONS, peer=0)),
    # Device 1 waits in a collective for device 0, which waits for its last gradient.
    "device 1 waits in .*Reduce of embeddings.word.weight": moved(
        PIPELINE, 1, replace(GRADIENTS, micro_batch=2), before=Clip()
    ),
    "its activations are not here": moved(PIPELINE, 0, ACTIVATIONS, before=Forward(0, True, 0)),
    "its gradients are not here": moved(PIPELINE, 1, GRADIENTS, before=Backward(1, False, 0)),
    "comes before its Forward": moved(
        PIPELINE, 1, Backward(1, False, 0), before=Forward(1, True, 0)
    ),
    "its Forward has keep=False": swapped(PIPELINE, 0, Forward(0, True, 0), Forward(0, False, 0)),
    "no such micro-batch": swapped(PIPELINE, 0, Forward(0, True, 0), Forward(0, True, 3)),
    "not on this device": swapped(PIPELINE, 0, Forward(0, True, 0), Forward(1, True, 0)),
    "its weights are not loaded": swapped(PHASED, 0, Load(0, ("weights",)), Load(0, ("moments",))),
    "gradients still to add": moved(PIPELINE, 0, Reduce(0), before=Backward(0, False, 2)),
    "no Backward has deferred": moved(
        ZERO_BUBBLE, 1, WeightGradients(1, 0), before=Backward(1, False, 0, defer=True)
    ),
    "block 1 has gradients still": moved(ZERO_BUBBLE, 1, Reduce(1), before=WeightGradients(1, 2)),
    "comes before a Reduce": moved(PIPELINE, 0, Clip(), before=Reduce(0)),
    "comes before Clip": moved(PIPELINE, 0, Clip(), before=Store(0, ("weights", "moments"))),
    "changes to gradients are lost": swapped(PHASED, 0, Store(2, ("gradients",)), Store(2, ())),
    "changes to moments are lost": swapped(
        PHASED, 0, Store(1, ("weights", "moments")), Store(1, ("weights",))
    ),
    "kept activations still need": swapped(
        PHASED, 0, Repeat((Forward(0, keep=False),)), Repeat((Forward(0, keep=True),))
    ),
    "block 1 is never updated": swapped(PHASED, 0, Update(1)),
    "not each stage once": with_block(PHASED, 1, stages=range(1, 1)),
    "other parameters than": with_block(PHASED, 1, parameters=PHASED.blocks[2].parameters),
    "updates embeddings.word.weight 2 times": with_block(
        PHASED, 3, updates=PHASED.blocks[3].parameters
    ),
    "updates layer0.qkv.weight 0 times": with_block(PHASED, 1, updates=()),
    "doesn't train": replace(PIPELINE, optimizer=None),
    "misses a Forward": replace(INFERENCE, batch=replace(INFERENCE.batch, micro_batches=3)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_fault_is_named(fault):
    with pytest.raises(ProgramError, match=fault):
        check_program(FAULTS[fault], GRAPH)


def test_planning_runs_the_checker(monkeypatch):
    good = planner.schedule
    monkeypatch.setattr(planner, "schedule", lambda layout: (good(layout)[0][:-1],))
    with pytest.raises(ProgramError, match="never stored"):
        planned(GRAPH)
