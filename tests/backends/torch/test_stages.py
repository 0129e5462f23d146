"""Stages that behave as ordinary modules do, against plain torch."""

from collections import Counter

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import graphs
from ipu_lm.program.target import Target
from tests import support
from tests.backends.torch.stages import WIDTH, Shuffle, around, tuple_graph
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


@on_every_schedule
def test_a_frozen_integer_parameter_keeps_its_values(execution):
    assert_plain_gradients(around(Shuffle(), Shuffle()), execution)


class Waves(nn.Module):
    """In half precision its frequencies would give other phases altogether."""

    def __init__(self):
        super().__init__()
        self.register_buffer("frequencies", torch.linspace(1000.3, 2000.7, WIDTH))
        self.register_buffer("mixing", torch.eye(WIDTH).roll(1, 0))
        self.norm = nn.BatchNorm1d(WIDTH).requires_grad_(False).eval()
        self.norm.running_mean.fill_(0.5)

    def forward(self, hidden):
        mixed = self.norm((hidden @ self.mixing).mT).mT
        return mixed + (self.frequencies * 3).sin()


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_float_buffers_keep_their_precision_and_a_frozen_norm_its_mode(precision):
    graph = around(Waves())
    rows = random_rows(graph, 5)
    graph(**{name: torch.tensor(rows[name]) for name in rows})["loss"].sum().backward()
    expected = {name: each.grad for name, each in graph.named_parameters() if each.requires_grad}
    found = support.gradients(graph, rows, Target(precision=precision), layers_per_ipu=(0, 1))
    assert_same_tensors(found, expected, atol=0.02, rtol=0.03)


def attend_with_wide_queries(linear, hidden):
    heads = hidden.unsqueeze(1)
    wide, ids = heads.float(), torch.ones(hidden.shape[:2], dtype=torch.int32)
    return graphs.packed_attention(wide, wide, linear(heads), ids).squeeze(1)


MIXED = {
    "attention": attend_with_wide_queries,
    "checkpoint": lambda linear, hidden: checkpoint(linear, hidden.float(), use_reentrant=False),
}


@pytest.mark.parametrize("place", MIXED)
def test_float32_meets_bfloat16_in_a_kernel_and_in_recomputation(place):
    graph = around(Layer(MIXED[place]))
    graph.middle0.register_buffer("frequencies", torch.ones(1))
    rows = random_rows(graph, 5)
    found = support.gradients(graph, rows, Target(precision="bfloat16"))
    assert_same_tensors(found, support.unsplit_gradients(graph, rows), atol=0.02, rtol=0.03)


def test_a_parameter_kept_in_float32_is_not_rounded():
    graph = around(Layer(lambda linear, hidden: linear(hidden) - 4096))
    graph.middle0.linear.bias.data.fill_(4097)  # bfloat16 has no such number
    graph.float32_parameters = frozenset({"middle0.linear.weight", "middle0.linear.bias"})
    rows = random_rows(graph, 5)
    found = support.gradients(graph, rows, Target(precision="bfloat16"))
    assert_same_tensors(found, support.unsplit_gradients(graph, rows), atol=0.02, rtol=0.03)
