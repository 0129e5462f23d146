"""The files of Graphcore's checkpoints: `model/TENSOR.npz` for each tensor, and a step count."""

from __future__ import annotations

import json
import os
import re
import zipfile
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from ipu_lm.core import storage
from ipu_lm.core.errors import UserError, describe
from ipu_lm.core.state import LazyTensors

# Versions from late 2022 spell a file's name with underscores for dots.
_OWN_FILES = re.compile(r"(embeddings|layer|squad|head)[._][\w.]*[._](weight|bias)\.npz")
_PICKLED_KEY = "ckpt"


def find_array_files(path: Path) -> list[Path]:
    """`path` is a checkpoint, its `model` folder, or one file with all the arrays."""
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


def check_writable(folder: Path) -> None:
    existing = next(
        path for path in (folder / "model", folder, *folder.parents) if os.path.exists(path)
    )
    if not existing.is_dir():
        raise UserError(f"Cannot write the folder {folder}: the file {existing} is in the way")
    for path in (existing, folder):
        if os.path.exists(path) and not os.access(path, os.W_OK | os.X_OK):
            raise UserError(f"Cannot write {folder}: {path} is read-only")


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
