"""Reads and writes the checkpoints of the BERT in Graphcore's PopXL example.

Such a checkpoint has `model/TENSOR.npz` for each tensor, and a step count.
"""

from __future__ import annotations

import json
import os
import re
import zipfile
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Iterable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from graphs import Graph
from graphs.encoder import Embeddings, EncoderLayer
from ipu_lm.core import storage
from ipu_lm.core.errors import UserError, describe
from ipu_lm.core.state import LazyTensors
from ipu_lm.interop.initial import new_head_parameters

_MODULES = {
    "embeddings.word": "embeddings.word",
    "embeddings.position": "embeddings.positional",
    "embeddings.token_type": "embeddings.token_type",
    "embeddings.norm": "embeddings.norm",
    "head.span": "squad.qa_outputs",
    "head.masked_lm.transform": "head.mlm.transform",
    "head.masked_lm.norm": "head.mlm.norm",
    "head.pooler": "head.nsp.pooler.dense",
    "head.summary": "head.nsp.pooler.dense",  # a classifier starts from the pooler
    "head.sentence": "head.nsp.seq_relationship",
}
_LAYER_MODULES = {
    "qkv": "attention.heads.qkv",
    "attention_output": "attention.output",
    "attention_norm": "attention.norm",
    "intermediate": "feed_forward.intermediate",
    "output": "feed_forward.output",
    "output_norm": "feed_forward.norm",
}
# Their tables have a multiple of 16 rows. The output bias keeps such a row from being predicted.
_ROW_MULTIPLE = 16
_PADDING = {
    "embeddings.word.weight": 0.0,
    "embeddings.positional.weight": 0.0,
    "embeddings.token_type.weight": 0.0,
    "head.mlm.bias": -1e4,
}
_MOST_NAMED = 5

# Versions from late 2022 spell a file's name with underscores for dots.
_OWN_FILES = re.compile(r"(embeddings|layer|squad|head)[._][\w.]*[._](weight|bias)\.npz")
_PICKLED_KEY = "ckpt"


def find_array_files(path: Path) -> list[Path]:
    """List the files of a checkpoint, of its `model` folder, or the one with all the arrays."""
    if os.path.isfile(path):
        return [path] if path.suffix.lower() == ".npz" else []
    for folder in (path / "model", storage.replaced_path(path / "model"), path):
        # macOS leaves a hidden namesake of each file in archives and on other file systems.
        if os.path.isdir(folder) and (files := sorted(folder.glob("[!.]*.npz"))):
            return files
    return []


class NpzTensors(LazyTensors):
    """Float32 tensors by the names inside the files. Shapes come from the headers alone."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._paths: dict[str, Path] = {}
        for path in paths:
            with _opened(path) as archive:
                for member in archive.namelist():
                    with archive.open(member) as file:
                        self._add(re.sub(r"\.npy$", "", member), path, *_header(file))
        super().__init__(self.shapes, self._read)

    def _add(self, name: str, path: Path, shape: tuple[int, ...], dtype: np.dtype) -> None:
        if dtype.hasobject:
            form = "Graphcore's form from before November 2022" if name == _PICKLED_KEY else name
            raise UserError(
                f"{path} holds a pickle ({form}), which could run any code and is never opened; "
                "docs/from-graphcore.md shows how to convert one that you trust"
            )
        # Of several files with one tensor, their loader takes the one named after it.
        earlier = self._paths.get(name)
        if earlier is None or _closeness(path, name) > _closeness(earlier, name):
            self.shapes[name], self._paths[name] = shape, path

    def _read(self, name: str) -> Tensor:
        path = self._paths[name]
        with _opened(path) as archive, archive.open(f"{name}.npy") as file:
            array = np.lib.format.read_array(file, allow_pickle=False)
        if array.dtype.kind != "f":
            raise UserError(f"{path}: {name} is {array.dtype}, not floating point")
        if not np.isfinite(array).all():
            raise UserError(f"{path}: {name} has values that are not finite")
        return torch.from_numpy(array.astype(np.float32, copy=False))


def read_weights(
    stored: NpzTensors, graph: Graph, fresh: Mapping[str, Tensor], source: str
) -> tuple[Mapping[str, Tensor], list[str]]:
    """Lazy weights, and the head's names that the checkpoint lacks and `fresh` supplies."""
    shapes = {name: tuple(parameter.shape) for name, parameter in graph.named_parameters()}
    new_names = new_head_parameters(graph, lambda name: _their_name(name) in stored)
    loaded = [name for name in shapes if name not in new_names]
    _check_named(loaded, source)
    theirs = {name: str(_their_name(name)) for name in loaded}
    for name, their_name in theirs.items():
        needed = shapes[name][::-1] if _is_transposed(name) else shapes[name]
        if stored.shapes.get(their_name, needed) not in (needed, _padded(their_name, needed)):
            raise UserError(
                f"{source}: {their_name} has the shape {list(stored.shapes[their_name])}, but the "
                f"model needs {list(needed)}"
            )
    if missing := [name for name in theirs.values() if name not in stored]:
        raise UserError(f"{source} lacks {_some(missing)}")
    unused = set(stored).difference(theirs.values())
    if layers := sorted(name for name in unused if name.startswith("layer.")):
        raise UserError(f"{source} has more layers than the model: {_some(layers)}")

    def convert(name: str) -> Tensor:
        if name not in theirs:
            return fresh[name]
        tensor = stored[theirs[name]]
        return (tensor.t() if _is_transposed(name) else tensor)[: shapes[name][0]].contiguous()

    return LazyTensors(shapes, convert), new_names


