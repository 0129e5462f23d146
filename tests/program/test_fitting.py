"""What fits where, by the estimate, and what is suggested when nothing does."""

import dataclasses
import re

import pytest
import torch

from ipu_lm.core.errors import UserError
from ipu_lm.program.target import NAMED_SYSTEMS, IpuOptions, Target
from tests.program.planning import BASE, LARGE, described, ipus, layer_counts, planned, squad_graph
from tests.support import small_graph

# Graphcore's configs_squad.yml, on 16 IPUs: the split, micro-batch, accumulation and replicas.
SHIPPED = {
    "squad_base_384": (BASE, (0, 4, 4, 4), 1, 8, 4),
    "squad_large_384": (LARGE, (2, 3, 3, 3, 3, 3, 3, 4), 4, 32, 2),
    "squad_large_384_4x4": (LARGE, (3, 7, 7, 7), 2, 64, 4),
}
SIX = small_graph(layers=6)
# A layer holds more than its inputs for a whole step, so that finer phases need less memory.
WIDE = small_graph(layers=6, feed_forward_size=80)


@pytest.mark.parametrize("name", SHIPPED)
def test_shipped_placements_fit_and_ours_are_no_worse_balanced(name):
    config, split, size, accumulation, replicas = SHIPPED[name]
    graph, target = squad_graph(config), ipus("poptorch", 16)
    rows = size * accumulation * replicas
    batch = {"rows": rows, "micro_batch_size": size, "data_parallel": replicas}
    shipped = described(graph, target, layers_per_ipu=split, **batch)
    ours = described(graph, target, **batch)
    assert shipped.problem is None and ours.problem is None
    assert shipped.program.batch.micro_batches == accumulation
    assert len(layer_counts(ours.program)) == len(split)
    assert max(layer_counts(ours.program)) <= max(split)
    assert ours.idle_share <= shipped.idle_share


@pytest.mark.parametrize("config", [BASE, LARGE])
def test_shipped_phased_programs_fit(config):
    target = ipus("popxl", 16, ipu=IpuOptions(io_tiles=64))
    plan = described(squad_graph(config), target, rows=128, micro_batch_size=4, data_parallel=16)
    assert plan.problem is None
    assert len(plan.program.blocks) == config.layers + 2


@pytest.mark.parametrize(
    ("backend", "unsplit"), [("poptorch", "layers_per_ipu"), ("popxl", "layers_per_phase")]
)
def test_bert_large_does_not_fit_on_one_ipu_unsplit(backend, unsplit):
    with pytest.raises(UserError, match=r"IPU 0 needs an estimated .* GB but has 941 MB; it would"):
        planned(squad_graph(LARGE), ipus(backend, 1), micro_batch_size=1, **{unsplit: 24})


def test_an_embedding_table_is_updated_in_slices_on_popxl():
    """Whole, with its gradient and moments, this table would take 1.1 GB."""
    wide = dataclasses.replace(BASE, vocab_size=100_000, layers=1)
    plan = described(squad_graph(wide), ipus("popxl", 1), micro_batch_size=1)
    assert plan.problem is None
    assert plan.memory[0].kinds["moments"] == 0


def test_bert_large_fills_64_ipus():
    program = planned(squad_graph(LARGE), ipus("poptorch", 64), rows=1024, micro_batch_size=2)
    assert len(program.devices) * program.batch.replicas == 64


def test_state_takes_sixteen_bytes_a_parameter_on_a_cpu():
    kinds = described(SIX).memory[0].kinds
    parameters = sum(tensor.numel() for tensor in SIX.parameters())
    assert kinds["weights"] + kinds["gradients"] + kinds["moments"] == 16 * parameters


def test_frozen_parameters_and_inference_have_no_gradients_or_moments():
    frozen = small_graph(layers=6).requires_grad_(False)
    for plan in described(frozen), described(SIX, optimizer=None):
        assert plan.memory[0].kinds["gradients"] == plan.memory[0].kinds["moments"] == 0


def test_ipu_replicas_share_the_moments():
    one, four = (
        described(SIX, ipus("poptorch", 8), layers_per_ipu=3, data_parallel=replicas).memory[0]
        for replicas in (1, 4)
    )
    assert one.kinds["moments"] == 4 * four.kinds["moments"] > 0


