import numpy as np
import pytest

from ipu_lm.emulator import machine, popxl
from ipu_lm.emulator.popart import popart_exception
from ipu_lm.emulator.popxl import ops


class Summer:
    """Adds `loads` inputs to a variable, and sends back the total after each."""

    def __init__(self, replicas=1, transfers=1, loads=1, start=0.0, rate=1.0, device="ipu_hw"):
        ir = popxl.Ir(replicas)
        ir.num_host_transfers = transfers
        with ir.main_graph, popxl.in_sequence():
            self.total = popxl.variable([start, start])
            self.other = popxl.variable(0.0)
            self.input = popxl.h2d_stream((2,), popxl.float32)
            self.output = popxl.d2h_stream((2,), popxl.float32)
            self.unused = popxl.h2d_stream((2,), popxl.float32)
            for _ in range(loads):
                ops.scaled_add_(self.total, ops.host_load(self.input), b=rate)
                ops.host_store(self.output, self.total)
        self.session = popxl.Session(ir, device)

    def run(self, data):
        return self.session.run({self.input: data})[self.output]


@pytest.mark.parametrize(
    ("transfers", "replicas", "shape"),
    [(1, 1, (2,)), (3, 1, (3, 2)), (1, 4, (4, 2)), (3, 4, (3, 4, 2))],
)
def test_leading_axes_of_one_are_left_out(transfers, replicas, shape):
    summer = Summer(replicas, transfers, loads=transfers)
    data = np.arange(np.prod(shape), dtype=np.float64).reshape(shape)
    with summer.session:
        np.testing.assert_array_equal(summer.run(data), data.cumsum(0) if transfers > 1 else data)
        with pytest.raises(ValueError, match="takes an array of"):
            summer.run(data[None])


def test_a_longer_input_is_accepted_and_unwritten_rows_are_spoiled():
    summer = Summer(transfers=2)
    with summer.session:
        np.testing.assert_array_equal(summer.run(np.ones((5, 2))), [[1, 1], [np.nan, np.nan]])


def test_surplus_transfers_raise():
    summer = Summer(transfers=2, loads=3)
    with summer.session, pytest.raises(popart_exception, match=r"Unable to fetch.*test_session.py"):
        summer.run(np.ones((2, 2)))


def test_inputs_must_be_exactly_the_loaded_streams_with_their_dtype():
    summer = Summer()
    with summer.session as session:
        with pytest.raises(ValueError, match=r"Missing: \{Host"):
            session.run()
        with pytest.raises(ValueError, match=r"Unexpected: \{Host"):
            session.run({summer.input: np.ones(2), summer.unused: np.ones(2)})
        with pytest.raises(popart_exception, match="array of int32"):
            summer.run([1, 2])
        with pytest.raises(popart_exception, match="array of float64"):
            session.run({summer.input: np.ones(2)}, downcast_inputs=False)


def test_running_needs_with_and_the_ir_is_then_fixed():
    summer = Summer()
    with pytest.raises(ValueError, match="not attached"):
        summer.run(np.ones(2))
    with summer.session.ir.main_graph, pytest.raises(RuntimeError, match="cannot change"):
        ops.negate(summer.total)


def test_only_a_clean_exit_fetches_the_weights():
    summer = Summer()
    with summer.session:
        summer.run(np.ones(2))
    with pytest.raises(KeyError), summer.session:
        assert summer.run(np.ones(2))[0] == 2
        raise KeyError
    assert summer.session.get_tensor_data(summer.total)[0] == 1


@pytest.mark.parametrize(("fetch_first", "expected"), [(False, 0), (True, 1)])
def test_writing_one_variable_rolls_back_the_others(fetch_first, expected):
    summer = Summer()
    with summer.session as session:
        summer.run(np.ones(2))
        if fetch_first:
            session.weights_to_host()
        session.write_variable_data(summer.other, 5.0)
        assert summer.run(np.zeros(2))[0] == expected


def test_host_access_checks_kind_dtype_and_shape():
    summer = Summer()
    with pytest.raises(TypeError, match="float64"):
        summer.session.write_variable_data(summer.total, np.ones(2))
    with pytest.raises(ValueError, match="takes data of"):
        summer.session.write_variable_data(summer.total, np.ones(3, np.float32))
    with pytest.raises(TypeError, match="neither a variable"):
        summer.session.get_tensor_data(summer.session.ir.main_graph.tensors[-1])


