"""The SDK's cache hashes no constant's value, and does hash the device's size."""

import dataclasses

import pytest
import torch
from torch import nn

from graphs import Graph, Stream
from ipu_lm.program.target import IpuOptions
from tests.backends.poptorch.targets import FLOAT32
from tests.support import ADAMW, make_session, small_graph


class Head(nn.Module):
    def __init__(self, factor, shift):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(3))
        self.factor, self.shift = factor, torch.full((3,), shift)

    def forward(self, values):
        return {"loss": (values * self.weight * self.factor + self.shift).sum(-1)}


@pytest.fixture
def cached(tmp_path):
    return dataclasses.replace(FLOAT32, ipu=IpuOptions(cache_dir=str(tmp_path)))


@pytest.mark.parametrize("optimizer", [ADAMW, None], ids=["training", "inference"])
def test_a_changed_constant_is_another_program(optimizer, cached, tmp_path):
    streams = {"values": Stream((3,), torch.float32)}, {"loss": Stream((), torch.float32)}
    counts = []
    for factor, shift in (0.5, 1.0), (0.5, 1.0), (0.3, 1.0), (0.5, 2.0):
        graph = Graph({"head": Head(factor, shift)}, *streams)
        with make_session(graph, cached, optimizer=optimizer):
            counts.append(len(list(tmp_path.iterdir())))
    assert counts == [1, 1, 2, 3]


class Masked(nn.Module):
    def __init__(self, mask):
        super().__init__()
        self.register_buffer("mask", torch.tensor(mask))

    def forward(self, values):
        return {"kept": values.masked_fill(self.mask, 0)}


def test_a_changed_buffer_is_another_program(cached):
    stream, ones = Stream((2,), torch.float32), torch.ones(1, 2).numpy()
    for mask in [True, False], [False, True]:
        graph = Graph({"head": Masked(mask)}, {"values": stream}, {"kept": stream})
        with make_session(graph, cached, optimizer=None) as session:
            assert session.run({"values": ones})["kept"].tolist() == [mask[::-1]]


@pytest.mark.parametrize("split, compilations", [((1, 2), 1), ((1, 1, 1), 2)])
def test_a_second_compilation_is_announced(split, compilations, cached, tmp_path, caplog):
    with make_session(small_graph(), cached, layers_per_ipu=split, data_parallel=1):
        assert len(list(tmp_path.iterdir())) == compilations
    assert ("uses 3 IPUs and PopTorch reserves 4" in caplog.text) == (compilations == 2)
