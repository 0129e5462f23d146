"""Training on emulated IPUs learns what the unsplit model learns."""

import numpy as np
import pytest
import torch
from torch import nn

from graphs import Graph, Stream
from graphs.encoder import encoder_inputs
from ipu_lm.backends.popxl import parameters
from ipu_lm.program.optimizer import Optimizer
from tests.backends.popxl.common import ipus
from tests.support import (
    ADAMW,
    LENGTH,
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


def assert_trains_like_unsplit(graph, target=None, optimizer=ADAMW, **execution):
    steps = random_steps(graph)
    weights, losses, norms = train_unsplit(graph, steps, optimizer)
    state, outputs = train(graph, steps, target or ipus(), optimizer=optimizer, **execution)
    assert_same_tensors(state.weights, weights)
    np.testing.assert_allclose([each["loss"].sum() for each in outputs], losses, rtol=1e-4)
    np.testing.assert_allclose([each["grad_norm"] for each in outputs], norms, rtol=1e-4)
    assert not any(each["skipped"] for each in outputs)
    assert (state.step, state.updates) == (len(steps), len(steps))


@pytest.mark.parametrize(
    "execution",
    [
        {},
        {"data_parallel": 4},
        {"data_parallel": 3, "micro_batch_size": 1, "layers_per_phase": (1, 2)},
        {"micro_batch_size": 7, "layers_per_phase": 3},
        {"data_parallel": 2, "device_iterations": 3},
    ],
    ids=str,
)
def test_weights_match_the_unsplit_model(execution):
    assert_trains_like_unsplit(small_graph(), **execution)


@pytest.mark.parametrize("share_layers", [False, True])
@pytest.mark.parametrize("layers_per_phase", [1, 2, 4])
def test_tied_and_shared_parameters_get_one_summed_gradient(share_layers, layers_per_phase):
    graph = tied_graph(layers=4, share_layers=share_layers)
    assert_trains_like_unsplit(
        graph, data_parallel=2, micro_batch_size=4, layers_per_phase=layers_per_phase
    )


@pytest.mark.parametrize("frozen", [("embeddings", "layer0"), ("layer1",), ("head", "layer2.qkv")])
def test_frozen_parameters_stay_put(frozen):
    graph = small_graph()
    for name in frozen:
        graph.get_submodule(name).requires_grad_(False)
    assert_trains_like_unsplit(graph, data_parallel=2, micro_batch_size=4)


def test_without_clipping_or_decay():
    optimizer = Optimizer(epsilon=1e-3, weight_decay=0.0, gradient_clipping=0.0)
    assert_trains_like_unsplit(small_graph(layers=1), optimizer=optimizer)


@pytest.mark.parametrize("replicas", [1, 2])
def test_transfers_through_io_tiles(replicas):
    assert_trains_like_unsplit(small_graph(layers=2), ipus(io_tiles=32), data_parallel=replicas)


@pytest.mark.parametrize("replicas", [1, 3])
def test_oversized_tensors_are_updated_in_slices(monkeypatch, replicas):
    monkeypatch.setattr(parameters, "LARGEST_SHARD", 50)
    graph = tied_graph(layers=1)
    session = make_session(graph, ipus(), data_parallel=replicas)
    assert max(variable.nelms for variable in session.executor.ir.main_graph.variables) <= 50
    assert_trains_like_unsplit(graph, data_parallel=replicas)


class Bypass(nn.Module):
    """Stops the gradient, and has a parameter that it never reads."""

    def __init__(self):
        super().__init__()
        self.unused = nn.Parameter(torch.ones(3))
        self.shift = nn.Parameter(torch.ones(12))

    def forward(self, hidden):
        return hidden.detach() * self.shift


@pytest.mark.parametrize("layers_per_phase", [1, 3])
def test_what_the_loss_does_not_reach_has_a_zero_gradient(layers_per_phase):
    small = small_graph(layers=1)
    stages = {"embeddings": small.embeddings, "bypass": Bypass(), "same": nn.Identity()}
    stages.update(layer0=small.layer0, head=small.head)
    graph = Graph(stages, small.inputs, small.outputs)
    inputs = random_rows(graph, 7)
    expected = {
        name: torch.zeros_like(graph.get_parameter(name)) if gradient is None else gradient
        for name, gradient in unsplit_gradients(graph, inputs).items()
    }
    assert_same_tensors(
        gradients(graph, inputs, ipus(), layers_per_phase=layers_per_phase), expected
    )


@pytest.mark.parametrize(
    "execution", [{}, {"data_parallel": 2, "device_iterations": 3, "layers_per_phase": 2}], ids=str
)
def test_inference_gives_each_row_its_outputs_without_dropout(execution):
    graph = small_graph(dropout=0.3)
    steps = [random_rows(graph, rows, seed=rows) for rows in (7, 5, 1, 6)]
    with make_session(graph, ipus(io_tiles=32), optimizer=None, **execution) as session:
        results = session.run_steps(steps)
    assert graph.training
    for inputs, outputs in zip(steps, results):
        expected = unsplit_outputs(graph.eval(), inputs)
        assert_same_tensors({name: torch.tensor(each) for name, each in outputs.items()}, expected)


class MaskedWords(nn.Module):
    """Gathers the masked positions before a projection that is tied to the embeddings."""

    def __init__(self, word):
        super().__init__()
        self.word = word

    def forward(self, hidden, masked_positions, masked_ids, masked):
        index = masked_positions.unsqueeze(-1).expand(-1, -1, hidden.shape[-1])
        logits = hidden.gather(1, index) @ self.word.weight.T
        losses = nn.functional.cross_entropy(logits.mT, masked_ids, reduction="none")
        guesses = logits.argmax(-1)
        return {
            "loss": (losses * masked).sum(-1),
            "guesses": guesses,
            "right": guesses == masked_ids,
        }


def test_streams_of_64_bit_integers_and_booleans():
    small = small_graph(layers=1)
    numbers, flags = Stream((5,), torch.int64), Stream((5,), torch.bool)
    graph = Graph(
        {
            "embeddings": small.embeddings,
            "layer0": small.layer0,
            "head": MaskedWords(small.embeddings.word),
        },
        {
            **encoder_inputs(LENGTH),
            "masked_positions": numbers,
            "masked_ids": numbers,
            "masked": flags,
        },
        {"loss": Stream((), torch.float32), "guesses": numbers, "right": flags},
    )
    inputs = {name: rows for name, rows in random_rows(small, 7).items() if name in graph.inputs}
    positions = np.random.default_rng(0).integers(0, LENGTH, (7, 5))
    ids = np.take_along_axis(inputs["input_ids"], positions, 1).astype(np.int64)
    inputs.update(masked_positions=positions, masked_ids=ids, masked=ids > 0)

    expected_gradients = unsplit_gradients(graph, inputs)
    assert_same_tensors(
        gradients(graph, inputs, ipus(), data_parallel=2), expected_gradients, atol=1e-4
    )
    with make_session(graph, ipus(), optimizer=None, data_parallel=2) as session:
        outputs = {name: torch.tensor(each) for name, each in session.run(inputs).items()}
    assert_same_tensors(outputs, unsplit_outputs(graph, inputs))