def test_the_cpu_device_has_one_ipu():
    with pytest.raises(ValueError, match="one IPU"):
        Summer(replicas=2, device="cpu")


def test_sessions_take_turns_on_a_power_of_two_ipus(free_machine):
    free_machine.configure(4)
    first, second = Summer(replicas=3), Summer()
    with first.session, first.session, pytest.raises(machine.NotEnoughIpusError):
        second.session.__enter__()
    with second.session:
        assert machine.attached_ipus() == 1
    with pytest.raises(machine.NotEnoughIpusError, match="needs 8 IPUs"):
        Summer(replicas=5)


def test_the_cache_ignores_variables_but_not_compiled_in_numbers(monkeypatch, tmp_path):
    monkeypatch.setenv("POPXL_CACHE_DIR", str(tmp_path))
    counts = []
    for change in ({}, {}, {"start": 3.0}, {"rate": 0.5}, {"replicas": 2}, {"loads": 2}):
        Summer(**change)
        counts.append(len(list(tmp_path.iterdir())))
    assert counts == [1, 1, 1, 2, 3, 4]


@pytest.mark.parametrize("change", [{"step": 2.0}, {"io_tiles": 64}], ids=str)
def test_a_stale_cached_program_is_refused(change, monkeypatch, tmp_path):
    def compile_counter(step=1.0, io_tiles=32):
        ir = popxl.Ir()
        ir._pb_ir.getSessionOptions().numIOTiles = io_tiles
        with ir.main_graph:
            total = popxl.variable(0.0)
            total += step
        popxl.Session(ir, "ipu_hw")

    monkeypatch.setenv("POPXL_CACHE_DIR", str(tmp_path))
    compile_counter()
    compile_counter()
    with pytest.raises(popart_exception, match="other constants or options"):
        compile_counter(**change)


def test_stochastic_rounding_ignores_the_sessions_seed_and_each_run_draws_afresh():
    def rounded(seed):
        ir = popxl.Ir()
        ir._pb_ir.getSessionOptions().enableStochasticRounding = True
        with ir.main_graph:
            halfway = popxl.constant(np.full(4096, 1 + 2**-11, np.float32))
            stream = popxl.d2h_stream((4096,), popxl.float16)
            ops.host_store(stream, ops.cast(halfway, popxl.float16))
        with popxl.Session(ir, "ipu_hw") as session:
            session._pb_session.setRandomSeed(seed)
            return [session.run()[stream].tolist() for _ in range(2)]

    assert np.equal(*rounded(1)).mean() == pytest.approx(0.5, abs=0.04)
    assert rounded(1) == rounded(2)


@pytest.mark.parametrize("folded", [False, True])
def test_the_cache_sees_a_constants_name_unless_it_is_folded(folded, monkeypatch, tmp_path):
    def compile_counter(step):
        ir = popxl.Ir()
        with ir.main_graph:
            total, named = popxl.variable(0.0), popxl.constant(step, name=f"step_{int(step)}")
            total += named * 2.0 if folded else named
        popxl.Session(ir, "ipu_hw")

    monkeypatch.setenv("POPXL_CACHE_DIR", str(tmp_path))
    compile_counter(1.0)
    if folded:
        with pytest.raises(popart_exception, match="other constants or options"):
            compile_counter(2.0)
    else:
        compile_counter(2.0)
        assert len(list(tmp_path.iterdir())) == 2


def test_more_than_16_gib_of_remote_buffers_needs_extended_memory():
    def compile_with(entries, **options):
        ir = popxl.Ir()
        ir._pb_ir.getSessionOptions().engineOptions = options
        with ir.main_graph:
            buffer = popxl.remote_buffer((2**18,), popxl.float32, entries)
            ops.remote_store(buffer, 0, ops.init((2**18,), popxl.float32))
        return popxl.Session(ir, "ipu_hw")

    compile_with(2**14)
    compile_with(2**14 + 1, **{"target.extendedMemory": "true"})
    with pytest.raises(popart_exception, match="extendedMemory"):
        compile_with(2**14 + 1)
