"""`ipu_lm.to_graph`, which turns any model into a Graph and infers its streams from data."""

from __future__ import annotations

import dataclasses
import inspect
import itertools
from dataclasses import dataclass
from typing import Any, Callable, Iterator, Mapping, Sequence, Sized

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset

from graphs import Graph
from graphs.capture.checking import verify
from graphs.capture.graph import CapturedGraph
from graphs.capture.padding import IGNORED_LABEL, PaddedStream, as_array, is_mask
from graphs.capture.recording import CaptureError, map_leaves
from ipu_lm.api import contract
from ipu_lm.api.examples import Data, Examples
from ipu_lm.core.errors import UserError
from ipu_lm.core.threads import borrowed_generator

_ROWS_CHECKED = 3
_ROWS_SAMPLED = 64
_BATCHES_SAMPLED = 4
_ROWS_OF_A_STREAM = 10_000


def to_graph(
    model: nn.Module,
    data: Data,
    *,
    loss: Callable[..., Tensor] | None = None,
    cuts: Sequence[str] | None = None,
    length: int | None = None,
) -> Graph:
    """Cut a model into the stages of a Graph, whose parameters stay the model's own.

    `data` is as for `train`, with the names of the model's arguments. `loss` takes the model's
    result and then streams, and returns a mean, or a value for each row or label. By default the
    model's own is used. `cuts` names the submodules that become stages, by default those in its
    lists of blocks. Rows of unequal length are padded to `length`, by default that of the longest.
    """
    if not isinstance(model, nn.Module):
        raise UserError(f"expected an nn.Module, got {type(model).__name__}")
    contract.check_modules(model)
    names = {name for name, _ in model.named_modules() if name}
    if isinstance(cuts, str) or not {*(cuts or ())} <= names:
        raise UserError(f"cuts must be a list of names from model.named_modules(), not {cuts!r}")
    if length is not None and (not isinstance(length, int) or length < 1):
        raise UserError(f"length must be a whole number above 0, not {length!r}")
    rows = _Rows(data)
    call = _Call.of(model, loss, rows.sample[0])
    inputs = _streams(model, call, rows, length)
    first = Examples([call.named(row) for row in rows.sample], inputs).first(_ROWS_CHECKED)
    examples = {name: torch.as_tensor(array) for name, array in first.items()}
    try:
        graph = CapturedGraph(model, inputs, examples, call.taking(inputs), cuts)
        if not any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers())):
            verify(graph, examples)
    except CaptureError as error:
        raise UserError(f"to_graph cannot cut {error}") from error
    return graph


