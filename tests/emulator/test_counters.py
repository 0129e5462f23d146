"""Every expected figure here is worked out from the program's shapes, in the test."""

import json

import numpy as np
import pytest
import torch

from ipu_lm.cli import main
from ipu_lm.emulator import counters, poptorch, popxl
from ipu_lm.emulator.popxl import ops
from ipu_lm.emulator.popxl._engine.counting import count


def counted(build, replicas=1):
    ir = popxl.Ir(replicas)
    with ir.main_graph, popxl.in_sequence():
        build(ir)
    return count(ir)


def floats(*shape, dtype=popxl.float32):
    return ops.init(shape, dtype)


def test_transfers_are_counted_for_each_pass_of_a_loop():
    def build(ir):
        rows, sums = popxl.h2d_stream((10,), popxl.float16), popxl.d2h_stream((), popxl.float16)
        buffer = popxl.remote_buffer((10,), popxl.float16)

        def body():
            ops.remote_store(buffer, 0, ops.host_load(rows))
            ops.host_store(sums, ops.sum(ops.remote_load(buffer, 0) + ops.remote_load(buffer, 0)))

        ops.repeat(ir.create_graph(body), 3)

    found = counted(build, replicas=2)
    assert (found.bytes_from_host, found.bytes_to_host) == (3 * 20, 3 * 2)
    assert (found.bytes_from_streaming_memory, found.bytes_to_streaming_memory) == (120, 60)


@pytest.mark.parametrize(
    ("collective", "group_size", "sent"),
    [
        ("replicated_reduce_scatter", 4, 3 * 25 * 4),
        ("replicated_all_reduce", 4, 2 * 3 * 25 * 4),
        ("replicated_all_reduce", 2, 2 * 50 * 4),
        ("replicated_all_gather", 4, 3 * 100 * 4),
        ("replica_sharded_slice", 4, 0),
    ],
)
def test_a_collective_counts_what_a_replica_sends_round_a_ring(collective, group_size, sent):
    def build(ir):
        group = ir.replica_grouping(group_size=group_size)
        getattr(ops.collectives, collective)(floats(100), group=group)

    assert counted(build, replicas=4).bytes_in_collectives == sent


def test_flops_are_split_by_partials_and_include_the_gradients_asked_for():
    def build(ir):
        x, w = floats(5, 2, 3, dtype=popxl.half), floats(3, 7, dtype=popxl.half)
        graph = ir.create_graph(lambda x, w: ops.matmul(x, w, partials_type=popxl.half), x, w)
        info = popxl.transforms.autodiff(graph, grads_required=[graph.inputs[1]])
        call = ops.call_with_info(graph, x, w)
        ops.call(info.graph, call.outputs[0], inputs_dict=info.inputs_dict(call))
        ops.matmul(x, w)
        ops.conv(floats(1, 4, 5, 5), floats(6, 2, 3, 3), groups=2)

    found, product = counted(build), 2 * 5 * 2 * 3 * 7
    assert found.flops_with_half_partials == 2 * product
    assert found.flops_with_float_partials == product + 2 * (6 * 3 * 3) * (2 * 3 * 3)


def test_a_conditional_counts_as_its_costlier_branch():
    def build(ir):
        x = floats(2, 2)
        once, twice = ir.create_graph(lambda x: x @ x, x), ir.create_graph(lambda x: x @ x @ x, x)
        ops.conditional(popxl.constant(True), once, twice, [x], [x])

    assert counted(build).flops_with_float_partials == 2 * 16


def chain(ir):
    ops.sin(ops.sin(ops.sin(floats(100))))


def residual(ir):
    x = floats(100)
    ops.sin(ops.sin(x)) + x


def in_place(ir):
    ops.relu_(floats(100).reshape_((10, 10)))


def variable_and_second_ipu(ir):
    popxl.variable(np.zeros(50, np.float32))
    with popxl.ipu(1):
        copy = floats(100, dtype=popxl.half).copy_to_ipu(0)
    ops.sin(copy)


def call_of_a_chain(ir):
    x = floats(100)
    ops.call(ir.create_graph(lambda x: ops.sin(ops.sin(x)), x), x)


def call_that_changes_its_copy(ir):
    x = floats(100)
    ops.call(ir.create_graph(lambda x: ops.relu_(x), x), x)


def loop_with_a_lasting_input(ir):
    x, w = floats(100), floats(100)
    ops.repeat(ir.create_graph(lambda x, w: ops.concat([x + w] * 3)[:100], x, w), 2, x, w)


@pytest.mark.parametrize(
    ("build", "peak"),
    [
        (chain, (800,)),
        (residual, (1200,)),
        (in_place, (400,)),
        (variable_and_second_ipu, (200 + 2 * 200, 200)),
        (call_of_a_chain, (800,)),
        (call_that_changes_its_copy, (800,)),
        (loop_with_a_lasting_input, (400 + 1200 + 400,)),
    ],
)
def test_a_tensor_is_live_from_its_creation_to_its_last_use(build, peak):
    assert counted(build).peak_live_bytes == peak


class Regression(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(3, 5), torch.nn.Linear(5, 7)

    def forward(self, x):
        return poptorch.identity_loss(self.second(self.first(x)), "mean")


def test_a_poptorch_call_counts_streams_and_flops_and_leaves_the_rest():
    options = poptorch.Options().replicationFactor(2)
    options.Training.gradientAccumulation(4)
    model = poptorch.trainingModel(Regression(), options)
    with counters.recording() as runs:
        for _ in range(3):
            model(torch.ones(2 * 4 * 6, 3))
    model.destroy()
    ((found, times),) = runs.items()
    assert times == 3
    assert (found.bytes_from_host, found.bytes_to_host) == (4 * 6 * 3 * 4, 4)
    # The model's input needs no gradient.
    assert found.flops_with_float_partials == 4 * 2 * 6 * (2 * 3 * 5 + 3 * 5 * 7)
    assert found.peak_live_bytes is found.bytes_in_collectives is None


SCRIPT = """
from ipu_lm.emulator import popxl
ir = popxl.Ir()
with ir.main_graph:
    popxl.ops.host_store(popxl.d2h_stream((300,), popxl.int32), popxl.constant([0] * 300))
with popxl.Session(ir) as session:
    session.run(), session.run()
"""


def test_the_command_prints_counters_only_on_request(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("ipu_lm.emulator.launch.install", lambda: None)
    (script := tmp_path / "script.py").write_text(SCRIPT)
    assert main(["emulate", str(script)]) == 0
    assert capsys.readouterr().err == ""
    assert main(["emulate", "--counters", str(script)]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().err.splitlines()]
    assert lines[0].startswith(f"PopXL session at {script}:6: 2 run(s).")
    assert "Bytes to the host 1,200" in lines


def test_profile_records_the_counters_of_an_emulated_run(tmp_path):
    flags = "--config demo --backend popxl --emulate --profile --steps 1 --do_eval False"
    assert main(["squad", *flags.split(), "--output_dir", str(tmp_path)]) == 0
    (program,) = json.loads((tmp_path / "counters.json").read_text())
    assert program["runs"] == 1
    assert program["bytes_from_streaming_memory"] > program["bytes_to_streaming_memory"] > 0
