"""Packing and filler change neither the loss nor any gradient."""

import numpy as np
import pytest
import torch

from tests.support import (
    assert_same_tensors,
    random_rows,
    small_graph,
    unsplit_gradients,
    unsplit_outputs,
)


def one_example_a_row(packed):
    examples = np.argwhere(packed["label_weights"])
    rows = filler(packed, len(examples))
    for index, (row, slot) in enumerate(examples):
        own = np.flatnonzero(packed["segment_ids"][row] == slot + 1)
        for name in ("input_ids", "token_type_ids", "position_ids"):
            rows[name][index, : len(own)] = packed[name][row, own]
        rows["segment_ids"][index, : len(own)] = 1
        for name in ("start_positions", "end_positions"):
            rows[name][index, 0] = packed[name][row, slot] - own[0]
        rows["label_weights"][index, 0] = packed["label_weights"][row, slot]
    return rows


def filler(like, count):
    return {name: np.zeros((count, *rows.shape[1:]), rows.dtype) for name, rows in like.items()}


def with_filler(packed):
    extra = filler(packed, 2)
    return {name: np.concatenate([extra[name], rows, extra[name]]) for name, rows in packed.items()}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("rearrange", [one_example_a_row, with_filler])
def test_same_loss_and_gradients(rearrange, seed):
    graph = small_graph()
    packed = random_rows(graph, 5, seed)
    other = rearrange(packed)
    assert len(other["input_ids"]) > 5
    torch.testing.assert_close(
        unsplit_outputs(graph, other)["loss"].sum(), unsplit_outputs(graph, packed)["loss"].sum()
    )
    assert_same_tensors(unsplit_gradients(graph, other), unsplit_gradients(graph, packed))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_filler_is_finite_and_has_no_gradient(dtype):
    graph = small_graph(dropout=0.1).to(dtype)
    rows = filler(random_rows(graph, 1), 2)
    outputs = unsplit_outputs(graph, rows)
    assert all(output.isfinite().all() for output in outputs.values())
    assert not outputs["loss"].any()
    assert [name for name, grad in unsplit_gradients(graph, rows).items() if grad.any()] == []
