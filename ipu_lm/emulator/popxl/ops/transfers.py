"""Moves tensors to and from the host, Streaming Memory, other IPUs and the I/O tiles."""

from __future__ import annotations

from typing import TYPE_CHECKING, Iterator

from .. import dtypes
from .._engine.op import Access, Kernel, Transfer
from .._engine.values import Cell, Fault, from_host
from ..context import _setting, current, gcg, gmg
from ..errors import refusal
from ..graph import Graph
from ..remote_buffer import RemoteBuffer
from ..streams import DeviceToHostStream, HostToDeviceStream, Stream
from ..tensor import Constant, Tensor, TensorSpec, check_in_graph, constant
from ._rules import check_indices, check_operands

if TYPE_CHECKING:
    from .._engine.device import Device


def _stream_op(
    kind: str, kernel: Kernel, stream: Stream, direction: type, inputs: list[Tensor]
) -> Transfer:
    if not isinstance(stream, direction):
        raise refusal(f"{kind} needs a {direction.__name__}, not {stream}.", TypeError)
    check_in_graph(gmg(), stream._tensor)
    op = Transfer(kind, inputs)
    op.kernel, op.accesses = kernel, (Access(stream, None, writes=True),)
    return op


def host_load(h2d_stream: HostToDeviceStream, name: str | None = None) -> Tensor:
    def load(device: Device) -> list[Cell]:
        first, *others = device.next_rows(h2d_stream)
        shared = from_host(first)
        # Replicas given the same data hold one value, so work on it is done once.
        rest = [shared if row.tobytes() == first.tobytes() else from_host(row) for row in others]
        return [Cell([shared, *rest])]

    op = _stream_op("host_load", load, h2d_stream, HostToDeviceStream, [])
    return op.add_output(h2d_stream.spec, name or h2d_stream.tensor_id)


def host_store(d2h_stream: DeviceToHostStream, t: Tensor) -> None:
    def store(device: Device, cell: Cell) -> list[Cell]:
        for row, value in zip(device.next_rows(d2h_stream), cell.read()):
            row[...] = value.numpy()
        return []

    check_operands(t)
    if (t.shape, t.dtype) != (d2h_stream.shape, d2h_stream.dtype):
        raise refusal(f"{t} does not match {d2h_stream}.", ValueError)
    # The SDK sends a tensor from whichever IPU holds it.
    with _setting("ipu", current.ipu if t._ipu is None else t._ipu):
        _stream_op("host_store", store, d2h_stream, DeviceToHostStream, [t])


def _remote_op(
    kind: str, kernel: Kernel, buffer: RemoteBuffer, offset: int | Tensor, inputs: list[Tensor]
) -> Transfer:
    if buffer._ir is not gcg().ir:
        raise refusal(f"{buffer} belongs to another Ir.", ValueError)
    if isinstance(offset, int):
        offset = constant(offset, dtypes.uint32, "offset")
    check_indices(kind, offset)
    if offset.nelms != 1:
        raise refusal(f"An offset is a single number, not {offset}.")
    entry = int(offset._data.item()) if isinstance(offset, Constant) else None
    op = Transfer(kind, [*inputs, offset])
    op.kernel, op.accesses = kernel, (Access(buffer, entry, writes=kind == "remote_store"),)
    return op


def _addresses(
    device: Device, buffer: RemoteBuffer, offsets: Cell
) -> Iterator[tuple[RemoteBuffer, int, int]]:
    for replica, offset in zip(device.replicas, offsets.read()):
        if not 0 <= int(offset) < buffer.entries:
            raise Fault(f"{buffer} has no entry {int(offset)}.")
        yield buffer, int(offset), replica


def _fetch(device: Device, buffer: RemoteBuffer, offsets: Cell) -> Cell:
    values = []
    for address in _addresses(device, buffer, offsets):
        if address not in device.remote:
            raise Fault(f"Nothing has been stored in entry {address[1]} of {buffer}.")
        values.append(device.remote[address])
    return Cell(values)


def remote_load(
    remote_buffer: RemoteBuffer, offset: int | Tensor, name: str | None = None
) -> Tensor:
    def load(device: Device, offsets: Cell) -> list[Cell]:
        return [_fetch(device, remote_buffer, offsets)]

    op = _remote_op("remote_load", load, remote_buffer, offset, [])
    shape, dtype = remote_buffer.tensor_shape, remote_buffer.tensor_dtype
    return op.add_output(TensorSpec(shape, dtype, remote_buffer.meta_shape), name)


def remote_load_(remote_buffer: RemoteBuffer, offset: int | Tensor, t: Tensor) -> Tensor:
    def load(device: Device, target: Cell, offsets: Cell) -> list[Cell]:
        target.write(_fetch(device, remote_buffer, offsets).read())
        return [target]

    check_operands(t)
    remote_buffer.validate_tensor_matches_buffer(t)
    t._spec.meta_shape = remote_buffer.meta_shape
    return _remote_op("remote_load_", load, remote_buffer, offset, [t]).add_updated_output()


def remote_store(remote_buffer: RemoteBuffer, offset: int | Tensor, t: Tensor) -> None:
    def store(device: Device, source: Cell, offsets: Cell) -> list[Cell]:
        device.remote.update(zip(_addresses(device, remote_buffer, offsets), source.read()))
        return []

    check_operands(t)
    remote_buffer.validate_tensor_matches_buffer(t)
    _remote_op("remote_store", store, remote_buffer, offset, [t])


def remote_code_load(graph: Graph, destination: str) -> None:
    """Only affects where code lives, which the emulator does not model."""
    if graph is gcg():
        raise refusal("A graph cannot load its own code.", ValueError)
    if destination != "executable":
        raise refusal(f"The SDK cannot load code to {destination!r}.", NotImplementedError)


def _copy(kind: str, t: Tensor, ipu: int, tile_set: str) -> Tensor:
    with _setting("ipu", ipu), _setting("tile_set", tile_set):
        op = Transfer(kind, [t])
    op.kernel = lambda device, cell: [Cell(cell.read())]
    return op.add_output(t.spec)


def io_tile_copy(t: Tensor) -> Tensor:
    """Copy to the other tile set, or to the current one if `t` has none yet."""
    check_operands(t)
    other = {"io": "compute", "compute": "io"}
    target = other[t._tile_set] if t._tile_set else current.tile_set
    if t._ipu is None:
        t._ipu, t._tile_set = current.ipu, other[target]
    return _copy("io_tile_copy", t, t._ipu, target)


def ipu_copy(t: Tensor, destination: int, source: int | None = None) -> Tensor:
    check_operands(t)
    origin = t._ipu if source is None else source
    if origin is None:
        raise refusal(f"{t} is on no IPU yet, so give the source.", ValueError)
    if origin == destination:
        raise refusal(f"{t} is already on IPU {destination}.")
    copy = _copy("ipu_copy", t, origin, current.tile_set)
    copy._ipu = destination
    return copy
