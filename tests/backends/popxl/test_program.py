"""The compiled program: its size, the cache, failures to compile, and `poprun`."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from graphs import Graph, Stream
from ipu_lm.backends.popxl.builder import Builder
from ipu_lm.backends.popxl.executor import HostLayout
from ipu_lm.backends.sdk import count_ipus, instance_position
from ipu_lm.core.errors import UserError
from ipu_lm.core.state import State
from ipu_lm.emulator import popxl
from ipu_lm.program.program import Batch
from tests.backends.popxl.common import ipus
from tests.support import (
    ADAMW,
    assert_same_tensors,
    make_session,
    random_steps,
    small_graph,
    tied_graph,
    train,
    train_unsplit,
)


def operations(graph, io_tiles=32, **arguments):
    ir = make_session(graph, ipus(io_tiles=io_tiles), data_parallel=2, **arguments).executor.ir
    return sum(len(each._ops) for each in ir._graphs_in_use())


@pytest.mark.parametrize("arguments", [{}, {"optimizer": None}, {"layers_per_phase": 2}], ids=str)
def test_size_is_the_same_at_any_depth(arguments):
    shallow, deep = (operations(small_graph(layers, 0.1), **arguments) for layers in (4, 12))
    assert shallow == deep


def test_size_is_the_same_at_any_depth_with_shared_layers():
    shallow, deep = (operations(tied_graph(layers, share_layers=True)) for layers in (3, 12))
    assert shallow == deep


def test_size_is_the_same_for_any_accumulation_and_device_iterations():
    graph = small_graph(dropout=0.1)
    many = {"rows": 400, "device_iterations": 8}
    assert operations(graph, io_tiles=0, rows=4) == operations(graph, io_tiles=0, **many)
    assert operations(graph, rows=12) == operations(graph, **many)
    # One micro-batch has nothing to overlap with, and so goes without the I/O tiles.
    assert operations(graph, rows=4) == operations(graph, io_tiles=0, rows=4)


def test_layers_that_differ_do_not_share_a_graph():
    graph = small_graph()
    graph.layer1.output_norm.eps = 0.5
    steps = random_steps(graph)[:1]
    assert_same_tensors(train(graph, steps, ipus())[0].weights, train_unsplit(graph, steps)[0])


def test_replicas_hold_one_copy_of_the_state_between_them():
    graph = small_graph()
    ir = make_session(graph, ipus(), data_parallel=4).executor.ir
    held = 4 * sum(variable.nelms for variable in ir.main_graph.variables)
    # Weights and two moments, with a little padding.
    assert held == pytest.approx(3 * sum(t.numel() for t in graph.parameters()), rel=0.01)


def test_seed_step_weights_and_loss_scale_leave_the_program_as_it_is(tmp_path):
    graph = small_graph(layers=1, dropout=0.1)
    target = ipus(precision="float16", cache_dir=str(tmp_path))
    state, _ = train(graph, random_steps(graph), target)
    make_session(graph, target, state=dataclasses.replace(state, seed=7), loss_scaling=128.0)
    make_session(graph, target, state=State(state.weights, seed=-1))
    assert len(list(tmp_path.iterdir())) == 1
    make_session(graph, target, optimizer=dataclasses.replace(ADAMW, beta2=0.98))
    make_session(
        graph, ipus(4, "float16", cache_dir=str(tmp_path), available_memory_proportion=(0.1,))
    )
    assert len(list(tmp_path.iterdir())) == 3


def test_another_number_of_io_tiles_is_another_program(tmp_path):
    for tiles in 32, 64:
        make_session(small_graph(layers=1), ipus(io_tiles=tiles, cache_dir=str(tmp_path)))
    assert len(list(tmp_path.iterdir())) == 2


def test_a_cache_folder_that_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="--executable_cache_dir"):
        make_session(small_graph(layers=1), ipus(cache_dir=str(tmp_path / "file/cache")))


def test_constants_carry_their_values_in_their_names():
    """The SDK's cache hashes names, and would otherwise miss a changed constant."""
    builder = Builder(ipus())
    with builder.ir.create_empty_graph():
        one = builder.float32(0.999)
    with builder.ir.create_empty_graph():
        other, same = builder.float32(0.98), builder.float32(0.999)
    assert one.name == same.name != other.name


def test_running_out_of_memory_names_the_remedies(monkeypatch):
    class OutOfMemoryException(Exception):
        """As PopART names it."""

    def compile_and_fail(*args, **kwargs):
        raise OutOfMemoryException

    monkeypatch.setattr(popxl, "Session", compile_and_fail)
    with pytest.raises(UserError, match="lower --micro_batch_size"):
        make_session(small_graph(layers=1), ipus())


