import itertools

import pytest

from ipu_lm.program.instructions import Backward, Forward, Update
from ipu_lm.program.program import Batch, Block, Layout, Program
from ipu_lm.program.replay import most_in_flight
from ipu_lm.program.schedules import schedule
from tests.program.planning import ipus, planned
from tests.support import ADAMW, small_graph, tied_graph


def pipeline(order, depth, micro_batches):
    blocks = tuple(Block("", range(i, i + 1), i, (f"{i}",), (f"{i}",)) for i in range(depth))
    layout = Layout(blocks, Batch(1, micro_batches), ADAMW, order=order)
    return Program(**vars(layout), devices=schedule(layout))


def passes(instructions):
    """Micro-batches forward as digits and backward as letters."""
    return "".join(
        str(step.micro_batch) if isinstance(step, Forward) else "abcdefghij"[step.micro_batch]
        for step in instructions
        if isinstance(step, (Forward, Backward))
    )


@pytest.mark.parametrize(
    ("order", "expected"),
    [
        ("1f1b", ["012a3b4c5def", "01a2b3c4d5ef", "0a1b2c3d4e5f"]),
        ("afab", ["012345abcdef"] * 3),
        ("lockstep", ["01234a5bcdef", "012a3b4c5def", "0a1b2c3d4e5f"]),
    ],
)
def test_orders(order, expected):
    devices = pipeline(order, 3, 6).devices
    assert [passes(instructions) for instructions in devices] == expected


@pytest.mark.parametrize("order", ["1f1b", "afab", "lockstep"])
def test_in_flight_is_what_the_instructions_hold(order):
    for blocks, micro_batches in itertools.product(range(1, 6), range(1, 11)):
        program = pipeline(order, blocks, micro_batches)
        for block, steps in enumerate(program.devices):
            held = itertools.accumulate(1 if step.isdigit() else -1 for step in passes(steps))
            assert program.ticks.in_flight(block) == most_in_flight(program)[block] == max(held)


@pytest.mark.parametrize(("order", "expected"), [("1f1b", [True, False]), ("afab", [True, True])])
def test_a_block_that_turns_round_at_once_does_not_recompute(order, expected):
    program = planned(small_graph(), layers_per_ipu=(1, 2), pipeline_order=order, recompute=True)
    recomputes = [
        {step.recompute for step in steps if isinstance(step, Backward)}
        for steps in program.devices
    ]
    assert recomputes == [{value} for value in expected]


def test_inference_keeps_nothing_and_updates_nothing():
    program = planned(small_graph(), layers_per_ipu=1, optimizer=None)
    steps = [step for device in program.devices for step in device]
    kinds = {type(step).__name__ for step in steps}
    assert kinds == {"Load", "Receive", "Forward", "Send", "Store"}
    assert not any(step.keep for step in steps if isinstance(step, Forward))


def test_tied_weights_are_reduced_between_the_first_and_the_last_device():
    program = planned(tied_graph(), layers_per_ipu=1)
    tie = {(0, 2): ("embeddings.word.weight",)}
    assert [program.shared_updates(block) for block in range(3)] == [tie, {}, tie]


def test_on_poptorch_a_tied_head_returns_to_the_first_ipu():
    """Graphcore's pre-training: four IPUs, five stages, and so nine micro-batches at least."""
    program = planned(tied_graph(), ipus("poptorch", 4), layers_per_ipu=(0, 1, 1, 1), rows=2)
    assert [block.device for block in program.blocks] == [0, 1, 2, 3, 0]
    assert program.blocks[-1].name == "head"
    assert program.batch.micro_batches == 9
    assert not any(program.shared_updates(block) for block in range(5))


def test_poptorch_inference_has_a_micro_batch_for_each_block():
    program = planned(small_graph(), ipus("poptorch", 4), layers_per_ipu=1, rows=1, optimizer=None)
    assert program.batch.micro_batches == 3


@pytest.mark.parametrize("split", ["layers_per_phase", "layers_per_ipu"])
def test_nothing_flows_back_into_frozen_leading_blocks(split):
    graph = small_graph().requires_grad_(False)
    graph.layer1.requires_grad_(True)
    program = planned(graph, **{split: 1})
    (trained,) = (index for index, block in enumerate(program.blocks) if block.updates)
    steps = [step for device in range(program.depth) for step in program.operations(device)]
    reached = {step.block for step in steps if isinstance(step, Backward)}
    assert reached == set(range(trained, len(program.blocks))) and trained > 0
    assert [step.block for step in steps if isinstance(step, Update)] == [trained]
