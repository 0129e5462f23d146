"""Frozen weights come from their own files, cost no backward work, and come back as they were."""

import dataclasses
import os
from collections import Counter

import pytest
import torch
from safetensors.torch import save_file

from ipu_lm.core.base import Base, Weights
from ipu_lm.core.errors import UserError
from ipu_lm.core.state import State
from ipu_lm.core.storage import OpenedFile, StoredTensors
from ipu_lm.emulator import counters
from ipu_lm.program.planner import make_plan
from ipu_lm.program.settings import ExecutionSettings
from ipu_lm.program.target import Target
from tests import support
from tests.support import assert_same_tensors, make_session, random_steps, small_graph

POPXL, POPTORCH = (Target(name, 2, emulated=True) for name in ("popxl", "poptorch"))
ON_DISK = {"offload": "disk", "layers_per_phase": 1}
EXECUTIONS = {
    "resident": (support.CPU, {}),
    "phased": (support.CPU, {"layers_per_phase": 1}),
    "disk": (support.CPU, ON_DISK),
    "sliced": (support.CPU, {**ON_DISK, "vocabulary_slices": 2}),
    "pipelined": (support.CPU, {"pipeline_stages": 2}),
    "popxl": (POPXL, {}),
    "poptorch": (POPTORCH, {"pipeline_stages": 2}),
}


def partly_frozen(layers=2):
    """Only the last layer's norms and the head train. Its values are those of bfloat16."""
    graph = small_graph(layers).bfloat16().float()
    for name, parameter in graph.named_parameters():
        is_last_norm = name.startswith(f"layer{layers - 1}") and "norm" in name
        parameter.requires_grad_(is_last_norm or name.startswith("head"))
    return graph


def with_base(graph, folder):
    """All of the frozen weights but one are in a file."""
    tensors = {
        name: tensor.detach() if tensor.requires_grad else tensor.bfloat16()
        for name, tensor in graph.named_parameters()
    }
    *stored, _ = (name for name, tensor in graph.named_parameters() if not tensor.requires_grad)
    path = folder / "model.safetensors"
    save_file({name.upper(): tensors.pop(name) for name in stored}, path)
    spellings = {name: name.upper() for name in stored}
    base = Base(str(folder), None, OpenedFile.at(path), StoredTensors([path]), spellings)
    return Weights(tensors, base)


def count_reads(monkeypatch):
    reads, read = Counter(), StoredTensors._read
    monkeypatch.setattr(
        StoredTensors, "_read", lambda *given: reads.update([given[-1]]) or read(*given)
    )
    return reads


@pytest.mark.parametrize("name", EXECUTIONS)
def test_training_on_a_base_is_plain_torchs(tmp_path, name):
    (target, execution), graph = EXECUTIONS[name], partly_frozen()
    steps, weights = random_steps(graph)[:2], with_base(graph, tmp_path)
    expected = support.train_unsplit(graph, steps)[0]
    trained = {name for name, tensor in graph.named_parameters() if tensor.requires_grad}
    session = make_session(graph, target, state=State(weights), **execution)
    with session:
        session.run_steps(steps)
        state = session.state()
    assert_same_tensors({name: each.float() for name, each in state.weights.items()}, expected)
    assert {name for name, t in state.weights.items() if t.dtype != torch.bfloat16} == trained
    assert {key.partition("/")[2] for key in state.moments} == trained
    assert state.weights.base.is_same(weights.base)
    session.close()


@pytest.mark.parametrize("name", ["resident", "disk", "popxl", "poptorch"])
def test_half_precision_does_not_round_what_is_saved(name):
    (target, execution), graph = EXECUTIONS[name], small_graph(1)
    frozen = dict(graph.embeddings.requires_grad_(False).named_parameters("embeddings"))
    target = dataclasses.replace(target, precision=target.spec.precisions[-1])
    state, _ = support.train(graph, random_steps(graph)[:1], target, **execution)
    assert_same_tensors({name: state.weights[name] for name in frozen}, frozen, atol=0, rtol=0)


def test_a_base_is_streamed_and_never_copied_to_the_scratch_file(tmp_path, monkeypatch):
    graph, reads = partly_frozen(), count_reads(monkeypatch)
    weights = with_base(graph, tmp_path)
    session = make_session(graph, state=State(weights), **ON_DISK)
    trained = sum(tensor.numel() for tensor in graph.parameters() if tensor.requires_grad)
    assert not reads
    assert os.fstat(session.executor._store._file.fileno()).st_size == 3 * 4 * trained
    with session:
        session.run_steps(random_steps(graph)[:2])
        assert reads["LAYER0.QKV.WEIGHT"] == 2  # once a step, since it has no backward pass
        assert reads["LAYER1.QKV.WEIGHT"] == 4  # forward and backward, but not to update
        os.utime(tmp_path / "model.safetensors", (0, 0))
        with pytest.raises(UserError, match=r"model\.safetensors has changed while it was in use"):
            session.run_steps(random_steps(graph))
    session.close()


@pytest.mark.parametrize(("precision", "phases"), [("bfloat16", "auto"), ("float32", 1)])
def test_resident_weights_are_read_once_and_stay_narrow(tmp_path, monkeypatch, precision, phases):
    graph, reads = partly_frozen(), count_reads(monkeypatch)
    state, target = State(with_base(graph, tmp_path)), Target(precision=precision)
    session = make_session(graph, target, state=state, layers_per_phase=phases)
    with session:
        session.run_steps(random_steps(graph))
        session.write_weights(state.weights)
    assert set(reads.values()) == {1}
    assert session.executor._store.read("weights/layer0.qkv.weight").dtype == torch.bfloat16


@pytest.mark.parametrize("name", ["resident", "disk", "popxl", "poptorch"])
def test_another_base_replaces_the_first(tmp_path, name):
    (target, execution), graph = EXECUTIONS[name], partly_frozen(1)
    rows, state = support.random_rows(graph, 2), State(with_base(graph, tmp_path))
    session = make_session(graph, target, optimizer=None, state=state, **execution)
    with session:
        for folder, changed in (
            ("other", graph.layer0.qkv.weight),
            ("other", graph.head.span.weight),
        ):
            changed.data *= 2
            if not (tmp_path / folder).exists():
                (tmp_path / folder).mkdir()
                base = with_base(graph, tmp_path / folder).base
            session.write_weights(Weights(dict(graph.named_parameters()), base))
            expected = support.unsplit_outputs(graph, rows)["loss"].detach()
            torch.testing.assert_close(torch.tensor(session.run(rows)["loss"]), expected)
    session.close()


@pytest.mark.parametrize("target", [POPXL, POPTORCH], ids=lambda target: target.backend)
def test_an_ipu_runs_frozen_leading_layers_forward_only(target):
    def flops(layers, **arguments):
        graph = partly_frozen(layers)
        step = random_steps(graph)[0] if not arguments else support.random_rows(graph, 7)
        with counters.recording() as runs:
            support.train(graph, [step], target, **arguments)
        (counted,) = runs
        return counted.flops_with_float_partials

    assert flops(2) - flops(1) == flops(2, optimizer=None) - flops(1, optimizer=None) > 0


def test_the_planner_counts_no_master_copy_of_a_frozen_weight():
    graph, target = partly_frozen(), Target(precision="bfloat16")
    plan = make_plan(graph, target, ExecutionSettings(), rows=2, optimizer=support.ADAMW)
    (usage,) = plan.memory
    sizes = (each.numel() * (4 + 2 if each.requires_grad else 2) for each in graph.parameters())
    assert usage.kinds["weights"] == sum(sizes)
