"""A vocabulary cut into slices: the same gradients and state, in less memory."""

import dataclasses

import pytest
import torch

import ipu_lm
from benchmarks.planner_vocabulary import weightless_graph
from graphs.capture.sliced_graph import SlicedGraph
from graphs.pretraining import Heads, pretraining_graph
from ipu_lm.core.errors import UserError
from ipu_lm.program.costs import GraphCosts
from ipu_lm.program.optimizer import Optimizer
from ipu_lm.program.target import Target
from tests import support
from tests.families import assert_trains_like_the_model
from tests.program.language_models import (
    PADDING,
    capped,
    language_model,
    mixing_classes,
    shifted,
    with_accuracy,
)
from tests.program.planning import described, planned
from tests.support import LENGTH, VOCABULARY, assert_same_tensors, random_rows, random_steps

POPXL, POPTORCH = (Target(name, 8, emulated=True) for name in ("popxl", "poptorch"))
EXECUTIONS = {
    "phased": (Target(), {"offload": "disk"}),
    "pipelined": (Target(), {"pipeline_stages": 5, "recompute": True}),
    "popxl": (POPXL, {"data_parallel": 2}),
    "poptorch": (POPTORCH, {"layers_per_ipu": (0, 2)}),
    "poptorch, slices on several IPUs": (POPTORCH, {"pipeline_stages": 4}),
}


