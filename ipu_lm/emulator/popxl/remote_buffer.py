"""Buffers in Streaming Memory."""

from __future__ import annotations

from typing import Iterable

from . import dtypes
from .context import gir
from .errors import refusal
from .tensor import Tensor, Variable, static_shape


class RemoteBuffer:
    """Room, on every replica, for `entries` tensors of one shape and dtype."""

    def __init__(
        self, tensor_shape: tuple[int, ...], tensor_dtype: dtypes.dtype, entries: int
    ) -> None:
        self.set_remote_buffer_info(tensor_dtype, tensor_shape, entries)
        self._meta_shape: tuple[int, ...] = ()
        self._shard_over: int | None = None
        self._variables: dict[int, Variable] = {}
        self._ir = gir()
        self._ir._remote_buffers.append(self)
        self._id = len(self._ir._remote_buffers)

    def set_remote_buffer_info(
        self, tensor_dtype: dtypes.dtype, tensor_shape: tuple[int, ...], entries: int
    ) -> None:
        self.entries = entries
        self._dtype = tensor_dtype
        self._shape = static_shape(tensor_shape)

    def validate_tensor_matches_buffer(self, t: Tensor, num_shards: int = 1) -> None:
        shape = self._shape if num_shards == 1 else self._meta_shape
        if (t.shape, t.dtype) != (shape, self._dtype):
            raise refusal(f"{t} does not fit a buffer of {self._dtype} {shape}.", ValueError)

    @property
    def remote_buffer_id(self) -> int:
        return self._id

    @property
    def tensor_shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def tensor_dtype(self) -> dtypes.dtype:
        return self._dtype

    @property
    def entries(self) -> int:
        return self._entries

    @entries.setter
    def entries(self, entries: int) -> None:
        if entries < 1:
            raise refusal(f"A remote buffer needs at least one entry, not {entries}.", ValueError)
        self._entries = entries

    @property
    def meta_shape(self) -> tuple[int, ...]:
        return self._meta_shape

    @meta_shape.setter
    def meta_shape(self, shape: Iterable[int]) -> None:
        self._meta_shape = static_shape(shape)

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self) -> str:
        return f"RemoteBuffer[{self._id}: {self._entries} x {self._dtype} {self._shape}]"


def remote_buffer(
    tensor_shape: tuple[int, ...], tensor_dtype: dtypes.dtype, entries: int = 1
) -> RemoteBuffer:
    return RemoteBuffer(tensor_shape, tensor_dtype, entries)
