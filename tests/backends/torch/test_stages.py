"""Stages that behave as ordinary modules do, against plain torch."""

from collections import Counter

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests import support
from tests.backends.torch.stages import WIDTH, around, tuple_graph
from tests.support import assert_same_tensors, random_rows

EXECUTIONS = [
    {},
    {"layers_per_phase": 1},
    {"offload": "disk", "data_parallel": 2},
    {"layers_per_ipu": 1},
    {"pipeline_stages": 4, "pipeline_order": "afab", "recompute": True},
]
on_every_schedule = pytest.mark.parametrize("execution", EXECUTIONS, ids=str)


def assert_plain_gradients(graph, execution):
    rows = random_rows(graph, 5)
    expected = support.unsplit_gradients(graph, rows)
    assert_same_tensors(support.gradients(graph, rows, **execution), expected)


@on_every_schedule
def test_tuples_pass_between_stages(execution):
    assert_plain_gradients(tuple_graph(), execution)


@on_every_schedule
def test_tuples_pass_between_stages_in_inference(execution):
    graph = tuple_graph()
    rows = random_rows(graph, 5)
    with support.make_session(graph, optimizer=None, **execution) as session:
        found = torch.tensor(session.run(rows)["loss"])
    torch.testing.assert_close(found, support.unsplit_outputs(graph, rows)["loss"])


class Layer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.linear, self.function = nn.Linear(WIDTH, WIDTH), function

    def forward(self, hidden):
        return self.function(self.linear, hidden)


HABITS = {
    "input changed in place": lambda linear, hidden: linear(hidden.mul_(2).relu_()),
    "checkpoint": lambda linear, hidden: checkpoint(linear, hidden, use_reentrant=False),
    "reentrant checkpoint": lambda linear, hidden: checkpoint(linear, hidden, use_reentrant=True),
}


@on_every_schedule
@pytest.mark.parametrize("habit", HABITS)
def test_a_stage_gives_plain_torchs_gradients(habit, execution):
    assert_plain_gradients(around(Layer(HABITS[habit]), Layer(HABITS[habit])), execution)


@pytest.mark.parametrize("execution", [*EXECUTIONS, {"layers_per_ipu": (2, 1), "recompute": True}])
def test_frozen_leading_stages_run_once_and_never_backward(execution):
    runs = Counter()

    def counted(linear, hidden):
        result = linear(hidden)
        runs[linear.weight.requires_grad, result.requires_grad] += 1
        return result

    graph = around(*(Layer(counted) for _ in range(3)))
    for stage in graph.stages[:2]:
        stage.requires_grad_(False)
    rows = random_rows(graph, 6)
    expected = support.unsplit_gradients(graph, rows)
    session = support.make_session(graph, optimizer=support.KEEPS_GRADIENTS, rows=6, **execution)
    runs.clear()
    assert_same_tensors(support.step_gradients(session, rows), expected)
    assert (runs[False, False], runs[False, True]) == (3, 0)  # once for each micro-batch
