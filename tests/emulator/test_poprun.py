"""Several instances, each a process of its own."""

import json

import pytest

from ipu_lm.cli import main
from tests.runs import ROOT, only_error

FETCHES = """
import json, sys, warnings
import numpy as np, popdist, popxl
from popxl import ops

ir = popxl.Ir("popdist")
start = np.arange(1, 5, dtype=np.float32)
with ir.main_graph, popxl.in_sequence():
    rows, sums = popxl.h2d_stream((), popxl.float32), popxl.d2h_stream((), popxl.float32)
    pairs = ir.replica_grouping(stride=2)
    ops.host_store(sums, ops.collectives.replicated_all_reduce(ops.host_load(rows), group=pairs))
    variables = {}
    for mode in "one_per_group", "all_replicas":
        buffer = popxl.remote_buffer((), popxl.float32)
        alone = ir.replica_grouping(group_size=1)
        variables[mode] = popxl.remote_variable(
            start, buffer, replica_grouping=alone, retrieval_mode=mode
        )
        ops.remote_store(buffer, 0, ops.remote_load(buffer, 0) + 0.5)
    variables["sharded"], shard = popxl.replica_sharded_variable(start)
    shard += 0.5

found = {name: [] for name in variables}
with warnings.catch_warnings(record=True) as warned, popxl.Session(ir, "ipu_hw") as session:
    first = popdist.getReplicaIndexOffset()
    found["sums"] = session.run({rows: 10 ** start[first : first + 2]})[sums].tolist()
    for _ in range(2):
        session.weights_to_host()
        for name, variable in variables.items():
            found[name].append(session.get_tensor_data(variable).tolist())
found["warning"] = str(warned[0].message)
with open(f"{popdist.getInstanceIndex()}.json", "w") as file:
    json.dump(found, file)
"""


@pytest.fixture
def poprun(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))

    def run(script, flags="--num-instances 2"):
        (tmp_path / "script.py").write_text(script)
        return main(["emulate", *flags.split(), "script.py"])

    return run


def test_instances_share_collectives_and_fetch_as_the_sdk_does(poprun, tmp_path):
    """The corrupted values are those that PopART's own fetching code gives, compiled over stubs."""
    assert poprun(FETCHES, "--num-instances=2 --num-replicas 4") == 0
    for instance in range(2):
        found = json.loads((tmp_path / f"{instance}.json").read_text())
        assert found["sums"] == [1010, 10100]
        assert found["all_replicas"] == found["sharded"] == [[1.5, 2.5, 3.5, 4.5]] * 2
        assert found["one_per_group"] == [[2.5, 4.5, 6.5, 8.5], [4, 7, 10, 13]]
        assert 'retrieval_mode="all_replicas"' in found["warning"]


WORLD = "import sys\nfrom mpi4py import MPI\nworld = MPI.COMM_WORLD\n"


def test_mpi4py_joins_the_instances(poprun):
    checks = (
        "assert world.allgather(world.rank * 2) == [0, 2, 4] and world.Get_size() == 3\n"
        "assert world.bcast(f'from {world.rank}', root=1) == 'from 1'\n"
    )
    assert poprun(WORLD + checks, "--num-instances 3") == 0


@pytest.mark.parametrize(
    ("script", "status", "message"),
    [
        ("sys.exit(7) if world.rank else world.Barrier()", 7, "ended without reaching MPI Barrier"),
        ("world.rank or world.Barrier()", 1, "ended without reaching MPI Barrier"),
        ("world.bcast(1) if world.rank else world.Barrier()", 1, "wait for different things"),
    ],
)
def test_instances_that_part_ways_fail_and_do_not_hang(poprun, capfd, script, status, message):
    assert poprun(WORLD + script) == status
    assert message in capfd.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--num-instances 2 --num-replicas 3", "cannot share 3 replicas"),
        ("--num-instances 0", "positive whole number"),
        ("--num-replicas", "not 'script.py'"),
    ],
)
def test_bad_sizes_are_refused(poprun, capsys, flags, message):
    assert poprun("", flags) == 1
    assert message in only_error(capsys)
