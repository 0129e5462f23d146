"""State in and out, repeatable dropout, the executable cache, and taking turns."""

import dataclasses

import numpy as np
import pytest
import torch

from ipu_lm.core.errors import UserError
from ipu_lm.core.state import State
from ipu_lm.emulator import machine, poptorch
from ipu_lm.program.target import IpuOptions
from tests.backends.poptorch.targets import FLOAT16, FLOAT32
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

SPLIT = {"layers_per_ipu": (1, 2)}


def start_of(graph, seed=0):
    return State({name: tensor.detach() for name, tensor in graph.named_parameters()}, seed=seed)


@pytest.mark.parametrize("first, second", [(CPU, FLOAT32), (FLOAT32, CPU), (FLOAT32, FLOAT32)])
def test_a_state_resumes_on_another_back_end(first, second):
    graph = tied_graph()
    steps = random_steps(graph)
    halfway, _ = train(graph, steps[:2], first, **SPLIT)
    final, _ = train(graph, steps[2:], second, state=halfway, layers_per_ipu=(2, 1))
    assert_same_tensors(final.weights, train_unsplit(graph, steps)[0])
    assert_same_tensors(final.moments, train(graph, steps)[0].moments, atol=1e-7)
    assert (final.step, final.updates) == (4, 4)


def test_bias_correction_counts_updates_not_steps():
    graph = small_graph()
    steps = random_steps(graph)
    skipped_some = dataclasses.replace(train(graph, steps[:1])[0], step=9)
    final, _ = train(graph, steps[1:], FLOAT32, state=skipped_some)
    assert_same_tensors(final.weights, train_unsplit(graph, steps)[0])
    assert (final.step, final.updates) == (12, 4)


def test_a_state_can_be_read_before_attaching():
    graph = small_graph()
    given, _ = train(graph, random_steps(graph))
    state = make_session(graph, FLOAT32, state=given).state()
    assert_same_tensors({**state.weights, **state.moments}, {**given.weights, **given.moments})


@pytest.mark.parametrize("target", [FLOAT32, FLOAT16], ids=str)
def test_a_resumed_run_repeats_dropout_and_rounding(target):
    graph = small_graph(dropout=0.3)
    steps = random_steps(graph)
    whole, _ = train(graph, steps, target, state=start_of(graph, seed=5), **SPLIT)
    halfway, _ = train(graph, steps[:2], target, state=start_of(graph, seed=5), **SPLIT)
    resumed, _ = train(graph, steps[2:], target, state=halfway, **SPLIT)
    assert_same_tensors(resumed.weights, whole.weights, atol=0, rtol=0)


def test_each_seed_and_step_has_masks_of_its_own():
    graph = small_graph(dropout=0.3)
    steps = [{**random_rows(graph, 7), "learning_rate": 0.0}] * 2
    host_generator = torch.get_rng_state()
    runs = [train(graph, steps, FLOAT32, state=start_of(graph, seed))[1] for seed in (0, 1)]
    assert len({float(outputs["loss"].sum()) for run in runs for outputs in run}) == 4
    assert torch.equal(torch.get_rng_state(), host_generator)


def test_compiling_fills_the_cache_once_for_any_seed_rate_and_weights(tmp_path):
    target = dataclasses.replace(FLOAT16, ipu=IpuOptions(cache_dir=str(tmp_path / "cache")))
    graph = small_graph(dropout=0.1)
    make_session(graph, target, **SPLIT).close()
    compiled = list((tmp_path / "cache").iterdir())
    assert len(compiled) == 1

    state, _ = train(graph, random_steps(graph), target, state=start_of(graph, seed=7), **SPLIT)
    make_session(graph, target, state=state, loss_scaling=8.0, **SPLIT).close()
    assert list((tmp_path / "cache").iterdir()) == compiled
    make_session(graph, target, layers_per_ipu=(2, 1)).close()
    assert len(list((tmp_path / "cache").iterdir())) == 2


@pytest.fixture
def two_ipus(free_machine):
    free_machine.configure(2)


def test_training_and_evaluation_take_turns_on_the_same_ipus(two_ipus):
    graph = small_graph()
    steps, rows = random_steps(graph), random_rows(graph, 5, seed=9)
    training = make_session(graph, FLOAT32, **SPLIT)
    with training:
        evaluation = make_session(graph, FLOAT32, optimizer=None, **SPLIT)
        with pytest.raises(UserError, match="cannot take its IPUs"), evaluation:
            pass
    for done, step in enumerate(steps, 1):
        with training:
            training.run(step)
        evaluation.write_weights(training.state().weights)
        with evaluation:
            loss = evaluation.run(rows)["loss"]
        reference = small_graph()
        reference.load_state_dict(train_unsplit(graph, steps[:done])[0])
        np.testing.assert_allclose(loss, unsplit_outputs(reference, rows)["loss"].detach(), 1e-4)
    assert machine.attached_ipus() == 0


def test_writing_weights_keeps_the_moments():
    graph = small_graph()
    steps, states = random_steps(graph), []
    for target in (CPU, FLOAT32):
        with make_session(graph, target) as session:
            session.run_steps(steps[:2])
            session.write_weights(start_of(graph).weights)
            session.run_steps(steps[2:])
            states.append(copied_state(session))
    assert_same_tensors(states[1].weights, states[0].weights)


def test_settings_that_change_only_memory_reach_the_sdk(monkeypatch):
    seen, wrap = [], poptorch.trainingModel

    def spy(model, options, optimizer):
        seen.append(options.toDict())
        return wrap(model, options, optimizer)

    monkeypatch.setattr(poptorch, "trainingModel", spy)
    target = dataclasses.replace(FLOAT16, ipu=IpuOptions(available_memory_proportion=(0.1, 0.4)))
    make_session(tied_graph(), target, offload="ram", data_parallel=2, **SPLIT).close()
    assert seen[-1]["available_memory_proportion"] == {0: 0.1, 1: 0.4}
    assert seen[-1]["location_optimizer"] == {"onChip": 0, "useReplicatedTensorSharding": 1}
    assert seen[-1]["enableStochasticRounding"]