def test_poprun_decides_the_replicas(monkeypatch):
    monkeypatch.setenv("POPDIST_NUM_TOTAL_REPLICAS", "2")
    assert (count_ipus(emulated=True), instance_position(emulated=True)) == (2, (0, 1))
    graph = small_graph(layers=1)
    steps = random_steps(graph)
    state, _ = train(graph, steps, ipus(), data_parallel=2)
    assert_same_tensors(state.weights, train_unsplit(graph, steps)[0])
    with pytest.raises(UserError, match="poprun started 2 replicas"):
        make_session(graph, ipus(), data_parallel=4)


@pytest.mark.parametrize("instances", [1, 2, 4])
def test_each_instance_feeds_its_own_replicas_rows(instances):
    batch = Batch(micro_batch_size=2, micro_batches=3, replicas=4, device_iterations=2)
    stream = SimpleNamespace(shape=(2,), dtype=popxl.int32)
    steps = [np.arange(batch.rows), 100 + np.arange(batch.rows)]
    local = batch.replicas // instances
    for instance in range(instances):
        array = HostLayout(batch, instance, instances).rows_in(stream, steps)
        assert array.shape == ((6, local, 2) if local > 1 else (6, 2))
        for step, micro_batch, replica in np.ndindex(2, 3, local):
            rows = batch.rows_of(instance * local + replica, micro_batch)
            fed = array.reshape(2, 3, local, 2)[step, micro_batch, replica]
            np.testing.assert_array_equal(fed, steps[step][rows])


def test_under_several_instances_every_replica_returns_all_rows(monkeypatch):
    """This runs both instances' replicas in one session."""
    graph = small_graph(layers=1)
    step = random_steps(graph)[0]
    expected = train(graph, [step], ipus(), data_parallel=4, micro_batch_size=1)[1][0]["loss"]

    monkeypatch.setattr("ipu_lm.backends.popxl.builder.instance_position", lambda emulated: (0, 2))
    rows_out, seen = HostLayout.rows_out, []

    def as_each_instance(layout, array, row_shape):
        for instance, own in enumerate(np.split(array, 2, axis=1)):
            seen.append(rows_out(HostLayout(layout.batch, instance, 2), own, row_shape))
        return seen[0]

    monkeypatch.setattr(HostLayout, "rows_out", as_each_instance)
    train(graph, [step], ipus(), data_parallel=4, micro_batch_size=1)
    assert len(seen) == 2
    for rows in seen:
        np.testing.assert_array_equal(rows[0, :7], expected)


@pytest.mark.parametrize("rows, extended", [(2**10, None), (2**23, "true")])
def test_extended_memory_is_asked_for_only_beyond_16_gb(rows, extended):
    options = make_session(small_graph(), ipus(), rows=rows).executor.ir._options
    assert options.engineOptions.get("target.extendedMemory") == extended


class Picks(nn.Linear):
    def __init__(self, columns):
        super().__init__(4, 4)
        self.columns = torch.tensor(columns)

    def forward(self, x):
        picked = super().forward(x).gather(1, self.columns[: len(x)])
        return {"loss": picked.sum(-1), "columns": self.columns[: len(x)]}


def test_other_constant_indices_are_another_program(tmp_path):
    inputs = {"x": Stream((4,), torch.float32)}
    outputs = {"loss": Stream((), torch.float32), "columns": Stream((2,), torch.int64)}
    for columns in [[0, 1], [2, 3]], [[1, 0], [2, 3]]:
        graph = Graph({"picks": Picks(columns)}, inputs, outputs)
        make_session(graph, ipus(cache_dir=str(tmp_path)), optimizer=None)
    assert len(list(tmp_path.iterdir())) == 2


def test_with_io_tiles_loads_and_stores_run_while_a_micro_batch_is_computed():
    ir = make_session(small_graph(), ipus(io_tiles=32)).executor.ir
    loops = [g for g in ir._graphs_in_use() if g.name.startswith("micro_batches_x2_subgraph")]
    loops = [graph for graph in loops if "wrapper" not in graph.name]
    assert loops
    for graph in loops:
        loads = [op for op in graph._ops if op.kind == "remote_load"]
        last_call = max(op.index for op in graph._ops if op.kind == "call")
        readers = [op for op in graph._ops if any(t._producer in loads for t in op.inputs)]
        first_call = min(op.index for op in graph._ops if op.kind == "call")
        transfers = [op for op in graph._ops if op.accesses]
        assert {op.tile_set for op in transfers} == {"io"}
        assert max(op.index for op in transfers) < first_call
        assert last_call < min(op.index for op in readers)
