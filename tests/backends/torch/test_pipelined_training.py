"""Execution never changes the result: pipelines that one process plays."""

import functools
import itertools

import pytest
import torch

from tests import support
from tests.support import assert_same_tensors, random_steps, small_graph, tied_graph, train

EXECUTIONS = {
    "one phase": {},
    "phases on disk": {"layers_per_phase": 1, "offload": "disk"},
    "1f1b": {"layers_per_ipu": 1, "recompute": True, "data_parallel": 2},
    "afab": {"layers_per_ipu": (1, 2), "pipeline_order": "afab"},
}


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("pipeline_order", ["1f1b", "afab"])
@pytest.mark.parametrize(
    ("make_graph", "layers_per_ipu", "data_parallel"),
    [
        (small_graph, (2, 1), 1),
        (tied_graph, (0, 1, 2), 2),
        (functools.partial(tied_graph, share_layers=True), 1, 3),
    ],
)
def test_weights_match_the_unsplit_model(
    make_graph, layers_per_ipu, data_parallel, pipeline_order, recompute
):
    graph = make_graph()
    steps = random_steps(graph)
    weights, _, norms = support.train_unsplit(graph, steps)
    state, outputs = train(
        graph,
        steps,
        layers_per_ipu=layers_per_ipu,
        data_parallel=data_parallel,
        pipeline_order=pipeline_order,
        recompute=recompute,
    )
    assert_same_tensors(state.weights, weights)
    assert [float(step["grad_norm"]) for step in outputs] == pytest.approx(norms, rel=1e-4)


def test_state_from_any_schedule_resumes_under_any_other():
    graph = tied_graph(dropout=0.2)
    steps = random_steps(graph)
    expected, _ = train(graph, steps)
    halfway = [train(graph, steps[:2], **execution)[0] for execution in EXECUTIONS.values()]
    for state, execution in itertools.product(halfway, EXECUTIONS.values()):
        resumed, _ = train(graph, steps[2:], state=state, **execution)
        assert_same_tensors(resumed.weights, expected.weights)


def test_report_27_inference_returns_each_row_once():
    graph = small_graph(dropout=0.5)
    rows = support.random_rows(graph, 5)
    _, (outputs,) = train(graph, [rows], optimizer=None, layers_per_ipu=1, data_parallel=2)
    expected = support.unsplit_outputs(graph.eval(), rows)
    assert_same_tensors({name: torch.tensor(array) for name, array in outputs.items()}, expected)
