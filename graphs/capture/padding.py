"""Streams whose rows may be short, and the padding at their ends that a CPU need not compute."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Iterable, Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from graphs.graph import Stream

IGNORED_LABEL = -100
# Each length is recorded once, so trimmed lengths are rounded up to one of this many.
_LENGTHS = 32


@dataclass(frozen=True)
class PaddedStream(Stream):
    """A stream whose shorter rows are filled up with `fill`.

    Where the data lacks a stream with `mask_of`, it is 1 wherever that other stream has a value.
    One that `lacks_mask` takes only whole rows, since its model would attend to the padding.
    """

    fill: int = 0
    mask_of: str | None = None
    lacks_mask: bool = False


def pad_columns(columns: Mapping[str, Any], streams: Mapping[str, Stream]) -> dict[str, Any]:
    """Fill up the short rows of PaddedStreams, and add their masks. Other faults are left in."""
    padded = dict(columns)
    for name, stream in streams.items():
        if not isinstance(stream, PaddedStream):
            continue
        if stream.mask_of and name not in columns and stream.mask_of in columns:
            rows = columns[stream.mask_of]
            padded[name] = [np.ones(as_array(row).shape, np.int64) for row in rows]
        rows = padded.get(name)
        is_whole = tuple(getattr(rows, "shape", ()))[1:] == stream.shape
        if isinstance(rows, Iterable) and not is_whole:
            padded[name] = [_padded_row(name, as_array(row), stream) for row in rows]
    return padded


def _padded_row(name: str, row: np.ndarray, stream: PaddedStream) -> np.ndarray:
    if row.ndim != len(stream.shape) or row.shape == stream.shape:
        return row
    if np.greater(row.shape, stream.shape).any():
        raise ValueError(
            f"stream {name!r} has a row of {list(row.shape)}, but the graph takes up to "
            f"{list(stream.shape)}; shorten it, or give to_graph a larger `length`"
        )
    if stream.lacks_mask:
        raise ValueError(
            f"stream {name!r} has a row of {list(row.shape)}, but to_graph saw only rows of "
            f"{list(stream.shape)} and so added no mask; put an attention_mask in its data"
        )
    dtype = np.int64 if row.dtype.kind in "iu" or not row.size else row.dtype
    padded = np.full(stream.shape, stream.fill, dtype)
    padded[tuple(map(slice, row.shape))] = row
    return padded


def as_array(value: Any) -> np.ndarray:
    """A value as an array. What is no array of numbers gets another type than a number's."""
    if isinstance(value, Tensor):
        value = (value.float() if value.is_floating_point() else value).detach().cpu()
    try:
        return np.asarray(value)
    except ValueError:  # nested lists of unequal length
        return np.asarray(None)


def is_mask(name: str) -> bool:
    return name.endswith("attention_mask")


class Sequences:
    """Groups the streams by length, where masks or labels show which positions are padding."""

    def __init__(self, streams: Mapping[str, Stream]) -> None:
        self.masks = [name for name in streams if is_mask(name) and streams[name].shape]
        self._fills = {name: getattr(stream, "fill", 0) for name, stream in streams.items()}
        self.labels = [
            name
            for name, stream in streams.items()
            if self._fills[name] == IGNORED_LABEL and len(stream.shape) == 1
        ]
        self._markers = [*(n for n in self.masks if len(streams[n].shape) == 1), *self.labels]
        self._groups = [
            [name for name, stream in streams.items() if stream.shape[:1] == length]
            for length in {streams[name].shape for name in self._markers}
        ]

    def trim(self, streams: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Cut off the last positions that are padding in every row."""
        trimmed = dict(streams)
        for names in self._groups:
            step = math.ceil(streams[names[0]].shape[1] / _LENGTHS)
            end = max(2, math.ceil(max(self._lengths(streams, names)) / step) * step)
            trimmed.update({name: streams[name][:, :end].contiguous() for name in names})
        return trimmed

    def shorten(self, streams: Mapping[str, Tensor], most: int) -> Mapping[str, Tensor]:
        """Rows of at most this length: the last real positions of each, and then some padding."""
        short = dict(streams)
        for names in self._groups:
            length = min(most, streams[names[0]].shape[1])
            kept = max(1, length * 3 // 4)
            for name in names:
                short[name] = torch.full_like(streams[name][:, :length], self._fills[name])
                for row, end in enumerate(self._lengths(streams, names)):
                    short[name][row, : min(end, kept)] = streams[name][
                        row, max(0, end - kept) : end
                    ]
        return short if self._groups else streams

    def total_lengths(self, streams: Mapping[str, Tensor]) -> np.ndarray | None:
        """The real positions of each row, over all of its sequences."""
        lengths = [self._lengths(streams, names) for names in self._groups]
        return np.sum(lengths, 0) if lengths else None

    def _lengths(self, streams: Mapping[str, Tensor], names: list[str]) -> list[int]:
        used = [streams[name] != self._fills[name] for name in names if name in self._markers]
        positions = torch.arange(1, used[0].shape[1] + 1)
        return positions.where(torch.stack(used).any(0), positions[0]).amax(1).tolist()

    def with_padding(self, streams: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Mask out the first row's last position."""
        padded = {**streams, **{name: streams[name].clone() for name in self.masks}}
        for name in self.masks:
            padded[name][0, ..., -1] = 0
        return padded

    def without_padding(self, streams: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {**streams, **{name: torch.ones_like(streams[name]) for name in self.masks}}


def pad_to(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Add zeros at the end of each axis of the rows, up to `shape`."""
    missing = [max(0, size - own) for size, own in zip(shape, tensor.shape[1:])]
    if not any(missing):
        return tensor
    return functional.pad(tensor, [side for size in reversed(missing) for side in (0, size)])
