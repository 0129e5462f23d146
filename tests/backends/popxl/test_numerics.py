"""Dropout, float16 and updates that must be skipped."""

import dataclasses

import numpy as np
import pytest
import torch
from torch import nn

from graphs import Graph, Stream
from ipu_lm.core.state import State
from ipu_lm.emulator.popxl._engine.counting import count
from ipu_lm.program.optimizer import Optimizer
from tests.backends.popxl.common import ipus
from tests.support import (
    assert_same_tensors,
    copied_state,
    gradients,
    make_session,
    random_rows,
    random_steps,
    small_graph,
    tied_graph,
    train,
    train_unsplit,
    unsplit_gradients,
)


def flat(tensors):
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


def distance(actual, expected):
    return float((flat(actual) - flat(expected)).norm() / flat(expected).norm())


def test_recomputation_replays_the_dropout_masks():
    graph = small_graph(dropout=0.3)
    inputs = random_rows(graph, 7)
    kept, *recomputed = (
        gradients(graph, inputs, ipus(), data_parallel=2, layers_per_phase=layers)
        for layers in (3, 1, 2)
    )
    for each in recomputed:
        assert_same_tensors(each, kept, atol=1e-6)
    assert distance(kept, unsplit_gradients(small_graph(), inputs)) > 0.1


class Ones(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(400))

    def forward(self, ones):
        return ones * self.weight


class DropTwice(nn.Module):
    def forward(self, kept):
        return nn.functional.dropout(nn.functional.dropout(kept, 0.2), 0.2)


class Total(nn.Module):
    def forward(self, kept):
        return {"loss": kept.sum(-1), "kept": kept}


def dropout_masks(seed):
    """Which of 400 ones survive two layers, in each of 2 steps x 4 rows."""
    row = Stream((400,), torch.float32)
    graph = Graph(
        {"ones": Ones(), "first": DropTwice(), "second": DropTwice(), "total": Total()},
        {"ones": row},
        {"loss": Stream((), torch.float32), "kept": row},
    )
    state = State({"ones.weight": torch.ones(400)}, seed=seed)
    planned = make_session(graph, ipus(), rows=4, data_parallel=2, micro_batch_size=1)
    program = dataclasses.replace(planned.program, outputs=("kept",))
    with type(planned)(graph, program, ipus(), state) as session:
        outputs = session.run_steps([{"ones": np.ones((4, 400)), "learning_rate": 0.0}] * 2)
    return np.concatenate([each["kept"] for each in outputs]) != 0


def test_masks_differ_by_site_layer_replica_micro_batch_step_and_seed():
    masks = dropout_masks(seed=1)
    # Were any two of the four sites to share a mask, at least 0.8 ** 3 = 0.51 would survive.
    assert masks.mean() == pytest.approx(0.8**4, abs=0.03)
    assert len(np.unique(np.concatenate([masks, dropout_masks(seed=2)]), axis=0)) == 16
    np.testing.assert_array_equal(dropout_masks(seed=1), masks)


def test_a_resumed_run_repeats_exactly_with_dropout():
    graph = small_graph(layers=2, dropout=0.3)
    steps = random_steps(graph)
    whole, _ = train(graph, steps, ipus(), data_parallel=2, device_iterations=3)
    half, _ = train(graph, steps[:2], ipus(), data_parallel=2)
    resumed, _ = train(graph, steps[2:], ipus(), data_parallel=2, state=half)
    assert_same_tensors(resumed.weights, whole.weights, atol=0, rtol=0)


@pytest.mark.parametrize("half_partials", [False, True])
def test_float16_tracks_float32(half_partials):
    graph = small_graph()
    steps = random_steps(graph)
    weights, losses, norms = train_unsplit(graph, steps)
    half = ipus(precision="float16", io_tiles=32, half_partials=half_partials)
    state, outputs = train(graph, steps, half, data_parallel=2, loss_scaling=64.0)
    np.testing.assert_allclose([each["loss"].sum() for each in outputs], losses, rtol=0.01)
    np.testing.assert_allclose([each["grad_norm"] for each in outputs], norms, rtol=0.03)
    start = dict(graph.named_parameters())
    moved, expected = (
        {n: end[n] - start[n].detach() for n in end} for end in (state.weights, weights)
    )
    assert distance(moved, expected) < 0.05


