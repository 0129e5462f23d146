"""What a micro-batch moves between the host, Streaming Memory and the IPU."""

from __future__ import annotations

import contextlib
from typing import Any, ContextManager, Mapping, Tuple

from ipu_lm.backends.popxl.builder import Builder, DeviceTensor, Tensors, identifier
from ipu_lm.backends.popxl.stages import Spec

Place = Tuple[Any, DeviceTensor]  # a remote buffer and an offset


class Transfers:
    """The streams and remote buffers of a step. Transfers go through the I/O tiles, if any."""

    def __init__(self, builder: Builder, micro_batches: int) -> None:
        self._builder, self._ops, self._micro_batches = builder, builder.ops, micro_batches
        self._io_tiles = builder.io_tiles > 0
        self.inputs: dict[str, Any] = {}
        self.outputs: dict[str, Any] = {}
        self.input_buffers: dict[str, Any] = {}
        self._boundaries: dict[tuple[str, str, Spec], Any] = {}

    def add_input(self, name: str, shape: tuple[int, ...], dtype: Any) -> None:
        popxl = self._builder.popxl
        self.inputs[name] = popxl.h2d_stream(shape, dtype, identifier(f"input_{name}"))
        self.input_buffers[name] = self._builder.remote_buffer(shape, dtype, self._micro_batches)

    def boundary(self, kind: str, name: str, spec: Spec, slots: int) -> Any:
        """The buffer for a tensor that passes between blocks. A slot holds a step's worth."""
        if (kind, name, spec) not in self._boundaries:
            entries = slots * self._micro_batches
            self._boundaries[kind, name, spec] = self._builder.remote_buffer(*spec, entries)
        return self._boundaries[kind, name, spec]

    def fetch_inputs(self) -> None:
        """Move a step's inputs to Streaming Memory, where any phase can read them again."""

        def fetch(micro_batch: DeviceTensor, _: Tensors) -> None:
            offset = self._to_io_tiles(micro_batch)
            with self._on_io_tiles():
                with self._builder.one_exchange():
                    loaded = {name: self._ops.host_load(each) for name, each in self.inputs.items()}
                for name, tensor in loaded.items():
                    self._ops.remote_store(self.input_buffers[name], offset, tensor)

        self._builder.loop("fetch_inputs", self._micro_batches, fetch, {})

    def request(self, places: Mapping[str, Place]) -> Tensors:
        """Start loading. On the I/O tiles this runs beside what is computed until `receive`."""
        if not places:
            return {}
        offsets = {at: self._to_io_tiles(at) for at in dict.fromkeys(p[1] for p in places.values())}
        with self._on_io_tiles(), self._builder.one_exchange():
            return {
                name: self._ops.remote_load(buffer, offsets[at])
                for name, (buffer, at) in places.items()
            }

    def receive(self, requested: Tensors) -> Tensors:
        if not self._io_tiles:
            return requested
        return {name: self._ops.io_tile_copy(tensor) for name, tensor in requested.items()}

    def store(self, place: Place, tensor: DeviceTensor) -> None:
        buffer, offset = place
        offset, tensor = self._to_io_tiles(offset), self._to_io_tiles(tensor)
        with self._on_io_tiles():
            self._ops.remote_store(buffer, offset, tensor)

    def send_output(self, name: str, tensor: DeviceTensor) -> None:
        """Send a tensor to the host, flat. Each `poprun` instance gets every replica's."""
        builder = self._builder
        flat = builder.reshape(tensor, (tensor.nelms,))
        if builder.instances > 1:
            flat = builder.join_replicas(flat)
        if name not in self.outputs:
            self.outputs[name] = builder.popxl.d2h_stream(
                flat.shape, flat.dtype, identifier(f"output_{name}")
            )
        flat = self._to_io_tiles(flat)
        with self._on_io_tiles():
            self._ops.host_store(self.outputs[name], flat)

    def _on_io_tiles(self) -> ContextManager[Any]:
        return self._builder.popxl.io_tiles() if self._io_tiles else contextlib.nullcontext()

    def _to_io_tiles(self, tensor: DeviceTensor) -> DeviceTensor:
        with self._on_io_tiles():
            return self._ops.io_tile_copy(tensor) if self._io_tiles else tensor