class _Rows:
    """The examples of any kind of data, as they are, and a `sample` from all over it."""

    def __init__(self, data: Any) -> None:
        if isinstance(data, Iterator):
            raise UserError(
                "to_graph would use up examples of this iterator; give it a list of a few, and "
                "`length` if rows differ in length"
            )
        if hasattr(data, "iloc") and hasattr(data, "columns"):  # a DataFrame is indexed by column
            data = {name: column.tolist() for name, column in data.items()}
        if isinstance(data, Mapping):
            data = _rows_of(data)
        self._data = data
        indexed = isinstance(data, Sized) and hasattr(data, "__getitem__")
        if isinstance(data, (str, bytes)) or not (indexed or hasattr(data, "__iter__")):
            raise UserError(
                f"the data must be a dict of arrays, or hold examples, not {data!r:.60}"
            )
        self._count = len(data) if indexed and not isinstance(data, IterableDataset) else None
        with borrowed_generator():
            if self._count is None:
                # A collator pads each batch to one length, so several must be seen.
                rows = _BATCHES_SAMPLED * (getattr(data, "batch_size", None) or 1)
                step = max(1, rows // _ROWS_SAMPLED)
                self.sample = list(itertools.islice(self, 0, _ROWS_SAMPLED * step, step))
            else:
                step = max(1, self._count // _ROWS_SAMPLED)
                self.sample = [data[index] for index in range(0, self._count, step)]
        if not self.sample:
            raise UserError("the data holds no examples")

    def __iter__(self) -> Iterator[Any]:
        if self._count is not None:
            return (self._data[index] for index in range(self._count))
        if isinstance(self._data, DataLoader) and self._data.batch_sampler is not None:
            return (row for batch in self._data for row in _rows_of(batch))
        return itertools.islice(self._data, _ROWS_OF_A_STREAM)


def _rows_of(batch: Any) -> list[Any]:
    columns = list(batch.values()) if isinstance(batch, Mapping) else batch
    if not all(isinstance(column, Sized) and getattr(column, "ndim", 1) for column in columns):
        raise UserError("each value in the data must be an array or a list, with an item for a row")
    if len({len(column) for column in columns}) > 1:
        raise UserError(f"the streams differ in their number of rows: {[*map(len, columns)]}")
    rows = list(zip(*columns))
    return [dict(zip(batch, row)) for row in rows] if isinstance(batch, Mapping) else rows


@dataclass(frozen=True)
class _Call:
    """Calls a model and its loss function with the streams that each takes."""

    arguments: tuple[str, ...]  # of the model
    loss: Callable[..., Tensor] | None
    loss_arguments: tuple[str, ...]  # the streams that follow the model's result
    tuple_names: tuple[str, ...]  # of the values in an example that is a tuple
    options: Mapping[str, Any]

    @classmethod
    def of(cls, model: nn.Module, loss: Callable[..., Tensor] | None, example: Any) -> _Call:
        accepted, required = _arguments(model)
        asked = _arguments(loss)[1][1:] if loss else []
        names = (*required, *asked) if loss or required else tuple(accepted)
        if isinstance(example, (tuple, list)):
            example = dict(zip(names, example))
        if not isinstance(example, Mapping):
            raise UserError(f"example 0: expected a dict or a tuple, got {type(example).__name__}")
        numeric = [name for name, value in example.items() if as_array(value).dtype.kind in "biuf"]
        if "label" in numeric and "labels" in accepted and "label" not in (*accepted, *asked):
            numeric.append("labels")  # as Transformers' collators rename it
        if len(required) == 1 and not {*accepted} & {*numeric} and numeric:
            return cls._with_unnamed_input(loss, asked, numeric)
        if missing := [name for name in required if name not in numeric]:
            raise UserError(f"the model takes {missing[0]!r}, but the data has {list(example)}")
        if not {*accepted} & {*numeric}:
            raise UserError(f"the model takes {accepted}, but the data has {list(example)}")
        # A cache of keys and values would carry state from block to block.
        is_configured = getattr(getattr(model, "config", None), "use_cache", False)
        takes_options = inspect.getfullargspec(inspect.unwrap(model.forward)).varkw
        has_cache = "use_cache" in accepted or (is_configured and takes_options)
        options = {"use_cache": False} if has_cache else {}
        taken = tuple(name for name in accepted if name in numeric)
        return cls(taken, loss, _loss_streams(asked, numeric, taken), names, options)

    @classmethod
    def _with_unnamed_input(cls, loss: Any, asked: list[str], numeric: list[str]) -> _Call:
        """Make the call for a model such as nn.Sequential, whose one input goes by position."""
        first = tuple(name for name in numeric if name not in asked)[:1]
        return cls(first, loss, _loss_streams(asked, numeric, first), (), {"by_position": True})

    def named(self, example: Any) -> dict[str, Any]:
        """An example's values by name, without those that nothing takes."""
        if not isinstance(example, Mapping):
            example = dict(zip(self.tuple_names, example))
        example = {"labels": example["label"], **example} if "label" in example else example
        wanted = dict.fromkeys((*self.arguments, *self.loss_arguments))
        return {name: example[name] for name in wanted if name in example}

    def taking(self, inputs: Mapping[str, PaddedStream]) -> _Call:
        """Return this call with the masks that padding adds as further arguments."""
        masks = tuple(name for name, stream in inputs.items() if stream.mask_of)
        arguments = tuple(dict.fromkeys((*self.arguments, *masks)))
        return dataclasses.replace(self, arguments=arguments)

    def __call__(self, model: nn.Module, streams: Mapping[str, Tensor]) -> dict[str, Tensor]:
        given = {name: streams[name] for name in self.arguments}
        by_position = "by_position" in self.options
        result = model(*given.values()) if by_position else model(**given, **self.options)
        outputs = _by_name(result)
        if self.loss:
            wide = map_leaves(lambda t: t.float() if t.is_floating_point() else t, result, Tensor)
            outputs["loss"] = self.loss(wide, *(streams[name] for name in self.loss_arguments))
            if not isinstance(outputs["loss"], Tensor):
                raise UserError(f"loss must return a tensor, not {type(outputs['loss']).__name__}")
        return outputs

    def __deepcopy__(self, memo: Any) -> _Call:
        return self


def _arguments(function: Any) -> tuple[list[str], list[str]]:
    """The names that a module or function takes, and those of them without a default."""
    is_module = isinstance(function, nn.Module)
    parameters = inspect.signature(function.forward if is_module else function).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    accepted = [parameter.name for parameter in named]
    if (
        is_module
        and len(named) < len(parameters)
        and not hasattr(type(function), "main_input_name")
    ):
        # A wrapper, such as PEFT's, hands the rest on to the Transformers model inside it.
        inner = (each for each in function.modules() if hasattr(type(each), "main_input_name"))
        for model in itertools.islice(inner, 1):
            accepted += [name for name in _arguments(model)[0] if name not in accepted]
    return accepted, [parameter.name for parameter in named if parameter.default is parameter.empty]


def _loss_streams(asked: list[str], numeric: list[str], taken: Sequence[str]) -> tuple[str, ...]:
    """Choose the stream for each argument of the loss function.

    An argument such as `target`, which names no stream, gets the one that is left over.
    """
    spare = [name for name in numeric if name not in (*asked, *taken)]
    unknown = [name for name in asked if name not in numeric]
    if len(spare) != 1:
        spare = [name for name in numeric if name in ("labels", "label")][:1]
    if len(unknown) > len(spare):
        raise UserError(f"the loss function takes {unknown[0]!r}, but the data has {numeric}")
    return tuple(dict(zip(unknown, spare)).get(name, name) for name in asked)


def _by_name(result: Any) -> dict[str, Tensor]:
    if isinstance(result, Tensor):
        return {"output" if result.ndim else "loss": result}
    if isinstance(result, (tuple, list)) and not hasattr(result, "_fields"):
        result = {f"output_{index}": item for index, item in enumerate(result)}
        result = {"loss" if getattr(t, "ndim", 1) == 0 else n: t for n, t in result.items()}
    elif not isinstance(result, Mapping):
        result = result._asdict() if hasattr(result, "_fields") else getattr(result, "__dict__", {})
    return {
        name: tensor
        for name, tensor in result.items()
        if isinstance(tensor, Tensor) and not name.startswith("encoder_")
    }


def _streams(
    model: nn.Module, call: _Call, rows: _Rows, length: int | None
) -> dict[str, PaddedStream]:
    """Infer each input stream's shape, type and padding from the data.

    All of the data is read only if the sample's rows differ in shape.
    """
    shapes = _shapes([call.named(row) for row in rows.sample])
    if length is None and any(len({*each}) > 1 for each in shapes.values()):
        with borrowed_generator():
            shapes = _shapes(map(call.named, rows))
    first = call.named(rows.sample[0])
    tokens = [shapes[name] for name in shapes if name.endswith("input_ids") or is_mask(name)]
    pad_token = getattr(getattr(model, "config", None), "pad_token_id", None) or 0
    streams = {}
    for name, seen in shapes.items():
        kinds = {as_array(call.named(row)[name]).dtype.kind for row in rows.sample}
        dtype = torch.float32 if "f" in kinds else torch.bool if kinds == {"b"} else torch.int64
        shape = [
            length if length and (len({*sizes}) > 1 or seen in tokens) else max(sizes)
            for sizes in zip(*seen)
        ]
        fill = pad_token if name.endswith("input_ids") else 0
        if dtype == torch.int64 and (name == "labels" or name not in call.arguments):
            fill = 0 if is_mask(name) else IGNORED_LABEL
        streams[name] = PaddedStream(tuple(shape), dtype, fill)
    main = next(iter(first))
    row = streams[main].shape
    is_missing = len(row) == 1 and "attention_mask" in {*_arguments(model)[0]} - {*streams}
    mask = streams.get("attention_mask", PaddedStream(row, torch.int64))
    if is_missing and length is None and {*shapes[main]} == {row}:
        streams[main] = dataclasses.replace(streams[main], lacks_mask=True)
    elif is_missing or ("attention_mask" in call.arguments and mask.shape == row):
        streams["attention_mask"] = dataclasses.replace(mask, mask_of=main)
    return streams


def _shapes(examples: Any) -> dict[str, list[tuple[int, ...]]]:
    shapes: dict[str, list[tuple[int, ...]]] = {}
    for index, example in enumerate(examples):
        if shapes and example.keys() != shapes.keys():
            raise UserError(f"an example has {list(example)}, but the first has {list(shapes)}")
        for name, value in example.items():
            shapes.setdefault(name, []).append(as_array(value).shape)
            if len(shapes[name][-1]) != len(shapes[name][0]):
                raise UserError(
                    f"stream {name!r}: row {index} has the shape {list(shapes[name][-1])}, but "
                    f"the first has {list(shapes[name][0])}"
                )
    return shapes
