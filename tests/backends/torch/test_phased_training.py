"""Execution never changes the result: the phased schedule against the unsplit model."""

import dataclasses
import functools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ipu_lm.core.errors import UserError
from ipu_lm.core.state import State
from tests import support
from tests.support import assert_same_tensors, random_rows, random_steps, small_graph, train

GRAPHS = {
    "span": small_graph,
    "tied": support.tied_graph,
    "shared": functools.partial(support.tied_graph, share_layers=True),
}


@functools.lru_cache(None)
def reference(kind):
    graph = GRAPHS[kind]()
    steps = random_steps(graph)
    return graph, steps, support.train_unsplit(graph, steps)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    kind=st.sampled_from(sorted(GRAPHS)),
    layers_per_phase=st.sampled_from(["auto", 1, 2, 3, (1, 2), (2, 1)]),
    micro_batch_size=st.integers(1, 8),
    data_parallel=st.integers(1, 4),
    device_iterations=st.integers(1, 5),
)
def test_weights_match_the_unsplit_model(kind, **execution):
    graph, steps, (weights, losses, norms) = reference(kind)
    state, outputs = train(graph, steps, **execution)
    assert_same_tensors(state.weights, weights)
    assert [step["loss"].sum() for step in outputs] == pytest.approx(losses, rel=1e-4)
    assert [float(step["grad_norm"]) for step in outputs] == pytest.approx(norms, rel=1e-4)
    assert (state.step, state.updates) == (4, 4)


def test_recomputation_replays_dropout():
    graph = small_graph(dropout=0.3)
    rows = random_rows(graph, 7)
    kept = support.gradients(graph, rows)
    assert_same_tensors(support.gradients(graph, rows, layers_per_phase=1), kept, atol=1e-7)
    with pytest.raises(AssertionError):
        assert_same_tensors(support.gradients(small_graph(), rows), kept)


def test_dropout_follows_the_seed_and_the_step_and_spares_the_callers_generator():
    graph = small_graph(dropout=0.3)
    still = {**random_rows(graph, 4), "learning_rate": 0.0}

    def losses(seed):
        state = State(dict(graph.named_parameters()), seed=seed)
        return [step["loss"].tolist() for step in train(graph, [still, still], state=state)[1]]

    generator = torch.get_rng_state()
    first = losses(seed=1)
    assert torch.equal(torch.get_rng_state(), generator)
    assert first[0] != first[1]
    assert losses(seed=1) == first
    assert losses(seed=2) != first


def test_every_layer_is_placed_once():
    graph = small_graph(layers=5)
    program = support.make_session(graph, layers_per_phase=2).program
    assert [list(block.stages) for block in program.blocks] == [[0], [1, 2], [3, 4], [5], [6]]
    with pytest.raises(UserError, match="5"):
        support.make_session(graph, layers_per_phase=(2, 2))


@pytest.mark.parametrize("rows", [8, 1])
def test_uneven_and_short_steps_have_the_whole_steps_gradient(rows):
    graph = small_graph()
    inputs = random_rows(graph, rows)
    actual = support.gradients(graph, inputs, rows=8, micro_batch_size=3, layers_per_phase=1)
    assert_same_tensors(actual, support.unsplit_gradients(graph, inputs), atol=1e-6)


def test_inference_returns_each_row_once():
    graph = small_graph(dropout=0.5)
    inputs = random_rows(graph, 5)
    _, (outputs,) = train(graph, [inputs], optimizer=None, layers_per_phase=2, data_parallel=2)
    expected = support.unsplit_outputs(graph.eval(), inputs)
    assert_same_tensors({name: torch.tensor(array) for name, array in outputs.items()}, expected)


def test_integer_streams_reach_every_phase():
    graph = small_graph()
    inputs = random_rows(graph, 3)
    merged = {**inputs, "segment_ids": inputs["segment_ids"].clip(0, 1)}
    for streams in inputs, {**merged, "label_weights": inputs["label_weights"] * [1, 0, 0]}:
        streams["label_weights"] = streams["label_weights"].astype(np.float32)
        actual = support.gradients(graph, streams, layers_per_phase=1)
        assert_same_tensors(actual, support.unsplit_gradients(graph, streams), atol=1e-6)


@pytest.mark.parametrize("micro_batch_size", [1, 5])
def test_filler_rows_change_nothing(micro_batch_size):
    graph = small_graph()
    inputs = random_rows(graph, 3)
    padded = {name: np.pad(array, [(0, 2), (0, 0)]) for name, array in inputs.items()}
    actual = support.gradients(graph, padded, micro_batch_size=micro_batch_size)
    assert_same_tensors(actual, support.unsplit_gradients(graph, inputs), atol=1e-6)


def test_state_continues_exactly_under_another_split():
    graph = small_graph(dropout=0.2)
    steps = random_steps(graph)
    halfway, _ = train(graph, steps[:2])
    resumed, _ = train(graph, steps[2:], state=halfway, layers_per_phase=1, data_parallel=2)
    assert_same_tensors(resumed.weights, train(graph, steps)[0].weights, atol=1e-6)


def test_a_non_finite_step_changes_neither_weights_nor_moments():
    graph = small_graph()
    first, second = random_steps(graph)[:2]
    poisoned = {**first, "label_weights": first["label_weights"] * np.float32("nan")}
    state, outputs = train(graph, [first, poisoned, second])
    expected, _ = train(graph, [first, second])
    assert [bool(step["skipped"]) for step in outputs] == [False, True, False]
    assert (state.step, state.updates) == (3, 2)
    assert_same_tensors(
        {**state.weights, **state.moments}, {**expected.weights, **expected.moments}
    )


def test_frozen_weights_stay_and_the_graph_is_untouched():
    graph = small_graph()
    graph.embeddings.requires_grad_(False)
    before = {name: tensor.detach().clone() for name, tensor in graph.named_parameters()}
    steps = random_steps(graph)
    state, _ = train(graph, steps, layers_per_phase=1)
    assert_same_tensors(state.weights, support.train_unsplit(graph, steps)[0])
    assert_same_tensors(dict(graph.named_parameters()), before, atol=0, rtol=0)


def test_bfloat16_tracks_float32_with_float32_masters():
    graph = small_graph()
    inputs = random_rows(graph, 7)
    target = dataclasses.replace(support.CPU, precision="bfloat16")
    actual = support.gradients(graph, inputs, target, layers_per_phase=1)
    assert_same_tensors(actual, support.unsplit_gradients(graph, inputs), atol=0.01, rtol=0.1)


def test_the_callers_autocast_and_default_dtype_change_nothing():
    graph = support.small_graph()
    steps = support.random_steps(graph)
    expected, _ = support.train(graph, steps)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast("cpu"):
            state, _ = support.train(graph, steps)
    finally:
        torch.set_default_dtype(torch.float32)
    support.assert_same_tensors(state.weights, expected.weights, atol=0, rtol=0)
