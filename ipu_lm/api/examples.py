"""A user's arrays or data set, as checked batches of streams."""

from __future__ import annotations

import itertools
from typing import Any, Collection, Dict, Iterable, Iterator, Mapping, Sequence, Sized, Union

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from graphs import Graph, Stream
from graphs.capture.padding import PaddedStream, pad_columns
from ipu_lm.api.adapter import LABEL_WEIGHTS
from ipu_lm.core.console import logger
from ipu_lm.core.errors import UserError

Data = Union[Mapping[str, Any], Dataset, Iterable[Any]]
Streams = Dict[str, np.ndarray]


class Examples:
    """A user's data, in any of the forms that `train` and `predict` take.

    That is arrays by stream name; or examples, each a dict by name or a tuple in the streams'
    order; or a `DataLoader` of such batches.
    """

    def __init__(
        self, data: Data, streams: Mapping[str, Stream], optional: Collection[str] = ()
    ) -> None:
        if isinstance(data, (str, bytes)) or not isinstance(data, (Iterable, Dataset, Sized)):
            raise UserError(
                f"the data must be a dict of arrays, or a data set or iterable of examples, not "
                f"{data!r:.60}"
            )
        if hasattr(data, "iloc") and hasattr(data, "columns"):  # a DataFrame is indexed by column
            data = {name: column.tolist() for name, column in data.items()}  # type: ignore[union-attr]
        # A hub data set comes with columns that no model reads, such as the text before tokenising.
        is_from_hub = hasattr(getattr(data, "dataset", data), "column_names")
        self._pads = any(isinstance(stream, PaddedStream) for stream in streams.values())
        self._has_spare_columns = is_from_hub or self._pads
        optional = [*optional, *(n for n, s in streams.items() if getattr(s, "mask_of", None))]
        self._ignored: set[str] = set()
        is_batched = isinstance(data, DataLoader) and data.batch_sampler is not None
        self.loader: Any = data if is_batched else None
        self.is_arrays, self.is_one_shot = isinstance(data, Mapping), isinstance(data, Iterator)
        self._data: Any = data
        self._streams, self._optional = streams, optional
        self.count: int | None = None  # unknown for what can only be read in order
        if isinstance(data, Mapping):
            self._data = self._arrays(self._named("the data", data), "the data")
            self.count = row_count(self._data) if self._data else 0
        elif isinstance(data, Sized) and hasattr(data, "__getitem__"):
            self.count = None if isinstance(data, IterableDataset) else len(data)
        if self.count == 0:
            raise UserError("the data holds no examples")

    def batches(self, size: int, order: Sequence[int] | None = None) -> Iterator[Streams]:
        """One pass over the examples. The last batch may be short, and a loader's are its own."""
        if self.loader is not None:
            for number, loaded in enumerate(self.loader):
                yield self._loaded(f"batch {number}", loaded)
            return
        if self.count is None:
            numbered = enumerate(self._data)
            while batch := list(itertools.islice(numbered, size)):
                yield self._stacked(batch)
            return
        order = range(self.count) if order is None else order
        for start in range(0, len(order), size):
            indices = list(order[start : start + size])
            if self.is_arrays:
                yield {name: array[indices] for name, array in self._data.items()}
            else:
                yield self._stacked([(index, self._data[index]) for index in indices])

    def first(self, size: int) -> Streams:
        batch = next(self.batches(size), None)
        if batch is None:
            raise UserError("the data holds no examples")
        return {name: array[:size] for name, array in batch.items()}

    def _loaded(self, place: str, batch: Any) -> Streams:
        named = self._named(place, [batch] if isinstance(batch, torch.Tensor) else batch)
        if self.loader.collate_fn is default_collate:
            named = {name: _rows_first(values) for name, values in named.items()}
        return self._arrays(named, place, f"{place}, ")

    def _arrays(self, given: Mapping[str, Any], place: str, prefix: str = "") -> Streams:
        self._check_names(given, place)
        given = self._padded(given, prefix)
        arrays = {name: self._array(name, given[name], ("rows",), prefix) for name in given}
        counts = {name: len(array) for name, array in arrays.items()}
        if len(set(counts.values())) > 1:
            raise UserError(f"{prefix}the streams differ in their number of rows: {counts}")
        return arrays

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
        named = self._named(place, example)
        self._check_names(named, place)
        if self._pads:
            columns = self._padded({name: [value] for name, value in named.items()}, f"{place}, ")
            named = {name: column[0] for name, column in columns.items()}
        return {name: self._array(name, named[name], (), f"{place}, ") for name in named}

    def _padded(self, columns: Mapping[str, Any], prefix: str) -> Mapping[str, Any]:
        try:
            return pad_columns(columns, self._streams)
        except ValueError as error:
            raise UserError(f"{prefix}{error}") from None

    def _named(self, place: str, example: Any) -> Mapping[str, Any]:
        if isinstance(example, (tuple, list)) and len(example) <= len(self._streams):
            example = dict(zip(self._streams, example))
        if not isinstance(example, Mapping):
            raise UserError(
                f"{place}: expected a dict or tuple of {self._described()}, got "
                f"{type(example).__name__}"
            )
        if self._pads and "label" in example and "labels" in {*self._streams} - {*example}:
            # Transformers' collators rename it too.
            example = {"labels" if name == "label" else name: example[name] for name in example}
        used = {name: example[name] for name in example if name in self._streams}
        if not (self._has_spare_columns and {*self._streams} <= {*used, *self._optional} and used):
            return example
        if spare := [name for name in example if name not in {*used, *self._ignored}]:
            logger.info(f"Ignoring columns that the graph has no input for: {', '.join(spare)}")
            self._ignored.update(spare)
        return used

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


def training_examples(model: Graph, data: Data) -> Examples:
    """Wrap a user's data as the examples for a graph that `for_training` returned."""
    return Examples(data, model.inputs, optional=(LABEL_WEIGHTS,))


def label_weights(model: Graph, batch: Streams) -> np.ndarray:
    """How much each label of a batch counts. `model` comes from `for_training`."""
    weights = batch.get(LABEL_WEIGHTS, filled(model.inputs[LABEL_WEIGHTS], row_count(batch), 1))
    if not (np.isfinite(weights).all() and (weights >= 0).all()):
        raise UserError(f"stream {LABEL_WEIGHTS!r}: expected finite values of at least 0")
    counts = model.weigh_labels(batch)
    return weights if counts is None else weights * counts


def weighted(model: Graph, batch: Streams) -> Streams:
    """The batch with label weights that sum to 1, which make the summed loss a mean."""
    weights = label_weights(model, batch)
    return {**batch, LABEL_WEIGHTS: weights / np.float32(weights.sum(dtype=np.float64) or 1)}


def in_steps(batch: Streams, size: int) -> Iterator[Streams]:
    for start in range(0, row_count(batch), size):
        yield {name: array[start : start + size] for name, array in batch.items()}


def row_count(batch: Mapping[str, np.ndarray]) -> int:
    return len(next(iter(batch.values())))


def _rows_first(values: Any) -> Any:
    """Undo torch's default collation of lists, which gives a tensor for each position."""
    is_list = isinstance(values, (list, tuple)) and values and not isinstance(values[0], str)
    return torch.stack([_rows_first(each) for each in values], 1) if is_list else values
