"""Emulated PopTorch learns what the unsplit model learns."""

import dataclasses

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from graphs import Graph, Stream
from ipu_lm.core.state import State
from tests.backends.poptorch.targets import FLOAT16, FLOAT32
from tests.support import (
    ADAMW,
    assert_same_tensors,
    gradients,
    make_session,
    random_rows,
    random_steps,
    small_graph,
    tied_graph,
    train,
    train_unsplit,
    unsplit_gradients,
    unsplit_outputs,
)


def assert_learns_like_unsplit(graph, steps, optimizer=ADAMW, **execution):
    weights, losses, norms = train_unsplit(graph, steps, optimizer)
    state, outputs = train(graph, steps, FLOAT32, optimizer=optimizer, **execution)
    assert_same_tensors(state.weights, weights)
    assert [step["loss"].sum() for step in outputs] == pytest.approx(losses, rel=1e-4)
    assert (state.step, state.updates) == (len(steps), len(steps))
    return norms


@pytest.mark.parametrize(
    "execution",
    [
        {"layers_per_ipu": (3,)},
        {"layers_per_ipu": (3,), "micro_batch_size": 7},
        {"layers_per_ipu": (1, 2), "recompute": False},
        {"layers_per_ipu": (0, 2, 1)},
        {"layers_per_ipu": (2, 1), "data_parallel": 2, "micro_batch_size": 1, "offload": "ram"},
        {"data_parallel": "auto"},
    ],
    ids=str,
)
@pytest.mark.parametrize("make_graph", [small_graph, tied_graph])
def test_weights_equal_the_unsplit_models(make_graph, execution):
    graph = make_graph()
    clipping = dataclasses.replace(ADAMW, gradient_clipping=0.1)
    norms = assert_learns_like_unsplit(graph, random_steps(graph), clipping, **execution)
    assert min(norms) > clipping.gradient_clipping


def test_without_clipping_or_decay():
    graph = small_graph()
    plain = dataclasses.replace(ADAMW, gradient_clipping=0.0, weight_decay=0.0)
    assert_learns_like_unsplit(graph, random_steps(graph), plain, layers_per_ipu=(2, 1))


def test_shared_layers_run_on_one_ipu():
    graph = tied_graph(share_layers=True)
    assert_learns_like_unsplit(graph, random_steps(graph), layers_per_ipu=(0, 3))


def test_device_iterations_with_one_rate_a_call():
    graph = small_graph()
    steps = random_steps(graph, rates=(0.01, 0.01, 0.03, 0.03))
    assert_learns_like_unsplit(
        graph, steps, layers_per_ipu=(1, 2), device_iterations=2, data_parallel=2
    )


def test_frozen_and_unused_parameters_stay():
    graph = small_graph()
    graph.embeddings.word.weight.requires_grad = False
    graph.head.unused = nn.Parameter(torch.ones(2, 2))
    steps = random_steps(graph)
    assert_learns_like_unsplit(graph, steps, layers_per_ipu=(1, 2))
    state, _ = train(graph, steps[:1], FLOAT32)
    assert "first_moment/embeddings.word.weight" not in state.moments
    assert not state.moments["first_moment/head.unused"].any()


def test_a_graph_on_the_meta_device_trains_from_a_state():
    graph = small_graph()
    with torch.device("meta"):
        empty = small_graph()
    steps, start = random_steps(graph), State(dict(graph.named_parameters()))
    expected = train_unsplit(graph, steps)[0]
    assert_same_tensors(train(empty, steps, FLOAT32, state=start)[0].weights, expected)
    assert_same_tensors(start.weights, dict(small_graph().named_parameters()), atol=0, rtol=0)
    assert all(tensor.is_meta for tensor in empty.parameters())


def test_inference_equals_the_unsplit_model_also_in_a_short_call():
    graph = small_graph(dropout=0.5)
    steps = [random_rows(graph, rows, seed) for seed, rows in enumerate((7, 3, 5))]
    execution = {"layers_per_ipu": (0, 1, 2), "device_iterations": 2, "data_parallel": 2}
    with make_session(graph, FLOAT32, optimizer=None, **execution) as session:
        results = session.run_steps(steps)
    for step, outputs in zip(steps, results):
        actual = {name: torch.as_tensor(array) for name, array in outputs.items()}
        assert_same_tensors(actual, unsplit_outputs(graph.eval(), step))


class Activation(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, values):
        return {"result": self.function(values)}


@pytest.mark.parametrize("gelu", [nn.GELU(), nn.GELU(approximate="tanh"), functional.gelu], ids=str)
def test_gelu_is_the_form_asked_for(gelu):
    """The two forms differ by up to 5e-4."""
    stream, values = Stream((50,), torch.float32), torch.linspace(-5, 5, 100).reshape(2, 50)
    graph = Graph({"only": Activation(gelu)}, {"values": stream}, {"result": stream})
    with make_session(graph, FLOAT32, optimizer=None) as session:
        result = session.run({"values": values})["result"]
    np.testing.assert_allclose(result, gelu(values), atol=2e-6)


class Words(nn.Embedding):
    def forward(self, words):
        return super().forward(words)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 4, batch_first=True)

    def forward(self, hidden):
        return self.lstm(hidden)[0]


class Classifier(nn.Linear):
    def forward(self, hidden, labels, weights):
        logits = super().forward(hidden.mean(1))
        return {"loss": functional.cross_entropy(logits, labels, reduction="none") * weights}


def test_a_users_own_lstm_with_a_built_in_loss():
    torch.manual_seed(0)
    stages = {"words": Words(9, 4), "a": Recurrent(), "b": Recurrent(), "head": Classifier(4, 3)}
    number = Stream((), torch.float32)
    inputs = {"words": Stream((5,), torch.int32), "labels": Stream((), torch.int64)}
    graph = Graph(stages, {**inputs, "weights": number}, {"loss": number})
    step = {
        "words": torch.randint(9, (7, 5)),
        "labels": torch.randint(3, (7,)),
        "weights": torch.full((7,), 1 / 7),
        "learning_rate": 0.02,
    }
    assert_learns_like_unsplit(graph, [step] * 3, layers_per_ipu=(1, 1))


def relative_error(actual, expected):
    actual, expected = (
        torch.cat([t[name].flatten() for name in expected]) for t in (actual, expected)
    )
    return float((actual - expected).norm() / expected.norm())


@pytest.mark.parametrize(
    "execution",
    [{"layers_per_ipu": (1, 2)}, {"layers_per_ipu": (3,), "micro_batch_size": 7}],
    ids=str,
)
def test_loss_scaling_rescues_gradients_too_small_for_float16(execution):
    graph = small_graph()
    rows = random_rows(graph, 7)
    rows["label_weights"] *= 1e-7
    expected = unsplit_gradients(graph, rows)
    scaled = gradients(graph, rows, FLOAT16, loss_scaling=2.0**20, **execution)
    assert relative_error(scaled, expected) < 0.01
    assert relative_error(gradients(graph, rows, FLOAT16, **execution), expected) > 0.1


def test_float16_tracks_float32():
    graph = tied_graph()
    steps = random_steps(graph)
    weights, losses, _ = train_unsplit(graph, steps)
    state, outputs = train(graph, steps, FLOAT16, layers_per_ipu=(1, 2), loss_scaling=16.0)
    assert [step["loss"].sum() for step in outputs] == pytest.approx(losses, rel=0.01)
    moved = relative_error({n: t.detach() for n, t in graph.named_parameters()}, weights)
    assert 0 < relative_error(state.weights, weights) < moved / 10
    assert {t.dtype for t in (*state.weights.values(), *state.moments.values())} == {torch.float32}
