"""What a micro-batch moves between the host, Streaming Memory and the IPU."""

from __future__ import annotations

import contextlib
from typing import Any, ContextManager, Mapping, Sequence, Tuple, Union

from ipu_lm.backends.popxl.builder import Builder, DeviceTensor, Tensors, identifier
from ipu_lm.backends.popxl.stages import Spec

Place = Tuple[Any, DeviceTensor]  # a remote buffer and an offset
Store = Tuple[Union[Place, str], DeviceTensor]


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

    def exchange(self, loads: Mapping[str, Place], stores: Sequence[Store] = ()) -> Tensors:
        """Start these transfers. On the I/O tiles they run beside what is computed until `receive`.

        Each stored tensor comes from `hand_over`, and goes to a Place or to a named output stream.
        """
        ops = self._ops
        places = [*loads.values(), *(place for place, _ in stores if not isinstance(place, str))]
        offsets = {at: self._to_io_tiles(at) for at in dict.fromkeys(at for _, at in places)}
        if not (loads or stores):
            return {}
        builder = self._builder
        with builder.transforms.io_tile_exchange() if self._io_tiles else builder.one_exchange():
            for place, tensor in stores:
                if isinstance(place, str):
                    ops.host_store(self.outputs[place], tensor)
                else:
                    ops.remote_store(place[0], offsets[place[1]], tensor)
            return {
                name: ops.remote_load(remote, offsets[at]) for name, (remote, at) in loads.items()
            }

    def receive(self, loading: Tensors) -> Tensors:
        if not self._io_tiles:
            return loading
        return {name: self._ops.io_tile_copy(tensor) for name, tensor in loading.items()}

    def hand_over(self, results: Tensors) -> Tensors:
        return {name: self._to_io_tiles(tensor) for name, tensor in results.items()}

    def as_output(self, name: str, tensor: DeviceTensor) -> DeviceTensor:
        """A tensor as its stream takes it, flat. Each `poprun` instance gets every replica's."""
        builder = self._builder
        flat = builder.reshape(tensor, (tensor.nelms,))
        if builder.instances > 1:
            flat = builder.join_replicas(flat)
        if name not in self.outputs:
            label = identifier(f"output_{name}")
            self.outputs[name] = builder.popxl.d2h_stream(flat.shape, flat.dtype, label)
        return flat

    def _on_io_tiles(self) -> ContextManager[Any]:
        return self._builder.popxl.io_tiles() if self._io_tiles else contextlib.nullcontext()

    def _to_io_tiles(self, tensor: DeviceTensor) -> DeviceTensor:
        with self._on_io_tiles():
            return self._ops.io_tile_copy(tensor) if self._io_tiles else tensor