def test_half_partials_sum_a_tied_gradient_over_micro_batches_and_replicas():
    graph = tied_graph(layers=1)
    inputs = random_rows(graph, 7)
    half = ipus(precision="float16", stochastic_rounding=False, half_partials=True)
    actual = gradients(graph, inputs, half, data_parallel=2, micro_batch_size=1)
    assert distance(actual, unsplit_gradients(graph, inputs)) < 0.01


@pytest.mark.parametrize("half_partials", [False, True])
def test_every_product_of_the_encoder_has_the_partials_asked_for(half_partials):
    target = ipus(precision="float16", half_partials=half_partials)
    counters = count(make_session(small_graph(), target).executor.ir)
    assert bool(counters.flops_with_half_partials) == half_partials
    assert bool(counters.flops_with_float_partials) != half_partials


def test_gelu_in_float16_is_as_close_as_the_manual_says():
    x = torch.linspace(-8, 8, 4001)
    assert (nn.functional.gelu(x) - nn.functional.gelu(x, approximate="tanh")).abs().max() < 5e-4
    for precision, kind in ("float32", "geluerf"), ("float16", "gelu"):
        ir = make_session(small_graph(layers=1), ipus(precision=precision)).executor.ir
        kinds = {op.kind for graph in ir._graphs_in_use() for op in graph._ops}
        assert kinds & {"gelu", "geluerf"} == {kind}


def test_loss_scaling_saves_small_gradients_and_is_removed():
    graph = small_graph(layers=1)
    inputs = random_rows(graph, 7)
    inputs["label_weights"] *= 1e-7
    expected = unsplit_gradients(graph, inputs)
    half = ipus(precision="float16", stochastic_rounding=False)
    assert distance(gradients(graph, inputs, half, loss_scaling=1.0), expected) > 0.2
    assert distance(gradients(graph, inputs, half, loss_scaling=2.0**22), expected) < 0.01


@pytest.mark.parametrize("stochastic, expected", [(True, 1e-4), (False, 0.0)])
def test_stochastic_rounding_keeps_updates_smaller_than_float16s_spacing(stochastic, expected):
    row = Stream((400,), torch.float32)
    graph = Graph(
        {"ones": Ones(), "total": Total()}, {"ones": row}, {"loss": Stream((), row.dtype)}
    )
    steps = [{"ones": np.ones((1, 400)), "learning_rate": 1e-4}] * 10
    half = ipus(precision="float16", stochastic_rounding=stochastic)
    state, _ = train(graph, steps, half, rows=1, optimizer=Optimizer(), layers_per_phase="auto")
    assert float(1 - state.weights["ones.weight"].mean()) / 10 == pytest.approx(expected, rel=0.1)


def test_a_step_that_is_not_finite_is_skipped_between_two_others_in_one_call():
    graph = small_graph(layers=2)
    steps = random_steps(graph)[:3]
    steps[1]["label_weights"][2, 0] = np.inf  # on the second replica only
    state, outputs = train(graph, steps, ipus(), data_parallel=2, device_iterations=3)
    assert [bool(each["skipped"]) for each in outputs] == [False, True, False]
    assert not np.isfinite(outputs[1]["grad_norm"])
    assert (state.step, state.updates) == (3, 2)
    assert_same_tensors(state.weights, train_unsplit(graph, steps[::2])[0])


def test_an_overflow_in_float16_changes_nothing():
    graph = small_graph(layers=1)
    first, second = random_steps(graph)[:2]
    second["label_weights"] *= 1e8
    with make_session(graph, ipus(precision="float16"), data_parallel=2) as session:
        assert not session.run(first)["skipped"]
        before = copied_state(session)
        assert session.run(second)["skipped"]
        after = copied_state(session)
    assert_same_tensors(after.weights, before.weights, atol=0, rtol=0)
    assert_same_tensors(after.moments, before.moments, atol=0, rtol=0)
    assert (after.step, after.updates) == (2, 1)
