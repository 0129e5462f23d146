import tracemalloc

import numpy as np
import pytest

from ipu_lm.emulator import popxl
from ipu_lm.emulator.popxl import ops
from ipu_lm.emulator.popxl.ops import collectives

DATA = np.arange(20, dtype=np.float32).reshape(4, 5)


@pytest.mark.parametrize(
    ("op", "reference"), [("add", np.sum), ("mean", np.mean), ("max", np.max), ("min", np.min)]
)
def test_all_reduce_stays_within_each_group(evaluate, op, reference):
    def build(x):
        return collectives.replicated_all_reduce(x, op, popxl.gir().replica_grouping(stride=2))

    expected = [reference(DATA[replica % 2 :: 2], axis=0) for replica in range(4)]
    np.testing.assert_array_equal(evaluate(build, DATA, replicas=4), expected)


def test_scatter_pads_and_gather_restores_the_meta_shape(evaluate):
    def build(x):
        plain = collectives.replicated_reduce_scatter(x)
        shard = collectives.replicated_reduce_scatter(x, "add", None, True)
        assert (plain.shape, plain.meta_shape, (shard * 2).meta_shape) == ((2,), (), (5,))
        return plain, *map(collectives.replicated_all_gather, (plain, shard))

    shards, joined, restored = evaluate(build, DATA, replicas=4)
    padded = [*DATA.sum(0), 0, 0, 0]
    assert shards.reshape(-1).tolist() == padded
    assert joined.tolist() == [padded] * 4
    assert restored.tolist() == [padded[:5]] * 4


def test_slice_undoes_gather_along_an_axis(evaluate):
    def build(x):
        gathered = collectives.replicated_all_gather(x, axis=1)
        return gathered, collectives.replicated_slice(gathered, axis=1)

    data = DATA.reshape(2, 5, 2)
    gathered, sliced = evaluate(build, data, replicas=2)
    np.testing.assert_array_equal(gathered[1], np.concatenate(data, axis=1))
    np.testing.assert_array_equal(sliced, data)


def test_groupings():
    ir = popxl.Ir(8)
    assert ir.replica_grouping(stride=2, group_size=2).assignment == [0, 1, 0, 1, 2, 3, 2, 3]
    assert ir.replica_grouping(group_size=4).transpose() == ir.replica_grouping(stride=4)


@pytest.mark.parametrize("shard_over", [2, 4])
def test_grouped_sharded_variables_return_whole_to_the_host(shard_over):
    ir = popxl.Ir(8)
    data = np.arange(30, dtype=np.float32).reshape(2, 3, 5)
    with ir.main_graph, popxl.in_sequence():
        grouping = ir.replica_grouping(group_size=4)
        handle, shard = popxl.replica_sharded_variable(
            data, replica_grouping=grouping, shard_over=shard_over
        )
        sharers = ir.replica_grouping(group_size=shard_over)
        whole = collectives.replicated_all_gather(shard, group=sharers)
        shard += collectives.replica_sharded_slice(whole, sharers)
    with popxl.Session(ir, "ipu_hw") as session:
        session.run()
        session.run()
    np.testing.assert_array_equal(session.get_tensor_data(handle), 4 * data)


def test_each_replica_has_its_own_remote_memory():
    ir = popxl.Ir(4)
    with ir.main_graph:
        buffer = popxl.remote_buffer((5,), popxl.float32, 2)
        handle = popxl.remote_variable(DATA[1], buffer, 1, retrieval_mode="all_replicas")
        stream = popxl.h2d_stream((5,), popxl.float32)
        ops.remote_store(buffer, 1, ops.remote_load(buffer, 1) + ops.host_load(stream))
    with popxl.Session(ir, "ipu_hw") as session:
        session.run({stream: DATA})
        np.testing.assert_array_equal(session.get_tensor_data(handle), DATA + DATA[1])


def test_compiling_allocates_nothing_for_broadcast_weights():
    tracemalloc.start()
    ir = popxl.Ir(16)
    with ir.main_graph:
        _, shard = popxl.replica_sharded_variable(np.broadcast_to(0.0, (10**4, 10**4)), popxl.half)
        shard += 1
    popxl.Session(ir, "ipu_hw")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**6


def test_popdist_gives_one_instance_all_replicas(monkeypatch):
    monkeypatch.setenv("POPDIST_NUM_TOTAL_REPLICAS", "4")
    assert popxl.Ir("popdist").instance_replication_factor == 4
    monkeypatch.setenv("POPDIST_NUM_LOCAL_REPLICAS", "2")
    with pytest.raises(
        NotImplementedError, match="several PopDist instances without --num-instances"
    ):
        popxl.Ir("popdist")
