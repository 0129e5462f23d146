"""A pipeline in one process learns what the unsplit model learns."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from graphs import Graph, Stream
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

GRAPHS = {
    "span": small_graph(layers=4),
    "tied": tied_graph(layers=4),
    "shared": tied_graph(layers=4, share_layers=True),
}
orders = pytest.mark.parametrize("pipeline_order", ["1f1b", "afab"])


@st.composite
def pipelines(draw):
    cuts = sorted(draw(st.sets(st.integers(0, 4), min_size=1)))
    return {
        "layers_per_ipu": tuple(np.diff([0, *cuts, 4]).tolist()),
        "recompute": draw(st.booleans()),
        "data_parallel": draw(st.integers(1, 3)),
        "micro_batch_size": draw(st.integers(1, 3)),
    }


@orders
@pytest.mark.parametrize("name", GRAPHS)
def test_any_pipeline_gives_the_unsplit_weights(name, pipeline_order):
    graph = GRAPHS[name]
    steps = random_steps(graph)
    weights, losses, norms = train_unsplit(graph, steps)
    assert max(norms) > ADAMW.gradient_clipping

    @settings(max_examples=5, deadline=None, derandomize=True, database=None)
    @given(pipelines())
    def check(pipeline):
        state, outputs = train(graph, steps, pipeline_order=pipeline_order, **pipeline)
        assert_same_tensors(state.weights, weights)
        assert [step["loss"].sum() for step in outputs] == pytest.approx(losses, rel=1e-4)
        assert [step["grad_norm"] for step in outputs] == pytest.approx(norms, rel=1e-4)

    check()


def assert_unsplit_gradients(graph, inputs, **execution):
    assert_same_tensors(gradients(graph, inputs, **execution), unsplit_gradients(graph, inputs))


@orders
def test_micro_batches_with_unequal_label_counts_are_not_averaged(pipeline_order):
    graph = GRAPHS["span"]
    inputs = random_rows(graph, 7, seed=1)
    assert len(set((inputs["label_weights"] > 0).sum(1))) > 1
    split = {"layers_per_ipu": 2, "pipeline_order": pipeline_order}
    assert_unsplit_gradients(graph, inputs, micro_batch_size=1, **split)


@pytest.mark.parametrize(("layers_per_ipu", "data_parallel"), [(1, 1), (2, 2), (1, 3)])
def test_gradients_are_not_rescaled_by_stages_or_replicas(layers_per_ipu, data_parallel):
    graph = GRAPHS["span"]
    split = {"layers_per_ipu": layers_per_ipu, "data_parallel": data_parallel}
    assert_unsplit_gradients(graph, random_rows(graph, 7), **split)


def test_clipping_sees_every_stage_and_a_tied_weight_once():
    graph = GRAPHS["tied"]
    step = random_steps(graph)[0]
    squares = [gradient.square().sum() for gradient in unsplit_gradients(graph, step).values()]
    _, (outputs,) = train(graph, [step], layers_per_ipu=(0, 2, 2, 0))
    assert outputs["grad_norm"] == pytest.approx(float(sum(squares).sqrt()), rel=1e-5)


def test_a_weight_tied_across_devices_has_one_summed_gradient():
    graph = GRAPHS["tied"]
    assert_unsplit_gradients(graph, random_rows(graph, 7), layers_per_ipu=(0, 4, 0))


@orders
def test_recomputation_replays_the_dropout_masks(pipeline_order):
    graph = small_graph(dropout=0.3)
    inputs = random_rows(graph, 7)
    kept, recomputed = (
        gradients(graph, inputs, layers_per_ipu=1, pipeline_order=pipeline_order, recompute=again)
        for again in (False, True)
    )
    assert_same_tensors(recomputed, kept, atol=0, rtol=0)
    without_dropout = unsplit_gradients(small_graph(), inputs)
    assert not torch.allclose(kept["layer0.qkv.weight"], without_dropout["layer0.qkv.weight"])


@pytest.mark.parametrize("layers_per_ipu", [2, 3, 4, "auto"])
def test_no_layer_is_dropped_when_the_split_does_not_divide(layers_per_ipu):
    graph = small_graph(layers=5)
    split = {"schedule": "pipelined", "layers_per_ipu": layers_per_ipu}
    assert_unsplit_gradients(graph, random_rows(graph, 7), **split)


@orders
def test_a_short_step_is_not_divided_by_the_full_size(pipeline_order):
    graph = GRAPHS["span"]
    split = {"layers_per_ipu": 1, "pipeline_order": pipeline_order, "data_parallel": 2}
    assert_unsplit_gradients(graph, random_rows(graph, 3), rows=16, **split)


@pytest.mark.parametrize("rows", [1, 5, 7])
def test_inference_returns_each_row_of_a_short_batch_once(rows):
    graph = GRAPHS["span"]
    inputs = random_rows(graph, rows)
    with make_session(graph, optimizer=None, layers_per_ipu=(1, 3), data_parallel=2) as session:
        outputs = {name: torch.from_numpy(array) for name, array in session.run(inputs).items()}
    assert_same_tensors(outputs, unsplit_outputs(graph, inputs))


def test_eight_rows_split_three_three_two():
    graph = GRAPHS["span"]
    split = {"layers_per_ipu": 2, "micro_batch_size": 3}
    assert_unsplit_gradients(graph, random_rows(graph, 8), rows=8, **split)


class Shift(nn.Module):
    def forward(self, ids):
        return ids + 1


class Look(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, 4)

    def forward(self, shifted):
        return self.table(shifted)


class MaskedSum(nn.Module):
    def forward(self, hidden, mask):
        return {"loss": (hidden.square().sum(-1) * mask).sum(-1)}


@orders
def test_integers_and_masks_cross_devices_without_a_gradient(pipeline_order):
    torch.manual_seed(0)
    streams = {"ids": Stream((3,), torch.int32), "mask": Stream((3,), torch.bool)}
    stages = {"shift": Shift(), "look": Look(), "head": MaskedSum()}
    graph = Graph(stages, streams, {"loss": Stream((), torch.float32)})
    ids = np.random.default_rng(0).integers(8, size=(7, 3), dtype=np.int32)
    split = {"layers_per_ipu": (0, 1, 0), "pipeline_order": pipeline_order}
    assert_unsplit_gradients(graph, {"ids": ids, "mask": ids > 2}, **split)
