"""The interleaved and zero-bubble orders: what they save, and that they learn what torch does."""

import itertools
from collections import deque

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ipu_lm.backends.torch.deferral import deferring
from ipu_lm.backends.torch.interpreter import StepInterpreter
from ipu_lm.program.instructions import Backward, Forward, Receive, Send, WeightGradients
from ipu_lm.program.program import Batch, Block, Layout, Program
from ipu_lm.program.replay import linearise, most_in_flight, transfer_order
from ipu_lm.program.schedules import schedule
from ipu_lm.program.target import Target
from tests import support
from tests.backends.torch.stages import WIDTH, around, encoder_decoder, tuple_graph
from tests.program.planning import BASE, described, planned, squad_graph
from tests.program.test_plan import equal_stages
from tests.support import ADAMW, assert_same_tensors, random_rows, small_graph, tied_graph

orders = pytest.mark.parametrize("order", ["interleaved", "zero_bubble"])


def pipeline(order, depth, micro_batches, laps=1, first_trained=0):
    blocks = tuple(
        Block("", range(i, i + 1), i % depth, (f"{i}",), (f"{i}",)) for i in range(depth * laps)
    )
    layout = Layout(blocks, Batch(1, micro_batches), ADAMW, first_trained, order=order)
    return Program(**vars(layout), devices=schedule(layout))


def test_zero_bubble_is_the_papers_first_schedule():
    letters = {Forward: "F", Backward: "B", WeightGradients: "W"}
    written = [
        " ".join(f"{letters[type(s)]}{s.micro_batch}" for s in steps if type(s) in letters)
        for steps in pipeline("zero_bubble", 3, 4).devices
    ]
    assert written == [
        "F0 F1 F2 B0 F3 B1 B2 B3",
        "F0 F1 B0 F2 B1 W0 F3 B2 W1 B3 W2 W3",
        "F0 B0 F1 B1 F2 B2 W0 F3 B3 W1 W2 W3",
    ]


@pytest.mark.parametrize(
    ("order", "laps"),
    [("1f1b", 1), ("afab", 1), ("zero_bubble", 1), ("interleaved", 2), ("interleaved", 3)],
)
def test_any_size_ends_holds_what_was_foreseen_and_orders_its_transfers(order, laps):
    for depth, micro_batches in itertools.product((2, 3, 4), (1, 2, 3, 5, 8, 13)):
        program = pipeline(order, depth, micro_batches, laps)
        foreseen = [program.ticks.in_flight(block) for block in range(depth * laps)]
        assert most_in_flight(program) == foreseen
        program = pipeline(order, depth, micro_batches, laps, first_trained=micro_batches % depth)
        transfers = transfer_order(program)
        assert len(transfers) == sum(isinstance(each, Send) for each in linearise(program))
        for device in range(depth):
            own, started = deque(s for d, s in transfers if device in (d, s.peer)), set()
            for step in program.operations(device):
                if isinstance(step, Send):
                    while (earlier := own.popleft()) != step:
                        assert earlier.peer == device
                        started.add(earlier)
                elif isinstance(step, Receive):
                    while Send(step.block, step.payload, device, step.micro_batch) not in started:
                        assert own[0].peer == device
                        started.add(own.popleft())
            assert not own


@pytest.mark.parametrize("devices", [4, 8])
def test_idle_time_and_activations_beside_1f1b(devices):
    graph = equal_stages(*(f"stage{index}" for index in range(2 * devices)))
    split = {"rows": 8 * devices, "pipeline_stages": devices, "recompute": False}
    plain, interleaved, zero_bubble = plans = [
        described(graph, Target(devices=devices), pipeline_order=order, **split)
        for order in ("1f1b", "interleaved", "zero_bubble")
    ]
    assert plain.program.batch.micro_batches == 2 * devices
    idle = [plan.idle_share / (1 - plan.idle_share) for plan in plans]  # All do the same work.
    assert idle == pytest.approx([(devices - 1) / (2 * devices) / by for by in (1, 2, 3)])
    assert len(interleaved.program.blocks) == 2 * devices
    assert max(most_in_flight(zero_bubble.program)) == max(most_in_flight(plain.program))


def test_zero_bubble_needs_no_more_room_for_berts_activations():
    def peak(order):
        split = {"layers_per_ipu": 3, "pipeline_order": order, "rows": 32}
        plan = described(squad_graph(BASE), Target(devices=4), **split)
        return max(usage.kinds["activations"] for usage in plan.memory)

    assert peak("zero_bubble") == pytest.approx(peak("1f1b"), rel=0.02)


