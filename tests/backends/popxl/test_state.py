"""Reading and writing state, and sessions that take turns."""

import pytest
import torch

from ipu_lm.backends.sdk import count_ipus, instance_position
from ipu_lm.core.errors import UserError
from ipu_lm.core.state import State
from ipu_lm.emulator import machine, popxl
from tests.backends.popxl.common import ipus
from tests.support import (
    CPU,
    assert_same_tensors,
    copied_state,
    make_session,
    random_rows,
    random_steps,
    small_graph,
    tied_graph,
    train,
    train_unsplit,
    unsplit_outputs,
)


@pytest.fixture
def two_ipus(free_machine):
    free_machine.configure(2)
    return ipus(2)


@pytest.mark.parametrize("first, second", [(CPU, ipus()), (ipus(), CPU)], ids=["to", "from"])
def test_state_resumes_on_the_other_back_end(first, second):
    graph = tied_graph(layers=2)
    steps = random_steps(graph)
    half, _ = train(graph, steps[:2], first, data_parallel=3)
    resumed, _ = train(graph, steps[2:], second, data_parallel=2, state=half)
    whole, _ = train(graph, steps, CPU)
    assert_same_tensors(resumed.weights, whole.weights)
    assert_same_tensors(resumed.moments, whole.moments, atol=1e-7, rtol=1e-3)
    assert (resumed.step, resumed.updates) == (4, 4)


def test_a_graph_on_the_meta_device_takes_its_weights_from_the_state():
    graph = small_graph(layers=1)
    state = State({name: tensor.detach() for name, tensor in graph.named_parameters()})
    empty = graph.copy_with(lambda name, t: t.to("meta") if name in state.weights else t)
    steps = random_steps(graph)
    trained, _ = train(empty, steps, ipus(), state=state)
    assert_same_tensors(trained.weights, train_unsplit(graph, steps)[0])


def test_writing_weights_while_attached_keeps_the_moments():
    graph = small_graph(layers=1)
    steps = random_steps(graph)
    zeros = {name: torch.zeros_like(tensor) for name, tensor in graph.named_parameters()}
    with make_session(graph, ipus(), data_parallel=2) as session:
        session.run_steps(steps)
        session.write_weights(zeros)
        state = copied_state(session)
    assert_same_tensors(state.weights, zeros, atol=0, rtol=0)
    assert_same_tensors(state.moments, train(graph, steps, CPU)[0].moments, atol=1e-7, rtol=1e-3)


def test_training_and_evaluation_take_turns_on_the_same_ipus(two_ipus):
    graph = small_graph(layers=2)
    steps, questions = random_steps(graph), random_rows(graph, 5, seed=9)
    training = make_session(graph, two_ipus, data_parallel=2)
    evaluation = make_session(graph, two_ipus, data_parallel=2, optimizer=None)
    assert machine.attached_ipus() == 0
    for done in (2, 4):
        with training:
            training.run_steps(steps[done - 2 : done])
            with pytest.raises(UserError, match="cannot attach"), evaluation:
                pass
        evaluation.write_weights(training.state().weights)
        with evaluation:
            logits = evaluation.run(questions)["start_logits"]
        weights, _, _ = train_unsplit(graph, steps[:done])
        trained = graph.copy_with(lambda name, tensor, weights=weights: weights.get(name, tensor))
        expected = unsplit_outputs(trained, questions)["start_logits"]
        torch.testing.assert_close(torch.tensor(logits), expected, atol=1e-4, rtol=0)
    assert machine.attached_ipus() == 0


def test_an_interruption_between_steps_loses_nothing():
    graph = small_graph(layers=1)
    steps = random_steps(graph)[:1]
    session = make_session(graph, ipus())
    with pytest.raises(KeyboardInterrupt), session:
        session.run_steps(steps)
        raise KeyboardInterrupt
    assert_same_tensors(session.state().weights, train_unsplit(graph, steps)[0])


def test_state_is_withheld_after_an_interrupted_call(monkeypatch):
    def interrupted(session, inputs):
        raise KeyboardInterrupt

    graph = small_graph(layers=1)
    session = make_session(graph, ipus())
    monkeypatch.setattr(popxl.Session, "run", interrupted)
    with pytest.raises(KeyboardInterrupt), session:
        session.run(random_steps(graph)[0])
    assert machine.attached_ipus() == 0
    with pytest.raises(UserError, match="cut short"):
        session.state()


def test_ipus_are_counted_whether_attached_or_not(two_ipus):
    with make_session(small_graph(layers=1), two_ipus):
        assert (count_ipus(emulated=True), instance_position(emulated=True)) == (2, (0, 1))


def test_too_few_ipus_to_compile_for(two_ipus):
    with pytest.raises(UserError, match=r"4 IPU.*POPXL_OFFLINE_DEVICE"):
        make_session(small_graph(layers=1), ipus(4), data_parallel=4)
