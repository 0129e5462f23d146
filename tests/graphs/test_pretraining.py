"""Execution never changes what a pre-training graph learns or reports."""

import copy
import dataclasses
import functools

import numpy as np
import pytest
import torch

from ipu_lm.core.errors import UserError
from ipu_lm.program.target import IpuOptions, Target
from tests.pretraining import FAMILIES, PAIRS, objectives_for, random_examples, small_objectives
from tests.program.planning import BASE, LARGE, described, ipus
from tests.support import (
    CPU,
    assert_same_tensors,
    gradients,
    make_session,
    train,
    train_unsplit,
    unsplit_gradients,
    unsplit_outputs,
)

POPXL = Target("popxl", 4, precision="float32", emulated=True)
POPTORCH = Target("poptorch", 4, precision="float32", emulated=True)
EXECUTIONS = {
    "phased": (CPU, {"layers_per_phase": 1}),
    "pipelined": (CPU, {"layers_per_ipu": (1, 1), "data_parallel": 2}),
    "popxl": (POPXL, {"data_parallel": 2, "micro_batch_size": 3}),
    "poptorch": (POPTORCH, {"layers_per_ipu": (0, 2)}),
}


@functools.lru_cache(maxsize=None)
def reference(family):
    objectives = small_objectives(family)
    tasks = (1, 2, 0) if family == "ernie" else (0, 0)
    steps = [
        {**objectives.streams(random_examples(5 - seed, task, seed)), "learning_rate": 0.01}
        for seed, task in enumerate(tasks)
    ]
    return objectives.graph, steps, train_unsplit(objectives.graph, steps)[0]


@pytest.mark.parametrize("execution", EXECUTIONS)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_execution_gives_the_unsplit_models_weights(family, execution):
    """The tied output and ALBERT's layers each get one summed gradient and one update."""
    (graph, steps, expected), (target, settings) = reference(family), EXECUTIONS[execution]
    state, _ = train(graph, steps, target, rows=5, **settings)
    assert_same_tensors(state.weights, expected)
    assert {key.partition("/")[2] for key in state.moments} == set(expected)


@pytest.mark.parametrize("execution", ["phased", "popxl", "poptorch"])
@pytest.mark.parametrize("family", ["ernie", "skep"])
def test_every_execution_gives_the_unsplit_models_outputs(family, execution):
    (graph, steps, _), (target, settings) = reference(family), EXECUTIONS[execution]
    streams = {name: steps[0][name].copy() for name in graph.inputs}
    graph, streams["masked_ids"][:, 0] = copy.deepcopy(graph), 5
    graph.head.masked_lm.decoder.bias.data[5] = 100  # so that some answers are right
    with make_session(graph, target, rows=5, optimizer=None, **settings) as session:
        outputs = session.run(streams)
    expected = unsplit_outputs(graph, streams)
    assert expected["masked_lm_correct"].sum() > 0
    assert_same_tensors({name: torch.tensor(outputs[name]) for name in expected}, expected)


def test_shared_layers_cannot_span_ipus_on_poptorch():
    with pytest.raises(UserError, match=r"shared weight on one IPU.*--backend popxl"):
        make_session(small_objectives("albert").graph, POPTORCH, layers_per_ipu=(1, 1))


@pytest.mark.parametrize("execution", ["phased", "popxl", "poptorch"])
def test_rows_without_labels_are_finite_in_half_precision(execution):
    """Filler, an example with nothing to predict, and one in which nothing is visible."""
    objectives, (target, settings) = small_objectives("skep"), EXECUTIONS[execution]
    none = np.zeros(0, int)
    labels = ("masked_positions", "masked_ids", "masked_weights", "polarities", "pair_ids")
    first, second = (
        dataclasses.replace(e, **dict.fromkeys(labels, none)) for e in random_examples(2)
    )
    second.visible[:] = False
    streams = {
        name: np.concatenate([rows, np.zeros_like(rows)])
        for name, rows in objectives.streams([first, second]).items()
    }
    # On a CPU, torch 2.0 has no float16 kernels.
    half = dataclasses.replace(target, precision=target.spec.precisions[-1])
    found = gradients(objectives.graph, streams, half, **settings)
    assert_same_tensors(found, {name: torch.zeros_like(each) for name, each in found.items()}, 0, 0)


def test_filler_rows_change_no_gradient():
    objectives = small_objectives("bert")
    graph, streams = objectives.graph, objectives.streams(random_examples(3))
    filled = {name: np.concatenate([np.zeros_like(rows), rows]) for name, rows in streams.items()}
    assert_same_tensors(unsplit_gradients(graph, filled), unsplit_gradients(graph, streams))


def test_a_task_groups_step_costs_its_own_weighted_means():
    objectives = small_objectives("ernie")

    def figures(task):
        streams = objectives.streams(random_examples(4, task))
        outputs = unsplit_outputs(objectives.graph, streams)
        sums = {name: each.sum().item() for name, each in outputs.items()}
        return sums["loss"], objectives.figures(objectives.weights(streams), sums)

    loss, shown = figures(1)
    assert loss == pytest.approx(0.3 * shown["masked_lm_loss"] + 0.5 * shown["order_loss"])
    assert shown["order_loss"] == pytest.approx(np.log(5), rel=0.3)
    loss, shown = figures(2)
    assert set(shown) == {"near.far_loss", "near.far_accuracy"}
    assert loss == pytest.approx(2 * shown["near.far_loss"])


# Graphcore's configs_pretraining.yml, on 16 IPUs: the split, micro-batch and accumulation. Last is
# the micro-batch of its phased program.
@pytest.mark.parametrize(
    ("config", "length", "split", "size", "accumulation", "phased_size"),
    [
        (BASE, 128, (0, 4, 4, 4), 32, 512, 8),
        (BASE, 512, (0, 4, 4, 4), 8, 512, 2),
        (LARGE, 128, (3, 7, 7, 7), 8, 2048, 8),
        (LARGE, 512, (3, 7, 7, 7), 2, 2048, 2),
    ],
)
def test_shipped_placements_fit(config, length, split, size, accumulation, phased_size):
    with torch.device("meta"):
        graph = objectives_for(config, PAIRS, length, 20 if length == 128 else 76).graph
    batch = {"rows": 4 * size * accumulation, "micro_batch_size": size, "data_parallel": 4}
    assert described(graph, ipus("poptorch", 16), layers_per_ipu=split, **batch).problem is None
    phased = {"rows": 2048, "micro_batch_size": phased_size, "data_parallel": 16}
    target = ipus("popxl", 16, ipu=IpuOptions(io_tiles=64))
    assert described(graph, target, **phased).problem is None
