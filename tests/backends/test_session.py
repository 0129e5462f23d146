import numpy as np
import pytest

from ipu_lm.core.state import State
from ipu_lm.program.target import Target
from tests.support import make_session, random_rows, small_graph

GRAPH = small_graph(layers=1)
GOOD = {**random_rows(GRAPH, 3), "learning_rate": 0.1}


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({**GOOD, "tokens": 1}, "expected the inputs .*input_ids.*learning_rate"),
        (random_rows(GRAPH, 3), "learning_rate"),
        ({**GOOD, "input_ids": np.zeros((3, 5), np.int32)}, r"expected int32 \['rows', 16\]"),
        ({**GOOD, "input_ids": np.zeros((3, 16))}, "expected int32 .* got float64"),
        ({**GOOD, "input_ids": GOOD["input_ids"][:2]}, "differ in their number of rows"),
        ({**random_rows(GRAPH, 9), "learning_rate": 0.1}, "1 to 8 rows a step, got 9"),
    ],
)
def test_wrong_inputs_are_told_what_was_expected(inputs, message):
    with make_session(GRAPH) as session, pytest.raises(ValueError, match=message):
        session.run(inputs)


def test_running_needs_the_devices():
    with pytest.raises(RuntimeError, match="with session"):
        make_session(GRAPH).run(GOOD)


@pytest.mark.parametrize("backend", ["cpu", "popxl", "poptorch"])
def test_a_state_of_another_model_is_told_its_first_difference(backend):
    target = Target(backend, emulated=backend != "cpu")
    weights = dict(GRAPH.named_parameters())
    name, *others = weights
    for state, message in [
        (State({other: weights[other] for other in others}), f"lacks 1 tensor.*{name}"),
        (State({**weights, name: weights[name][:1]}), f"{name}: expected the shape"),
        (State(weights, {f"first_moment/{name}": weights[name]}), f"such as second_moment/{name}"),
    ]:
        with pytest.raises(ValueError, match=message):
            make_session(GRAPH, target, state=state)
