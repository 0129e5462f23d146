"""Compiles an Ir and runs it on the emulated machine."""

from __future__ import annotations

import functools
import numbers
from typing import Any, Iterable, Mapping

import numpy as np

from .. import counters, machine
from ..location import caller_line
from ..unsupported import not_emulated
from ._engine import weights
from ._engine.cache import record_in_cache
from ._engine.compiler import compile_ir
from ._engine.counting import count
from ._engine.device import Device
from ._engine.values import Rounding, undefined_array
from .errors import refusal
from .ir import Ir
from .streams import DeviceToHostStream, HostToDeviceStream, Stream
from .tensor import Constant, HostScalarTensor, Variable
from .utils import to_numpy

d2hStreamBufferMaps = Mapping[DeviceToHostStream, np.ndarray]
h2dStreamBufferMaps = Mapping[HostToDeviceStream, HostScalarTensor]


class _PopartSession:
    """Stands for the C++ session, of which programs call one method."""

    def setRandomSeed(self, seed: int) -> None:
        """As in the SDK, this does nothing for a PopXL program, whose seeds are tensors."""

    def __getattr__(self, name: str) -> Any:
        raise not_emulated(f"Session._pb_session.{name}")


class Session:
    """A compiled Ir. It holds its IPUs only inside `with session:`."""

    def __init__(
        self, ir: Ir, device_desc: str = "cpu", weights_to_host_on_exit: bool = True
    ) -> None:
        self.ir_ = ir
        self._program = compile_ir(ir)
        name = f"PopXL session at {caller_line()}"
        self._count = functools.lru_cache(None)(functools.partial(count, ir, name))
        self._on_hardware = device_desc == "ipu_hw"
        _check_device(device_desc, self._program.ipus)
        self._read_only = any(weights.is_read_only(v) for v in ir.main_graph.variables)
        self.weights_to_host_on_exit = weights_to_host_on_exit and not self._read_only
        self._inputs = ir.get_all_h2d_streams()
        self._outputs = ir.get_all_d2h_streams()
        self._rounding = Rounding(ir._options.enableStochasticRounding and self._on_hardware)
        self._pb_session = _PopartSession()
        self._attachment: machine.Attachment | None = None
        self._device: Device | None = None
        self._depth = 0
        self._host_is_stale = False
        # What each replica last held, for variables retrieved from all of them.
        self._replica_copies: dict[Variable, np.ndarray] = {}
        if self._on_hardware:
            record_in_cache(ir)

    @property
    def ir(self) -> Ir:
        return self.ir_

    @property
    def is_attached(self) -> bool:
        return self._device is not None

    def __enter__(self) -> Session:
        if self._depth == 0:
            self._attachment = machine.attach(self._program.ipus if self._on_hardware else 0)
            self._device = Device(self._program, self._rounding)
            self.weights_from_host()
        self._depth += 1
        return self

    def __exit__(self, exc_type: Any, exc_value: Any, exc_tb: Any) -> None:
        self._depth -= 1
        if self._depth or self._attachment is None:
            return
        try:
            if exc_type is None and self.weights_to_host_on_exit:
                self.weights_to_host()
        finally:
            self._attachment.detach()
            self._attachment = self._device = None

    def _attached_device(self) -> Device:
        if self._device is None:
            raise refusal("The session is not attached: use it inside `with session:`.", ValueError)
        return self._device

    def expected_inputs(self) -> set[HostToDeviceStream]:
        return set(self._inputs)

    def create_host_outputs(self) -> dict[DeviceToHostStream, np.ndarray]:
        """Return arrays for a run's outputs, filled so that unwritten rows stand out."""
        return {s: undefined_array(self._full_input_shape(s.shape), s.dtype) for s in self._outputs}

    def run(
        self,
        inputs: Mapping[HostToDeviceStream, HostScalarTensor] | None = None,
        downcast_inputs: bool = True,
    ) -> dict[DeviceToHostStream, np.ndarray]:
        outputs = self.create_host_outputs()
        self.run_with_outputs(inputs, outputs, downcast_inputs)
        return outputs

    def run_with_outputs(
        self,
        inputs: Mapping[HostToDeviceStream, HostScalarTensor] | None = None,
        outputs: Mapping[DeviceToHostStream, np.ndarray] | None = None,
        downcast_inputs: bool = True,
    ) -> None:
        device = self._attached_device()
        arrays = {
            stream: to_numpy(data, downcast=downcast_inputs, copy=False)
            for stream, data in (inputs or {}).items()
        }
        rows = {
            **self._rows_by_stream("inputs", arrays, self._inputs),
            **self._rows_by_stream("outputs", outputs or {}, self._outputs),
        }
        self._host_is_stale = True
        device.run(rows)
        counters.note_run(self._count)

    def _full_input_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        leading = (self.ir.num_host_transfers, self.ir.instance_replication_factor)
        return (*(size for size in leading if size > 1), *shape)

    def _rows_by_stream(
        self, role: str, arrays: Mapping[Any, np.ndarray], expected: set[Any]
    ) -> dict[Stream, np.ndarray]:
        """Check the arrays, and view each as [transfers, replicas, *shape]."""
        if set(arrays) != expected:
            missing, extra = expected - set(arrays), set(arrays) - expected
            problem = f"Wrong {role}. Missing: {missing or 'none'}. Unexpected: {extra or 'none'}."
            raise refusal(problem, ValueError)
        rows = {}
        for stream, array in arrays.items():
            shape, transfers = self._full_input_shape(stream.shape), 1
            if self.ir.num_host_transfers > 1:
                transfers = max(array.shape[:1] + shape[:1])
                shape = (transfers, *shape[1:])
            # The SDK lets axes of one come and go around a single element.
            single = stream._tensor.nelms == 1 and array.size == np.prod(shape)
            leading = len(shape) - len(stream.shape)
            if array.shape != shape and not (single and array.shape[:leading] == shape[:leading]):
                raise refusal(f"{stream} takes an array of {shape}, not {array.shape}.", ValueError)
            if array.dtype != stream.dtype.as_numpy():
                raise refusal(f"{stream} cannot take an array of {array.dtype}.")
            if role == "outputs" and not array.flags.c_contiguous:
                raise refusal(f"The array for {stream} must be contiguous.")
            rows[stream] = array.reshape(transfers, len(self.ir._own_replicas), *stream.shape)
        return rows

    def weights_from_host(self) -> None:
        """Overwrite every variable on the device with the host's copy."""
        weights.upload(self.ir, self._attached_device())
        self._replica_copies.clear()
        self._host_is_stale = False

    def weights_to_host(self) -> None:
        if self._read_only:
            raise refusal("Cannot fetch weights into a read-only memory map.", Exception)
        self._replica_copies = weights.download(self.ir, self._attached_device())
        self._host_is_stale = False

    def get_tensor_data(self, tensor: Variable | Constant) -> np.ndarray:
        """Return the host's own copy, which the next fetch or write overwrites."""
        return self.get_tensors_data([tensor])[tensor]

    def get_tensors_data(
        self, tensors: Iterable[Variable | Constant]
    ) -> dict[Variable | Constant, np.ndarray]:
        tensors = list(tensors)
        for tensor in tensors:
            if not isinstance(tensor, (Variable, Constant)):
                raise refusal(f"{tensor} is neither a variable nor a constant.", TypeError)
        wants_variables = any(isinstance(tensor, Variable) for tensor in tensors)
        if wants_variables and self.is_attached and self._host_is_stale:
            self.weights_to_host()
        return {tensor: self._host_data(tensor) for tensor in tensors}

    def _host_data(self, tensor: Variable | Constant) -> np.ndarray:
        if isinstance(tensor, Constant):
            return tensor._data.copy()
        if not weights.is_read_per_replica(tensor):
            return weights.host_copy(tensor)
        if tensor in self._replica_copies:
            return self._replica_copies[tensor].copy()
        return tensor._data.reshape(-1, *tensor.shape)[tensor.replica_grouping.assignment]

    def write_variable_data(self, tensor: Variable, data: np.ndarray | float) -> None:
        self.write_variables_data({tensor: data})

    def write_variables_data(self, tensors: Mapping[Variable, np.ndarray | float]) -> None:
        """Write the host's copies. While attached, this uploads all variables, stale or not."""
        for tensor, data in tensors.items():
            if not isinstance(tensor, Variable):
                raise refusal(f"{tensor} is not a variable.", TypeError)
            wanted = tensor.dtype.as_numpy()
            array: Any = np.array(data).astype(wanted) if isinstance(data, numbers.Number) else data
            if array.dtype != wanted:
                raise refusal(f"{tensor} cannot take data of {array.dtype}.", TypeError)
            if array.shape != tensor.shape_on_host:
                problem = f"{tensor} takes data of {tensor.shape_on_host}, not {array.shape}."
                raise refusal(problem, ValueError)
            if weights.is_read_per_replica(tensor):
                problem = f"{tensor} is retrieved from all replicas, so it cannot be written."
                raise refusal(problem, NotImplementedError)
            weights.host_copy(tensor)[...] = array
        if self.is_attached:
            self.weights_from_host()

    def __getattr__(self, name: str) -> Any:
        raise not_emulated(f"Session.{name}")


def _check_device(device_desc: str, ipus: int) -> None:
    if device_desc not in ("cpu", "ipu_model", "ipu_hw"):
        problem = f"The emulated devices are 'ipu_hw', 'ipu_model' and 'cpu', not {device_desc!r}."
        raise refusal(problem, ValueError)
    if device_desc == "cpu" and ipus > 1:
        raise refusal(f"The 'cpu' device has one IPU, and this program needs {ipus}.", ValueError)
    if device_desc == "ipu_hw" and ipus > machine.total_ipus():
        problem = f"This program needs {ipus} IPUs, and the machine has {machine.total_ipus()}."
        raise refusal(problem, machine.NotEnoughIpusError)
