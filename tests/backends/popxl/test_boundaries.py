"""Several tensors between stages, and the back ends that a refusal names."""

import numpy as np
import pytest
import torch
from torch import nn

from graphs import Graph, Stream
from ipu_lm.backends.custom import SUBSTITUTES
from ipu_lm.core.errors import UserError
from ipu_lm.program.target import Target
from tests.backends.popxl.common import ipus
from tests.support import (
    assert_same_tensors,
    gradients,
    make_session,
    unsplit_gradients,
    unsplit_outputs,
)

WIDTH = 6


class Start(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, WIDTH)

    def forward(self, ids):
        hidden = self.table(ids)
        # Its gradient is NaN unless the backward pass leaves it out, as torch does.
        never_read = (hidden * 0).sqrt()
        scale = torch.linspace(1, 2, WIDTH).expand(len(ids), 1, WIDTH)
        return hidden, hidden, ids > 2, ids + 1, scale, never_read


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, boundary):
        hidden, memory, mask, counts, scale, never_read = boundary
        hidden = self.linear(hidden * scale + memory * mask[..., None]).tanh()
        return hidden, memory, mask, counts, scale, never_read


class Swap(nn.Module):
    def forward(self, boundary):
        return (boundary[1], boundary[0], *boundary[2:])


class End(nn.Module):
    def __init__(self, table):
        super().__init__()
        self.table = table

    def forward(self, boundary):
        hidden, memory, _, counts, _, _ = boundary
        scores = (hidden * memory) @ self.table.weight.T
        return {"loss": (scores.square().mean(-1) / counts).sum(-1), "counts": counts}


def tuple_graph(layers=3):
    torch.manual_seed(0)
    start = Start()
    stages = {"start": start, **{f"layer{index}": Layer() for index in range(layers)}}
    stages.update(swap=Swap(), end=End(start.table))
    numbers = Stream((4,), torch.int64)
    return Graph(stages, {"ids": numbers}, {"loss": Stream((), torch.float32), "counts": numbers})


# Eight rows fill every micro-batch, since this loss isn't zero on filler.
ROWS = {"ids": np.random.default_rng(0).integers(0, 9, (8, 4))}


@pytest.mark.parametrize("frozen", [(), ("start", "layer0")], ids=str)
@pytest.mark.parametrize("layers_per_phase", [1, 2, 4])
def test_a_tuple_between_stages_gives_the_unsplit_gradients(layers_per_phase, frozen):
    graph = tuple_graph()
    for name in frozen:
        graph.get_submodule(name).requires_grad_(False)
    actual = gradients(graph, ROWS, ipus(), layers_per_phase=layers_per_phase, data_parallel=2)
    assert_same_tensors(actual, unsplit_gradients(graph, ROWS))


def test_a_tuple_has_the_unsplit_gradients_when_transfers_overlap():
    graph, target = tuple_graph(1), ipus(io_tiles=32)
    actual = gradients(graph, ROWS, target, layers_per_phase=1, data_parallel=1, micro_batch_size=2)
    assert_same_tensors(actual, unsplit_gradients(graph, ROWS))


@pytest.mark.parametrize("precision, atol", [("float32", 1e-5), ("float16", 2e-2)])
def test_a_tuple_between_stages_gives_the_unsplit_outputs(precision, atol):
    graph, target = tuple_graph(), ipus(precision=precision, io_tiles=32)
    with make_session(graph, target, rows=8, optimizer=None, layers_per_phase=1) as session:
        outputs = {name: torch.tensor(each) for name, each in session.run(ROWS).items()}
    assert_same_tensors(outputs, unsplit_outputs(graph, ROWS), atol=atol)


def test_layers_between_tuples_share_their_graphs():
    def operations(layers):
        ir = make_session(tuple_graph(layers), ipus(), layers_per_phase=1).executor.ir
        return sum(len(each._ops) for each in ir._graphs_in_use())

    assert operations(3) == operations(9)


class Applies(nn.Linear):
    def __init__(self, function):
        super().__init__(WIDTH, WIDTH)
        self.function = function

    def forward(self, x):
        return {"loss": self.function(super().forward(x)).sum(-1)}


@pytest.mark.parametrize(
    "backend, function, advice",
    [
        ("popxl", torch.atan, "poptorch, cpu or cuda"),
        ("popxl", torch.lgamma, "cpu or cuda"),
        ("poptorch", torch.lgamma, "cpu or cuda"),
        ("poptorch", lambda x: x.sinc(), "popxl, cpu or cuda"),
    ],
)
def test_a_refusal_names_the_back_ends_that_can_run_the_graph(
    monkeypatch, backend, function, advice
):
    monkeypatch.setitem(SUBSTITUTES["popxl"], "sinc", lambda x: x.sin() / x)
    streams = {"x": Stream((WIDTH,), torch.float32)}, {"loss": Stream((), torch.float32)}
    graph = Graph({"only": Applies(function)}, *streams)
    with pytest.raises(UserError, match=rf"\. Use --backend {advice}$"):
        make_session(graph, Target(backend, 4, emulated=True))


@pytest.mark.parametrize("backend", ["popxl", "poptorch"])
def test_an_input_beyond_32_bits_is_refused(backend):
    session = make_session(tuple_graph(), Target(backend, 4, emulated=True), rows=8, optimizer=None)
    with session, pytest.raises(UserError, match="'ids' has integers beyond 32 bits"):
        session.run({"ids": ROWS["ids"] + 2**32})
