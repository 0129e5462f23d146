"""Opens a Transformers model's weights, in whichever of its four layouts they were saved."""

from __future__ import annotations

from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor

from ipu_lm.core.errors import UserError
from ipu_lm.core.state import LazyTensors
from ipu_lm.core.storage import StoredTensors
from ipu_lm.interop.files import ModelFiles, read_json


class PickledTensors(LazyTensors):
    """Tensors in `.bin` files. These have no header, so one file at a time is held in memory."""

    def __init__(self, paths: list[Path]) -> None:
        load = lru_cache(maxsize=1)(_load_weights_only)
        self.shapes: dict[str, tuple[int, ...]] = {}
        places = {}
        for path in paths:
            for name, tensor in load(path).items():
                self.shapes[name], places[name] = tuple(tensor.shape), path
        super().__init__(places, lambda name: load(places[name])[name])


def open_weight_files(files: ModelFiles) -> StoredTensors | PickledTensors:
    if paths := _find_shards(files, "model.safetensors"):
        return StoredTensors(paths)
    if paths := _find_shards(files, "pytorch_model.bin"):
        return PickledTensors(paths)
    raise files.missing("weights (model.safetensors or pytorch_model.bin)")


def _find_shards(files: ModelFiles, filename: str) -> list[Path]:
    if whole := files.find(filename):
        return [whole]
    index = files.find(f"{filename}.index.json")
    if index is None:
        return []
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(
        isinstance(shard, str) and Path(shard).name == shard for shard in weight_map.values()
    ):
        raise UserError(f"{index}: weight_map must give each tensor a file in the same folder")
    paths = []
    for shard in sorted(set(weight_map.values())):
        path = files.find(shard)
        if path is None:
            raise files.missing(f"{shard}, which {index.name} lists")
        paths.append(path)
    return paths


def _load_weights_only(path: Path) -> dict[str, Tensor]:
    try:
        loaded = torch.load(path, map_location="cpu", weights_only=True)
        return {name: value for name, value in loaded.items() if isinstance(value, Tensor)}
    except Exception as error:  # Unpickling damaged data can raise nearly anything.
        raise UserError(
            f"{path}: it is damaged, or holds objects other than tensors, which are never "
            f"unpickled ({type(error).__name__})"
        ) from error
