"""What ordinary modules do gives torch's gradients, where PopTorch alone would not."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

from graphs import Graph, Stream
from ipu_lm.core.errors import UnsupportedStage
from ipu_lm.program.optimizer import Optimizer
from tests import support
from tests.backends.poptorch.targets import FLOAT16, FLOAT32

WIDTH = 4
ROWS = {"x": np.random.default_rng(0).normal(size=(7, WIDTH)).astype(np.float32)}


class Stage(nn.Module):
    """Calls `function(self, x)`, and has a layer and the given parts for it to use."""

    def __init__(self, function=lambda self, x: self.layer(x), **parts):
        super().__init__()
        self.function, self.layer = function, nn.Linear(WIDTH, WIDTH)
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


class Head(Stage):
    def forward(self, given, x):
        """Multiplying by the stream gives filler rows no loss."""
        return {"loss": (self.layer(self.function(self, given)) * x).square().sum(-1)}


def graph_of(*stages, last=lambda self, x: x):
    named = {f"stage{index}": stage for index, stage in enumerate(stages)}
    streams = {"x": Stream((WIDTH,), torch.float32)}, {"loss": Stream((), torch.float32)}
    return Graph({**named, "head": Head(last)}, *streams)


def assert_gradients_are_torchs(graph, **execution):
    actual = support.gradients(graph, ROWS, FLOAT32, **execution)
    graph(x=torch.as_tensor(ROWS["x"]))["loss"].sum().backward()
    trained = {name: t for name, t in graph.named_parameters() if t.requires_grad}
    expected = {n: torch.zeros_like(t) if t.grad is None else t.grad for n, t in trained.items()}
    support.assert_same_tensors(actual, expected)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def without_gradient(self, x):
    with torch.no_grad():
        fixed = self.layer(x)
    return fixed * x


def with_shared_buffer():
    first, second = Stage(lambda self, x: self.layer(x) * self.scale), nn.Module()
    for module in first, second:
        module.register_buffer("scale", getattr(first, "scale", torch.linspace(1, 2, WIDTH)))
    return Stage(lambda self, x: self.first(x) + self.second.scale, first=first, second=second)


def with_parametrized_weight():
    if not hasattr(parametrizations, "weight_norm"):
        pytest.skip("torch 2.0 has only the older form")
    return Stage(layer=parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH)))


STAGES = {
    "in place": lambda: Stage(lambda self, x: self.layer(x.mul_(2).relu_())),
    "no_grad": lambda: Stage(without_gradient),
    "checkpoint": lambda: Stage(lambda self, x: checkpoint(self.layer, x, use_reentrant=False)),
    "reentrant": lambda: Stage(lambda self, x: checkpoint(self.layer, x, use_reentrant=True)),
    "weight_norm": lambda: Stage(layer=nn.utils.weight_norm(nn.Linear(WIDTH, WIDTH))),
    "parametrized": with_parametrized_weight,
    "frozen batch norm": lambda: Stage(layer=nn.BatchNorm1d(WIDTH).eval().requires_grad_(False)),
    "integer parameter": lambda: Stage(
        lambda self, x: self.layer(x)[:, self.order],
        order=nn.Parameter(torch.tensor([2, 0, 0, 1]), requires_grad=False),
    ),
    "plain attribute": lambda: Stage(lambda self, x: x * self.scale, scale=torch.rand(WIDTH)),
    "shared buffer": with_shared_buffer,
}


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("case", STAGES)
def test_a_stage_has_torchs_gradients(case):
    assert_gradients_are_torchs(graph_of(Stage(), STAGES[case]()), pipeline_stages=2)


@pytest.mark.parametrize("recompute", [True, False])
def test_tensors_of_every_kind_ride_along_to_a_later_ipu(recompute):
    def start(self, x):
        hidden = self.layer(x)
        return hidden, hidden, x > 0, x.argmax(-1), torch.ones_like(x), hidden.exp()

    def middle(self, given):
        return (self.layer(given[0]).tanh(), *given[1:])

    def last(self, given):
        hidden, skip, mask, index, ones, _ = given
        return (hidden + skip).masked_fill(mask, 0) * (index[:, None] + ones)

    graph = graph_of(Stage(start), *(Stage(middle) for _ in range(4)), last=last)
    assert_gradients_are_torchs(graph, pipeline_stages=3, recompute=recompute)


def test_a_weight_tied_across_three_stages_has_the_sum_of_their_gradients():
    graph = graph_of(*(Stage() for _ in range(4)))
    graph.stage2.layer = graph.head.layer = graph.stage0.layer
    assert_gradients_are_torchs(graph, pipeline_stages=2)


def test_a_write_to_a_weight_is_refused():
    writer = Stage(lambda self, x: x * self.layer.bias.data.add_(1))
    with pytest.raises(UnsupportedStage, match=r"stage1 .*layer\.bias"):
        support.make_session(graph_of(Stage(), writer), FLOAT32)


def test_weights_stay_out_of_the_protobuf(monkeypatch):
    monkeypatch.setattr("ipu_lm.emulator.poptorch.checks._PROTOBUF_BYTES", 4 * WIDTH * WIDTH)
    assert_gradients_are_torchs(graph_of(Stage()))


def test_a_float_buffer_keeps_its_digits_in_float16():
    stage = Stage(lambda self, x: self.layer(x) * (self.frequencies * 2000).sin())
    stage.register_buffer("frequencies", torch.rand(WIDTH))
    graph = graph_of(stage)
    with support.make_session(graph, FLOAT16, optimizer=None) as session:
        expected = support.unsplit_outputs(graph, ROWS)["loss"].detach()
        np.testing.assert_allclose(session.run(ROWS)["loss"], expected, rtol=5e-3)


def test_a_small_weight_decay_of_plain_sgd_survives_float16():
    graph = graph_of(Stage(lambda self, x: x + 0 * self.wide(x).sum(), wide=nn.Linear(WIDTH, 512)))
    rule = Optimizer("sgd", weight_decay=0.02)
    steps = [{**ROWS, "learning_rate": 0.01}] * 100
    state, _ = support.train(graph, steps, FLOAT16, optimizer=rule, micro_batch_size=7)
    kept = state.weights["stage0.wide.weight"].norm() / graph.stage0.wide.weight.detach().norm()
    assert 1 - float(kept) == pytest.approx(1 - (1 - 0.01 * 0.02) ** 100, rel=0.3)
