import numpy as np
import pytest

from ipu_lm.emulator import machine, popxl
from ipu_lm.emulator.popxl import ops


@pytest.fixture(autouse=True)
def fresh_machine(monkeypatch):
    monkeypatch.delenv("POPXL_CACHE_DIR", raising=False)
    machine.configure()
    yield
    machine.configure()


@pytest.fixture
def evaluate():
    """Run `build` on streamed arrays in the main graph, and return what it returns as arrays."""

    def run(build, *arrays, replicas=1, ordered=True, **options):
        ir = popxl.Ir(replicas)
        for name, value in options.items():
            setattr(ir._pb_ir.getSessionOptions(), name, value)
        arrays = [np.asarray(array) for array in arrays]
        with ir.main_graph, popxl.in_sequence(ordered):
            inputs = [
                popxl.h2d_stream(array.shape[replicas > 1 :], popxl.dtype.as_dtype(array))
                for array in arrays
            ]
            result = build(*map(ops.host_load, inputs))
            single = isinstance(result, popxl.Tensor)
            outputs = []
            for tensor in [result] if single else result or ():
                outputs.append(popxl.d2h_stream(tensor.shape, tensor.dtype))
                ops.host_store(outputs[-1], tensor)
        with popxl.Session(ir, "ipu_hw") as session:
            values = session.run(dict(zip(inputs, arrays)))
        return values[outputs[0]] if single else [values[stream] for stream in outputs]

    return run