def check_writable(folder: Path) -> None:
    existing = next(
        path for path in (folder / "model", folder, *folder.parents) if os.path.exists(path)
    )
    if not existing.is_dir():
        raise UserError(f"Cannot write the folder {folder}: the file {existing} is in the way")
    for path in (existing, folder):
        if os.path.exists(path) and not os.access(path, os.W_OK | os.X_OK):
            raise UserError(f"Cannot write {folder}: {path} is read-only")


def their_arrays(weights: Mapping[str, Tensor], precision: str) -> Iterator[tuple[str, np.ndarray]]:
    for name, tensor in weights.items():
        array = (tensor.t() if _is_transposed(name) else tensor).detach().numpy()
        with np.errstate(over="ignore"):
            array = np.ascontiguousarray(array, precision)
        if not np.isfinite(array).all():
            raise UserError(f"{name} does not fit in {precision}; see --save_precision")
        their_name = str(_their_name(name))
        if their_name in _PADDING:
            rows, array = array, np.empty(_padded(their_name, array.shape), precision)
            array[: len(rows)], array[len(rows) :] = rows, _PADDING[their_name]
        yield their_name, array


def write_arrays(folder: Path, arrays: Iterable[tuple[str, np.ndarray]], steps: int) -> None:
    """Replace `model/` atomically, an array at a time. Files that aren't tensors stay."""
    with storage.staged_folder(folder / "model", _OWN_FILES) as staging:
        for name, array in arrays:
            np.savez(staging / f"{name}.npz", **{name: array})  # type: ignore[arg-type]
    # Their loader does without this file, so it can follow the weights.
    partial = folder / ".session_info.json.partial"
    try:
        with partial.open("w") as file:
            json.dump({"steps": steps}, file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, folder / "session_info.json")
    except OSError as error:
        raise UserError(f"Cannot write {folder}: {describe(error)}") from error


def check_encoder(graph: Graph, source: str) -> None:
    """Refuse an encoder that Graphcore's BERT, with its few settings, would compute differently."""
    if difference := next(_differences(graph), None):
        raise UserError(f"{source}: Graphcore's format is for BERT, but this model {difference}")


def check_expressible(graph: Graph, source: str) -> None:
    check_encoder(graph, source)
    _check_named([name for name, _ in graph.named_parameters()], source)


def _their_name(parameter: str) -> str | None:
    if parameter == "head.masked_lm.decoder.bias":  # Its weight is always the word embeddings.
        return "head.mlm.bias"
    module, _, leaf = parameter.rpartition(".")
    layer = re.fullmatch(r"layer([0-9]+)\.(.+)", module)
    if layer and layer[2] in _LAYER_MODULES:
        return f"layer.{layer[1]}.{_LAYER_MODULES[layer[2]]}.{leaf}"
    return f"{_MODULES[module]}.{leaf}" if module in _MODULES else None


def _padded(their_name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    return (shape[0] + -shape[0] % _ROW_MULTIPLE, *shape[1:]) if their_name in _PADDING else shape


def _is_transposed(parameter: str) -> bool:
    """Tell the linear layers, which Graphcore stores as `[inputs, outputs]`, from the tables."""
    return not parameter.startswith("embeddings.")


def _check_named(parameters: Sequence[str], source: str) -> None:
    if unnamed := [name for name in parameters if _their_name(name) is None]:
        raise UserError(f"{source}: Graphcore's format has no place for {_some(unnamed)}")


def _differences(graph: Graph) -> Iterator[str]:
    embeddings, layers = graph.stages[0], graph.stages[1:-1]
    if not isinstance(embeddings, Embeddings):
        yield "does not run on the built-in encoder"
        return
    token_types = 0 if embeddings.token_type is None else embeddings.token_type.num_embeddings
    if token_types != 2:
        yield f"has {token_types} token types, not 2"
    if embeddings.position_offset:
        yield f"counts positions from {embeddings.position_offset}"
    if len(set(layers)) < len(layers):
        yield "shares weights between layers"
    for layer in layers:
        if not isinstance(layer, EncoderLayer):
            yield "has other layers"
        elif not isinstance(layer.activation, nn.GELU):
            yield f"has {type(layer.activation).__name__}, not GELU"
        elif (width := layer.output.in_features) != (usual := 4 * layer.output.out_features):
            yield f"has a feed-forward width of {width}, not {usual}"


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more


def _closeness(path: Path, name: str) -> tuple[bool, bool]:
    return path.stem == name, path.stem == name.replace(".", "_")


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], np.dtype]:
    if np.lib.format.read_magic(file) != (1, 0):  # Later versions are for arrays of records.
        raise ValueError("not a plain array")
    shape, _, dtype = np.lib.format.read_array_header_1_0(file)
    if dtype.itemsize > np.dtype(np.float64).itemsize:  # A right shape must bound the size.
        raise ValueError(f"not an array of numbers, but of {dtype}")
    return shape, dtype


@contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except UserError:
        raise
    except Exception as error:  # zipfile, each decompressor and NumPy's parser have their own.
        raise UserError(f"{path}: cannot read it as npz ({describe(error)})") from error
