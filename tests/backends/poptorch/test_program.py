"""The operations that PopTorch is given, where another form would be slow on an IPU."""

import dataclasses

import pytest
import torch

from graphs.pretraining import Heads, pretraining_graph
from ipu_lm.core.errors import UnsupportedStage
from ipu_lm.emulator import counters
from ipu_lm.program.target import IpuOptions
from tests.backends.poptorch.targets import FLOAT16, FLOAT32
from tests.backends.poptorch.test_stages import Stage, graph_of
from tests.support import ADAMW, make_session, random_steps, small_config, small_graph


def traced(graph, target):
    with make_session(graph, target) as session:
        return session.executor._model.wrapped._compiled.graph


@pytest.mark.parametrize("target, kind", [(FLOAT32, "erf"), (FLOAT16, "gelu")], ids=["32", "16"])
def test_gelu_is_exact_in_float32_and_poptorchs_own_in_float16(target, kind):
    names = {node.name for node in traced(small_graph(layers=1), target).nodes}
    assert names & {"erf", "gelu"} == {kind}


def test_the_masked_lm_head_looks_up_no_single_elements():
    graph = traced(pretraining_graph(small_config(layers=1), 16, Heads(3)), FLOAT16)
    lookups = [node for node in graph.nodes if node.name in ("gather", "index_select")]
    assert [node.name for node in lookups] == ["index_select"]
    assert graph.types[lookups[0].operands[0]].shape[1] == small_config().hidden_size


@pytest.mark.parametrize("optimizer", [ADAMW, None], ids=["training", "inference"])
def test_half_partials_reach_every_product(optimizer):
    graph = small_graph(layers=1)
    step = random_steps(graph)[0]
    if not optimizer:
        del step["learning_rate"]
    target = dataclasses.replace(FLOAT16, ipu=IpuOptions(half_partials=True))
    with counters.recording() as runs, make_session(graph, target, optimizer=optimizer) as session:
        session.run(step)
    (found,) = runs
    assert found.flops_with_half_partials > found.flops_with_float_partials == 0


@pytest.mark.parametrize("large", [2**32, torch.tensor([1, 2, 3, 2**32])], ids=["number", "tensor"])
def test_a_constant_beyond_32_bits_is_refused(large):
    stage = Stage(lambda self, x: self.layer(x) * (x.long() < large))
    with pytest.raises(UnsupportedStage, match=r"stage0 .*beyond 32 bits"):
        make_session(graph_of(stage), FLOAT32)
