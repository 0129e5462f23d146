"""A user's arrays or data set, as checked batches of streams."""

from __future__ import annotations

import itertools
from typing import Any, Collection, Dict, Iterable, Iterator, Mapping, Sequence, Sized, Union

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from graphs import Stream
from ipu_lm.core.errors import UserError

Data = Union[Mapping[str, Any], Dataset, Iterable[Any]]
Streams = Dict[str, np.ndarray]


class Examples:
    """Arrays by stream name, or examples: each a dict by name, or a tuple in the streams' order."""

    def __init__(
        self, data: Data, streams: Mapping[str, Stream], optional: Collection[str] = ()
    ) -> None:
        if isinstance(data, DataLoader):
            raise UserError("ipu_lm makes the batches itself, so give it the DataLoader's .dataset")
        if isinstance(data, (str, bytes)) or not isinstance(data, (Iterable, Dataset, Sized)):
            raise UserError(
                f"the data must be a dict of arrays, or a data set or iterable of examples, not "
                f"{data!r:.60}"
            )
        if hasattr(data, "iloc") and hasattr(data, "columns"):  # a DataFrame is indexed by column
            data = {name: column.tolist() for name, column in data.items()}  # type: ignore[union-attr]
        self._data: Any = data
        self._streams, self._optional = streams, optional
        self.count: int | None = None  # unknown for what can only be read in order
        if isinstance(data, Mapping):
            self._check_names(data, "the data")
            self._data = {name: self._array(name, data[name], ("rows",)) for name in data}
            counts = {name: len(array) for name, array in self._data.items()}
            if len(set(counts.values())) > 1:
                raise UserError(f"the streams differ in their number of rows: {counts}")
            self.count = max(counts.values(), default=0)
        elif isinstance(data, Sized) and hasattr(data, "__getitem__"):
            self.count = None if isinstance(data, IterableDataset) else len(data)
        if self.count == 0:
            raise UserError("the data holds no examples")

    def batches(self, size: int, order: Sequence[int] | None = None) -> Iterator[Streams]:
        """One pass over the examples. The last batch may be short."""
        if self.count is None:
            numbered = enumerate(self._data)
            while batch := list(itertools.islice(numbered, size)):
                yield self._stacked(batch)
            return
        order = range(self.count) if order is None else order
        for start in range(0, self.count, size):
            indices = list(order[start : start + size])
            if isinstance(self._data, dict):
                yield {name: array[indices] for name, array in self._data.items()}
            else:
                yield self._stacked([(index, self._data[index]) for index in indices])

    def first(self, size: int) -> Streams:
        batch = next(self.batches(size), None)
        if batch is None:
            raise UserError("the data holds no examples")
        return batch

    def _stacked(self, numbered: Sequence[tuple[int, Any]]) -> Streams:
        examples = [self._example(f"example {index}", example) for index, example in numbered]
        for (index, _), example in zip(numbered, examples):
            if example.keys() != examples[0].keys():
                raise UserError(
                    f"example {index} has {list(example)}, but example {numbered[0][0]} has "
                    f"{list(examples[0])}"
                )
        return {name: np.stack([example[name] for example in examples]) for name in examples[0]}

    def _example(self, place: str, example: Any) -> Streams:
        if isinstance(example, (tuple, list)) and len(example) <= len(self._streams):
            example = dict(zip(self._streams, example))
        if not isinstance(example, Mapping):
            raise UserError(
                f"{place}: expected a dict or tuple of {self._described()}, got "
                f"{type(example).__name__}"
            )
        self._check_names(example, place)
        return {name: self._array(name, example[name], (), f"{place}, ") for name in example}

    def _check_names(self, given: Collection[str], place: str) -> None:
        missing = {*self._streams} - {*given, *self._optional}
        if missing or {*given} - {*self._streams}:
            raise UserError(f"{place} has {list(given)}; expected {self._described()}")

    def _described(self) -> str:
        names = (
            f"{name!r} (optional)" if name in self._optional else repr(name)
            for name in self._streams
        )
        return f"the streams {', '.join(names)}"

    def _array(self, name: str, values: Any, rows: tuple[str, ...], place: str = "") -> np.ndarray:
        stream = self._streams[name]
        dtype = numpy_type(stream)
        expected = f"{place}stream {name!r}: expected {dtype} {_shape([*rows, *stream.shape])}"
        if isinstance(values, torch.Tensor):
            values = values.detach().cpu()
            values = values.float() if values.dtype == torch.bfloat16 else values  # NumPy has none
        try:
            array = np.asarray(values)
        except ValueError:
            raise UserError(f"{expected}, got rows of unequal length") from None
        fits = array.ndim >= len(rows) and array.shape[len(rows) :] == tuple(stream.shape)
        if not fits or not np.can_cast(array.dtype, dtype, "same_kind"):
            raise UserError(f"{expected}, got {array.dtype} {_shape(array.shape)}")
        converted = array.astype(dtype, copy=False)
        if (
            dtype.kind in "iu"
            and converted is not array
            and (lost := array[converted != array]).size
        ):
            raise UserError(f"{expected}, which cannot hold the value {lost[0]}")
        return converted


def numpy_type(stream: Stream) -> np.dtype[Any]:
    return torch.empty(0, dtype=stream.dtype).numpy().dtype


def filled(stream: Stream, rows: int, value: int) -> np.ndarray:
    return np.full((rows, *stream.shape), value, numpy_type(stream))


def _shape(sizes: Iterable[Any]) -> str:
    return f"[{', '.join(map(str, sizes))}]"
