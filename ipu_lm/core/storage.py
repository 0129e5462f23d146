"""Reads and writes tensor files in bounded memory, and writes folders atomically."""

from __future__ import annotations

import errno
import functools
import hashlib
import os
import re
import shutil
from abc import abstractmethod
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Iterable, Iterator, Mapping, Sequence

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ipu_lm.core.errors import UserError, describe
from ipu_lm.core.memory import explaining_out_of_memory
from ipu_lm.core.state import LazyTensors

_LEFTOVER = re.compile(r"\.(.+)\.(partial|replaced)")
_HUGE = 2**22  # bytes
_ALIGNMENT = 64  # torch's own, on which a product's rounding can depend


@dataclass(frozen=True)
class OpenedFile:
    """A file that is read again and again, with its size and time when it was first opened."""

    path: Path
    stamp: tuple[int, ...]

    @classmethod
    def at(cls, path: Path) -> OpenedFile:
        try:
            status = path.stat()
        except OSError as error:
            raise UserError(f"{path}: cannot read it ({describe(error)})") from error
        return cls(path.absolute(), (status.st_size, status.st_mtime_ns))

    @functools.lru_cache(maxsize=None)  # noqa: B019 - so that a process reads it through once
    def sha256(self) -> str:
        digest = hashlib.sha256()
        with self.unchanged(), self.path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
        return digest.hexdigest()

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Raise at the end of the block if the file has changed since it was first opened."""
        try:
            yield
        except OSError as error:
            raise UserError(f"{self.path}: cannot read it ({describe(error)})") from error
        finally:
            if self.at(self.path) != self:
                raise UserError(f"{self.path} has changed while it was in use")


class TensorFiles(LazyTensors):
    """Tensors in files, whose shapes are known without reading them. No file stays open."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.files = tuple(map(OpenedFile.at, paths))
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._places: dict[str, OpenedFile] = {}
        for file in self.files:
            for name, shape in self._shapes_in(file.path).items():
                self.shapes[name], self._places[name] = tuple(shape), file
        super().__init__(self.shapes, self._read_unchanged)

    def _read_unchanged(self, name: str) -> Tensor:
        file = self._places[name]
        with file.unchanged():
            return self._read(file.path, name)

    @abstractmethod
    def _shapes_in(self, path: Path) -> Mapping[str, Sequence[int]]: ...

    @abstractmethod
    def _read(self, path: Path, name: str) -> Tensor: ...


class StoredTensors(TensorFiles):
    """Tensors in safetensors files."""

    def _shapes_in(self, path: Path) -> Mapping[str, Sequence[int]]:
        with _opened(path) as file:
            return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118

    def _read(self, path: Path, name: str) -> Tensor:
        # A view would keep the file mapped, with every page that was ever read from it.
        with _opened(path) as file:
            return copied(file.get_tensor(name))


def copied(tensor: Tensor) -> Tensor:
    """A contiguous copy. NumPy asks for huge pages, so it makes a large one five times as fast."""
    size = tensor.numel() * tensor.element_size()
    if size < _HUGE or not tensor.is_cpu:
        return tensor.clone(memory_format=torch.contiguous_format)
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    memory = memory[-memory.ctypes.data % _ALIGNMENT :][:size]
    memory[:] = tensor.contiguous().view(-1).view(torch.uint8).numpy()
    return torch.from_numpy(memory).view(tensor.dtype).view(tensor.shape)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with explaining_out_of_memory(), safe_open(str(path), framework="pt") as file:
            yield file
    except (OSError, RuntimeError, SafetensorError) as error:  # torch maps the file.
        raise UserError(f"{path}: cannot read it as safetensors ({describe(error)})") from error


def write_shards(
    folder: Path, stem: str, tensors: Iterable[tuple[str, Tensor]], shard_bytes: int
) -> dict[str, list[str]]:
    """Write `STEM-00001.safetensors` and so on, and return each file's tensor names.

    Only one shard is in memory at a time. A tensor larger than `shard_bytes` gets its own.
    """
    files: dict[str, list[str]] = {}
    shard: dict[str, Tensor] = {}

    def flush() -> None:
        filename = f"{stem}-{len(files) + 1:05d}.safetensors"
        save_file(shard, str(folder / filename), metadata={"format": "pt"})
        # Some releases of safetensors make the file private, whatever the user's umask.
        with suppress(OSError):
            (folder / filename).chmod(folder.stat().st_mode & 0o666)
        files[filename] = list(shard)
        shard.clear()

    size = 0
    for name, tensor in tensors:
        tensor_bytes = tensor.numel() * tensor.element_size()
        if shard and size + tensor_bytes > shard_bytes:
            flush()
            size = 0
        # safetensors refuses strided tensors, and those that share memory.
        shard[name] = copied(tensor.detach())
        size += tensor_bytes
    if shard:
        flush()
    return files


@contextmanager
def staged_folder(target: Path, own_files: re.Pattern[str]) -> Iterator[Path]:
    """Yield an empty folder, then make it durable and rename it to `target`.

    Of an earlier `target`, only the files whose names match `own_files` are deleted. The others are
    the user's, and move to the new folder.
    """
    try:
        target = target.resolve()
        if target.exists() and not target.is_dir():
            raise NotADirectoryError(errno.ENOTDIR, "a file of that name is in the way")
        staging = _staging_path(target)
        target.parent.mkdir(parents=True, exist_ok=True)
        clear_leftovers(target, own_files)
        try:
            staging.mkdir()
            yield staging
            for path in [*staging.iterdir(), staging]:
                sync(path)
            if target.exists():
                os.replace(target, replaced_path(target))
            os.replace(staging, target)
            sync(target.parent)
        finally:
            with suppress(OSError):  # The next write tries again.
                clear_leftovers(target, own_files)
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot write {target}: {describe(error)}") from error


def replaced_path(target: Path) -> Path:
    """Where the earlier `target` is if a process died just before its successor took the name."""
    return target.with_name(f".{target.name}.replaced")


def intended_path(path: Path) -> Path:
    """The target of the write that left `path` behind, or else `path` itself."""
    leftover = _LEFTOVER.fullmatch(path.name)
    return path.with_name(leftover[1]) if leftover else path


def clear_leftovers(target: Path, own_files: re.Pattern[str]) -> None:
    """Undo an interrupted write of `target`, or finish it if the new folder is in place."""
    staging, replaced = _staging_path(target), replaced_path(target)
    if replaced.exists() and not target.exists():
        os.replace(replaced, target)
    elif replaced.exists():
        for path in list(replaced.iterdir()):
            if own_files.fullmatch(path.name):
                path.unlink()
            else:
                os.replace(path, target / path.name)
        replaced.rmdir()
    if staging.exists():
        shutil.rmtree(staging)


def _staging_path(target: Path) -> Path:
    return target.with_name(f".{target.name}.partial")


def sync(path: Path) -> None:
    """Make a file or folder last through a power cut."""
    is_folder = path.is_dir()
    if is_folder and os.name == "nt":  # Windows cannot open a folder.
        return
    descriptor = os.open(path, os.O_RDONLY if is_folder else os.O_RDWR)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network mounts have no sync.
            raise
    finally:
        os.close(descriptor)


def write_folder(folder: str | Path, files: Mapping[str, bytes]) -> None:
    """Write all of the files or none, even if killed. Other files in the folder stay."""
    with staged_folder(Path(folder), re.compile("|".join(map(re.escape, files)))) as staging:
        for name, content in files.items():
            (staging / name).write_bytes(content)
