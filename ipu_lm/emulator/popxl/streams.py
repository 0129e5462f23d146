"""Streams between the host and the device."""

from __future__ import annotations

from typing import Iterable, TypeVar

from . import dtypes
from .context import gmg
from .errors import refusal
from .tensor import Tensor, TensorSpec

_StreamT = TypeVar("_StreamT", bound="Stream")


class Stream:
    """A channel that moves one tensor of a fixed shape and dtype at a time."""

    _tensor: Tensor

    def __init__(self) -> None:
        raise refusal("Make streams with h2d_stream or d2h_stream.", NotImplementedError)

    @classmethod
    def _create(cls: type[_StreamT], spec: TensorSpec, name: str) -> _StreamT:
        stream = object.__new__(cls)
        stream._tensor = Tensor._create(gmg(), spec, name)
        return stream

    @property
    def dtype(self) -> dtypes.dtype:
        return self._tensor.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self._tensor.shape

    @property
    def spec(self) -> TensorSpec:
        return self._tensor.spec

    @property
    def tensor_id(self) -> str:
        return self._tensor.id

    def __eq__(self, other: object) -> bool:
        return self is other

    def __hash__(self) -> int:
        return id(self)

    def __str__(self) -> str:
        return f"{type(self).__name__} {self._tensor}"

    __repr__ = __str__


class HostToDeviceStream(Stream):
    """An input, read by `ops.host_load`."""


class DeviceToHostStream(Stream):
    """An output, written by `ops.host_store`."""


def h2d_stream(
    shape: Iterable[int], dtype: dtypes.dtype, name: str | None = None
) -> HostToDeviceStream:
    return HostToDeviceStream._create(TensorSpec(tuple(shape), dtype), name or "h2d_stream")


def d2h_stream(
    shape: Iterable[int], dtype: dtypes.dtype, name: str | None = None
) -> DeviceToHostStream:
    return DeviceToHostStream._create(TensorSpec(tuple(shape), dtype), name or "d2h_stream")