def needs(graph=SIX, **settings):
    return described(graph, **settings).memory[0].total


@pytest.mark.parametrize(("fitting", "phases"), [(6, 1), (3, 4), (2, 5), (1, 8)])
def test_auto_takes_the_fewest_phases_that_fit(fitting, phases):
    program = planned(WIDE, Target(memory=needs(WIDE, layers_per_phase=fitting)))
    assert (len(program.blocks), program.offload) == (phases, "none")


@pytest.mark.parametrize(
    ("backend", "host_memory", "offload"),
    [("cpu", 10**9, "disk"), ("cuda", 10**9, "ram"), ("cuda", 1000, "disk")],
)
def test_auto_offloads_what_does_not_fit(backend, host_memory, offload):
    memory = needs(WIDE, target=Target(backend), layers_per_phase=1) - 1
    assert planned(WIDE, Target(backend, memory=memory, host_memory=host_memory)).offload == offload


def test_a_pipeline_recomputes_only_to_fit():
    memory = needs(layers_per_ipu=2)
    assert not planned(SIX, Target(memory=memory), layers_per_ipu=2).recompute
    assert planned(SIX, Target(memory=memory - 1), layers_per_ipu=2).recompute


def suggested(problem):
    """The flags at the end of a message, as settings."""
    changes = {}
    for name, text in re.findall(r"--(\w+) ([^-]+)", problem.split("would fit with")[1]):
        values = [int(w) if w.isdigit() else {"True": True}.get(w, w) for w in text.split()]
        changes[name] = values[0] if len(values) == 1 else tuple(values)
    return changes


def tight(target, share, **settings):
    """The target with a share of the memory that these settings need, apart from the reserve."""
    usage = described(SIX, target, **settings).memory[0]
    tensors = usage.total - usage.kinds["reserved"]
    return dataclasses.replace(target, memory=int(share * tensors)), settings


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (tight(Target(), 0.9, layers_per_phase=6), {"layers_per_phase"}),
        (tight(Target(), 0.9, layers_per_ipu=3, recompute=False), {"recompute"}),
        (tight(Target(), 0.9, offload="disk"), {"micro_batch_size"}),
        (
            tight(Target(), 0.05, layers_per_phase=6, micro_batch_size=16),
            {"layers_per_phase", "micro_batch_size"},
        ),
        (tight(ipus("poptorch", 4), 0.9, layers_per_ipu=6), {"layers_per_ipu"}),
        (tight(ipus("popxl", 1, "float32"), 1.1, micro_batch_size=1), {"precision"}),
        (tight(ipus("poptorch", 1), 0.3, micro_batch_size=1), {"backend", "schedule"}),
    ],
)
def test_the_remedy_fits(case, expected):
    target, settings = case
    with pytest.raises(UserError, match="needs an estimated") as refusal:
        planned(SIX, target, **settings)
    assert described(SIX, target, **settings).problem == str(refusal.value)
    changes = suggested(str(refusal.value))
    assert set(changes) == expected
    target = dataclasses.replace(
        target,
        backend=changes.get("backend", target.backend),
        precision=changes.get("precision", target.precision),
        devices=NAMED_SYSTEMS.get(changes.get("target"), target.devices),
    )
    assert described(SIX, target, **{**settings, **changes}).problem is None


def test_popxl_is_not_suggested_for_an_lstm():
    graph = small_graph(layers=6)
    graph.head.lstm = torch.nn.LSTM(1, 1)
    target, settings = tight(ipus("poptorch", 1), 0.3, micro_batch_size=1)
    assert "popxl" not in described(graph, target, **settings).problem


def test_full_streaming_memory_is_relieved_by_larger_phases():
    plan = described(squad_graph(LARGE), ipus("popxl", 16), rows=65536)
    assert plan.problem.startswith("Streaming Memory needs")
    assert suggested(plan.problem) == {"layers_per_phase": 2}


def test_nothing_is_suggested_when_nothing_helps():
    with pytest.raises(UserError, match="no execution setting helps"):
        planned(SIX, Target(memory=100))


def test_too_many_io_tiles_are_named_as_the_cause():
    with pytest.raises(UserError, match=r"would fit with --io_tiles 0$"):
        planned(SIX, ipus("popxl", 4, ipu=IpuOptions(io_tiles=1400)), rows=64)