def assert_unsliced_gradients(graph, target, **execution):
    rows = random_rows(graph, 7)
    rows["input_ids"][0, :6] = [0, 12, 13, 24, 25, 36]  # each slice's first and last
    rows["input_ids"][1, :2] = PADDING
    found = support.gradients(graph, rows, target, vocabulary_slices=3, **execution)
    assert_same_tensors(found, support.unsplit_gradients(graph, rows), atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("execution", EXECUTIONS)
def test_slices_give_the_unsliced_gradients(execution, tied):
    target, settings = EXECUTIONS[execution]
    assert_unsliced_gradients(language_model(tied=tied), target, **settings)


@pytest.mark.parametrize("score", [shifted, capped, with_accuracy])
def test_no_stage_holds_the_logits_of_all_classes(score):
    graph = language_model(score)
    costs = GraphCosts(SlicedGraph(graph, 3, ["loss"]))
    assert max(cost.largest for cost in costs.stages) == LENGTH * 13
    assert_unsliced_gradients(graph, Target())


@pytest.mark.slow
@pytest.mark.parametrize("target", [Target(), POPXL, POPTORCH], ids=lambda target: target.backend)
def test_slices_train_and_infer_in_half_precision(target):
    graph = language_model(with_accuracy if target is POPXL else shifted)
    graph.head.decoder.bias.data[30] = 20  # Its exponential overflows float16.
    rows = random_rows(graph, 7)
    half = dataclasses.replace(target, precision=target.spec.precisions[-1])
    found = support.gradients(graph, rows, half, vocabulary_slices=3)
    for name, expected in support.unsplit_gradients(graph, rows).items():
        assert (found[name] - expected).norm() < 0.05 * expected.norm(), name
    with support.make_session(graph, half, optimizer=None, vocabulary_slices=3) as session:
        losses = torch.tensor(session.run(rows)["loss"])
    assert torch.allclose(losses, support.unsplit_outputs(graph, rows)["loss"], rtol=0.05)


def test_a_head_that_mixes_classes_gets_the_whole_table():
    assert_unsliced_gradients(language_model(mixing_classes), POPTORCH, pipeline_stages=2)


def test_a_table_that_a_hook_reaches_by_a_closure_is_whole_there():
    graph = language_model()
    word = graph.embeddings.word
    graph.layer1[0].register_forward_hook(lambda _, __, result: result + word.weight[-1])
    graph = graph.copy_with(lambda name, tensor: tensor)
    rows = random_rows(graph, 4)
    graph(**{name: torch.tensor(rows[name]) for name in rows})["loss"].sum().backward()
    expected = {name: each.grad for name, each in graph.named_parameters()}
    assert_same_tensors(support.gradients(graph, rows, vocabulary_slices=3), expected)


def test_the_built_in_pretraining_head_is_sliced_too():
    config = support.small_config(layers=1)
    graph = pretraining_graph(config, LENGTH, Heads(slots=3))
    sliced = SlicedGraph(graph, 3, graph.outputs)
    assert sliced.stage_names[-3:] == ("head[0]", "head[1]", "head[2]")
    streams = {
        name: torch.randint(1, 2 if "type" in name else LENGTH, (4, *stream.shape)).to(stream.dtype)
        for name, stream in graph.inputs.items()
    }
    streams["masked_weights"].fill_(1)
    graph.head.masked_lm.decoder.bias.data[streams["masked_ids"][0, 0]] = 100
    expected = graph(**streams)
    assert expected["masked_lm_correct"].sum() > 0
    assert_same_tensors(sliced(**streams), expected)


def test_each_slice_of_a_tied_head_returns_to_the_ipu_of_its_rows():
    program = planned(language_model(), POPTORCH, vocabulary_slices=3, pipeline_stages=4)
    holders = [
        {block.device for block in program.blocks if name in block.parameters}
        for name in (f"embeddings.word.weight[{index}]" for index in range(3))
    ]
    assert all(len(devices) == 1 for devices in holders) and len(set.union(*holders)) > 1


@pytest.mark.parametrize("target", [Target(), POPXL, POPTORCH], ids=lambda target: target.backend)
def test_the_state_shows_no_slicing_and_resumes_with_any(target):
    graph = language_model()
    steps, state = random_steps(graph), None
    for step, (place, slices) in zip(
        steps, [(target, 3), (Target(), 1), (target, 2), (Target(), 4)]
    ):
        state, _ = support.train(graph, [step], place, state=state, vocabulary_slices=slices)
    assert list(state.weights) == [name for name, _ in graph.named_parameters()]
    assert_same_tensors(state.weights, support.train_unsplit(graph, steps)[0])


@pytest.mark.parametrize("token", [-1, VOCABULARY])
def test_a_token_outside_the_vocabulary_is_still_an_error(token):
    graph = language_model()
    rows = random_rows(graph, 2)
    rows["input_ids"][0, 0] = token
    with pytest.raises(IndexError):
        support.gradients(graph, rows, vocabulary_slices=3)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        return values * 1

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


@pytest.mark.parametrize(
    ("graph", "settings", "message"),
    [
        (language_model(), {"optimizer": Optimizer("lamb")}, "would change what is learned: LAMB"),
        (language_model(), {"vocabulary_slices": 38}, "at least as many rows"),
        (language_model(lambda x, y: shifted(Reversed.apply(x), y)), {}, "custom gradient"),
    ],
)
def test_slicing_that_would_change_the_result_is_refused(graph, settings, message):
    with pytest.raises(UserError, match=message):
        described(graph, **{"vocabulary_slices": 3, **settings})


@pytest.mark.parametrize(
    ("family", "backend"),
    [
        ("gpt2", "cpu"),
        pytest.param("gpt2", "poptorch", marks=pytest.mark.slow),
        pytest.param("bert", "popxl", marks=pytest.mark.slow),
        pytest.param("bart", "cpu", marks=pytest.mark.slow),
    ],
)
def test_a_sliced_transformers_model_has_its_own_gradients(family, backend):
    emulate = backend != "cpu"
    assert_trains_like_the_model(family, backend=backend, emulate=emulate, vocabulary_slices=3)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["popxl", "poptorch"])
def test_xlm_r_fits_a_pod16_only_because_it_is_sliced(backend):
    graph = weightless_graph("XLM-R-base", layers=2)
    settings = {"backend": backend, "target": "pod16", "micro_batch_size": 1}
    plan = ipu_lm.plan(graph, **settings)
    assert plan.problem is None and plan.program.vocabulary_slices > 1
    whole = ipu_lm.plan(graph, vocabulary_slices=1, **settings)
    assert whole.problem.endswith(f"fit with --vocabulary_slices {plan.program.vocabulary_slices}")
