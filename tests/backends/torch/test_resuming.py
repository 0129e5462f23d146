"""State carries no trace of the schedule that made it."""

import itertools

from tests.support import assert_same_tensors, random_steps, tied_graph, train

EXECUTIONS = {
    "one phase": {},
    "phases on disk": {"layers_per_phase": 1, "offload": "disk"},
    "1f1b": {"layers_per_ipu": 1, "recompute": True, "data_parallel": 2},
    "afab": {"layers_per_ipu": (1, 2), "pipeline_order": "afab"},
    "interleaved": {"layers_per_ipu": (1, 2), "pipeline_order": "interleaved"},
    "zero_bubble": {"layers_per_ipu": 1, "pipeline_order": "zero_bubble"},
}


def test_state_from_any_schedule_resumes_under_any_other():
    graph = tied_graph(dropout=0.2)
    steps = random_steps(graph)
    expected, _ = train(graph, steps)
    halfway = [train(graph, steps[:2], **execution)[0] for execution in EXECUTIONS.values()]
    for state, execution in itertools.product(halfway, EXECUTIONS.values()):
        resumed, _ = train(graph, steps[2:], state=state, **execution)
        assert_same_tensors(resumed.weights, expected.weights)
