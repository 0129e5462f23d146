"""Turns host data into NumPy arrays."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np
import torch

from ..unsupported import missing_names
from . import dtypes
from .errors import refusal

_NARROWED = {"int64": "int32", "uint64": "uint32", "float64": "float32"}


def to_numpy(
    x: Any,
    dtype: dtypes.dtype | None = None,
    downcast: bool = True,
    copy: bool = True,
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> np.ndarray:
    """Convert `x`, narrowing 64-bit data unless `dtype` is given or `downcast` is off."""
    if log2_scale is not None or nan_on_overflow is not None:
        raise refusal("log2_scale and nan_on_overflow apply to float8 only.", RuntimeError)
    if isinstance(x, np.memmap):
        _check_memmap(x, dtype)
        return x.copy() if copy else x
    array = np.asarray(x.detach().numpy() if isinstance(x, torch.Tensor) else x)
    if dtype is not None:
        wanted = dtype.as_numpy()
    else:
        wanted = np.dtype(_NARROWED.get(array.dtype.name, array.dtype)) if downcast else array.dtype
    if wanted == array.dtype and not copy:
        return array
    compact = without_repeats(array).astype(wanted, order="C")
    return compact if compact.shape == array.shape else np.broadcast_to(compact, array.shape)


def without_repeats(array: np.ndarray) -> np.ndarray:
    """Shrink broadcast axes to one element, so that copying costs only the distinct data."""
    if 0 not in array.strides:
        return array
    return array[tuple(slice(None) if stride else slice(1) for stride in array.strides)]


def table_to_string(
    rows: Sequence[Sequence[Any]], delimiter: str = " | ", header: bool = True
) -> str:
    """Lay rows out in columns, with a rule under the first if it is a header."""
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows)]
    lines = [delimiter.join(map(str.ljust, map(str, row), widths)) for row in rows]
    if header and len(lines) > 1:
        lines.insert(1, "-" * (len(lines[0]) + 1))
    return "".join(f"{line}\n" for line in lines)


def _check_memmap(array: np.memmap, dtype: dtypes.dtype | None) -> None:
    if dtype is not None and dtype.as_numpy() != array.dtype:
        raise refusal(f"A memory-mapped {array.dtype} array cannot become {dtype}.", ValueError)
    if not (array.flags.c_contiguous and array.flags.aligned):
        raise refusal("A memory-mapped array must be aligned and in C order.", ValueError)
    if array.dtype.name in _NARROWED:
        raise refusal(f"A memory-mapped array cannot be {array.dtype}.", ValueError)


__getattr__ = missing_names("popxl.utils")