@pytest.mark.parametrize(
    ("split", "layers"),
    [
        ({"layers_per_ipu": (3, 4)}, [2, 2, 1, 2]),
        ({"layers_per_ipu": (1, 2, 4)}, [0, 1, 2, 1, 1, 2]),
        ({"layers_per_ipu": (4, 3), "blocks_per_device": 3}, [2, 1, 1, 1, 1, 1]),
    ],
)
def test_interleaving_deals_out_each_devices_layers(split, layers):
    program = planned(small_graph(layers=7), pipeline_order="interleaved", **split)
    assert [block.layers for block in program.blocks] == layers
    assert program.layer_counts() == split["layers_per_ipu"]
    assert [b.device for b in program.blocks] == [i % program.depth for i in range(len(layers))]


def partly_frozen():
    graph = small_graph(layers=5)
    for stage in graph.embeddings, graph.layer0, graph.layer3:
        stage.requires_grad_(False)
    return graph


CASES = {
    "uneven": (lambda: small_graph(5), {"layers_per_ipu": (1, 3, 1), "micro_batch_size": 1}),
    "tied": (tied_graph, {"layers_per_ipu": (2, 1), "recompute": True, "data_parallel": 2}),
    "shared": (lambda: tied_graph(share_layers=True), {"layers_per_ipu": (1, 2)}),
    "frozen": (partly_frozen, {"layers_per_ipu": (1, 2, 2)}),
    "tuples": (tuple_graph, {"pipeline_stages": 2}),
    "encoder-decoder": (encoder_decoder, {"pipeline_stages": 3, "recompute": True}),
}


@orders
@pytest.mark.parametrize("case", CASES)
def test_several_updates_give_the_unsplit_weights(case, order):
    make_graph, split = CASES[case]
    graph = make_graph()
    steps = support.random_steps(graph)
    weights, _, norms = support.train_unsplit(graph, steps)
    state, outputs = support.train(graph, steps, pipeline_order=order, **split)
    assert_same_tensors(state.weights, weights)
    assert [step["grad_norm"] for step in outputs] == pytest.approx(norms, rel=1e-4)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_an_encoders_products_really_wait(precision, monkeypatch):
    deferred, add = [], StepInterpreter._weight_gradients

    def counted(interpreter, work):
        deferred.append(len(interpreter._deferred[work.block, work.micro_batch]))
        add(interpreter, work)

    monkeypatch.setattr(StepInterpreter, "_weight_gradients", counted)
    graph, target = small_graph(dropout=0.2), Target(precision=precision)
    split, plain = (
        support.gradients(
            graph, random_rows(graph, 7), target, layers_per_ipu=(1, 2), pipeline_order=order
        )
        for order in ("zero_bubble", "1f1b")
    )
    assert len(deferred) == 4 and min(deferred) >= 2 * 4  # Each layer has four matrices.
    assert_same_tensors(split, plain, atol=1e-6 if precision == "float32" else 0.01)


class Awkward(nn.Module):
    """Calls torch's own functions, which no kernel replaces, in one of several ways."""

    def __init__(self, way):
        super().__init__()
        self.way, self.bias = way, nn.Parameter(torch.randn(WIDTH))
        self.weight = nn.Parameter(torch.randn(WIDTH, WIDTH) / 3)

    def linear(self, hidden):
        return nn.functional.linear(hidden, self.weight, self.bias)

    def forward(self, hidden):
        if self.way == "in place and twice":
            return self.linear(self.linear(hidden).relu_()) + hidden @ self.weight
        if self.way == "addmm":
            return torch.addmm(self.bias, hidden.flatten(0, 1), self.weight).view_as(hidden)
        if self.way == "computed weight":
            return nn.functional.linear(hidden, self.weight.tanh())
        if self.way == "checkpointed":
            return checkpoint(lambda x: self.linear(x).tanh(), hidden, use_reentrant=False)
        energy = self.linear(hidden).tanh().sum()
        return torch.autograd.grad(energy, hidden, create_graph=True)[0]


@pytest.mark.parametrize(
    ("way", "products"),
    [
        ("in place and twice", 2),
        ("addmm", 1),
        ("computed weight", 0),
        ("checkpointed", 0),
        ("own gradient", 1),
    ],
)
def test_plain_torch_is_split_where_it_can_be_and_always_right(way, products):
    torch.manual_seed(0)
    stage, hidden, jobs = Awkward(way), torch.randn(2, 5, WIDTH, requires_grad=True), []
    tensors = hidden, stage.weight, stage.bias
    expected = torch.autograd.grad(stage(hidden).square().sum(), tensors, allow_unused=True)
    with deferring(jobs):
        loss = stage(hidden).square().sum()
    loss.backward()
    assert len(jobs) == products
    with torch.no_grad():
        for job in jobs:
            job()
    torch.testing.assert_close([tensor.grad for tensor in tensors], expected)


def test_such_stages_train_in_a_pipeline():
    graph = around(Awkward("in place and twice"), Awkward("addmm"), Awkward("checkpointed"))
    rows, split = random_rows(graph, 7), {"layers_per_ipu": (0, 2, 1), "recompute": True}
    actual = support.gradients(graph, rows, pipeline_order="zero_bubble", **split)
    assert_same_tensors(actual, support.unsplit_gradients(graph, rows))
