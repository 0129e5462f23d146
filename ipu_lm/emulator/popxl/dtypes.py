"""PopXL's element types."""

from __future__ import annotations

import builtins
import contextlib
from typing import Any

import numpy as np
import torch

from ..unsupported import missing_names, not_emulated
from .errors import refusal

_BY_NAME: dict[str, dtype] = {}


class dtype:
    """The type of a tensor's elements."""

    _numpy: np.dtype

    def __init__(self) -> None:
        raise refusal("Use an existing dtype, such as popxl.float32.", TypeError)

    @property
    def name(self) -> str:
        return self._numpy.name

    @property
    def is_complex(self) -> builtins.bool:
        return self._numpy.kind == "c"

    @property
    def is_int(self) -> builtins.bool:
        return self._numpy.kind in "iu"

    @property
    def is_floating_point(self) -> builtins.bool:
        return self._numpy.kind == "f"

    @property
    def is_signed(self) -> builtins.bool:
        return self._numpy.kind in "ifc"

    @classmethod
    def from_name(cls, name: str) -> dtype:
        if name not in _BY_NAME:
            raise refusal(f"PopXL has no dtype named {name}.", ValueError)
        return _BY_NAME[name]

    @classmethod
    def as_dtype(cls, type_value: Any) -> dtype:
        """Convert a name, a Python, NumPy or torch type, or an array of one."""
        if type_value is builtins.float:
            return float32
        if isinstance(type_value, (np.ndarray, np.generic, torch.Tensor)):
            type_value = type_value.dtype
        if isinstance(type_value, torch.dtype):
            return cls.from_name(str(type_value).rpartition(".")[2])
        with contextlib.suppress(TypeError):
            return cls.from_name(np.dtype(type_value).name)
        raise refusal(f"PopXL has no dtype for {type_value!r}.", ValueError)

    def as_numpy(self) -> np.dtype:
        return self._numpy

    def as_torch(self) -> torch.dtype:
        if self in (uint16, uint32, uint64):
            raise refusal(f"{self} has no torch counterpart.", TypeError)
        return getattr(torch, self.name)

    def __repr__(self) -> str:
        return f"popxl.dtypes.{self.name}"


class _Float8(dtype):
    """A type that programs can name, and that nothing can hold."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Any:
        raise not_emulated(f"The dtype {self._name}")

    def __repr__(self) -> str:
        return f"popxl.dtypes.{self._name}"


def _define(name: str) -> dtype:
    defined = _BY_NAME[name] = object.__new__(dtype)
    defined._numpy = np.dtype(name)
    return defined


bool = _define("bool")
int8 = _define("int8")
int16 = _define("int16")
int32 = _define("int32")
int64 = _define("int64")
uint8 = _define("uint8")
uint16 = _define("uint16")
uint32 = _define("uint32")
uint64 = _define("uint64")
float16 = half = _define("float16")
float32 = float = _define("float32")
float64 = double = _define("float64")
float8_143, float8_152 = _Float8("float8_143"), _Float8("float8_152")
complex64 = _define("complex64")
complex128 = _define("complex128")

__getattr__ = missing_names("popxl.dtypes")
