"""Reads a Transformers model, by hub name or folder, into a graph's terms."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Mapping, Sequence

import torch
from torch import Tensor

from graphs import Graph
from graphs.encoder import EncoderConfig
from ipu_lm.core.errors import UserError
from ipu_lm.core.state import LazyTensors
from ipu_lm.core.storage import StoredTensors, TensorFiles
from ipu_lm.interop.configs import family_named, read_config
from ipu_lm.interop.families import FAMILIES, OUTPUT_BIAS
from ipu_lm.interop.hub import ModelFiles, read_json
from ipu_lm.interop.initial import new_head_parameters, random_weights
from ipu_lm.interop.tokenizer import find_vocabulary, read_tokenizer


def open_pretrained(model: str | Path | ModelFiles) -> Pretrained:
    """Read a model's config.json, and nothing else yet."""
    files = model if isinstance(model, ModelFiles) else ModelFiles(model)
    config, source = files.config, f"config.json of {files.name}"
    family = family_named(config.get("model_type"), source)
    return Pretrained(family.name, read_config(family, config, source), config, files)


@dataclass(frozen=True)
class Pretrained:
    """A model whose settings are known. Its tokenizer and weights are fetched on request."""

    family: str
    encoder: EncoderConfig
    config: Mapping[str, Any]  # its config.json
    _files: ModelFiles

    def has_tokenizer(self) -> bool:
        return find_vocabulary(self._files) is not None

    def tokenizer(self) -> Any:
        """The model's fast tokenizer."""
        tokenizer = read_tokenizer(self._files)
        size = max(tokenizer.get_vocab().values()) + 1
        if size > self.encoder.vocab_size:
            raise UserError(
                f"The tokenizer of {self._files.name} has {size} tokens, but the vocab_size in "
                f"its config.json is {self.encoder.vocab_size}"
            )
        return tokenizer

    def weights(self, graph: Graph, seed: int) -> tuple[Mapping[str, Tensor], list[str]]:
        """Lazy float32 weights for `graph`, and the names of those that start at random.

        Only parts of the last stage, the task's head, may start at random, each as a whole.
        """
        stored = open_weight_files(self._files)
        spellings = {self._plain(name): name for name in stored}
        parameters = dict(graph.named_parameters())
        family = FAMILIES[self.family]
        parts = {name: family.tensor_names(name, self.encoder) for name in parameters}
        if OUTPUT_BIAS in parts:
            (usual,) = parts[OUTPUT_BIAS]
            found = (name for name in (usual, *family.output_bias_names()) if name in spellings)
            parts[OUTPUT_BIAS] = (next(found, usual),)
        new_names = new_head_parameters(
            graph, lambda name: any(self._plain(part) in spellings for part in parts[name])
        )

        def checked_spelling(part: str, expected: list[int]) -> str:
            spelling = spellings.get(self._plain(part))
            if spelling is None:
                raise UserError(f"The model {self._files.name} lacks the tensor {part}")
            if list(stored.shapes[spelling]) != expected:
                raise UserError(
                    f"The tensor {spelling} of {self._files.name} has the shape "
                    f"{list(stored.shapes[spelling])}, but the model needs {expected}"
                )
            return spelling

        sources = {}
        for name, parameter in parameters.items():
            if name not in new_names:
                shape = [parameter.shape[0] // len(parts[name]), *parameter.shape[1:]]
                sources[name] = [checked_spelling(part, shape) for part in parts[name]]
        fresh = random_weights(graph, seed)

        def convert(name: str) -> Tensor:
            if name not in sources:
                return fresh[name]
            tensors = [stored[source].detach().float().contiguous() for source in sources[name]]
            return torch.cat(tensors) if len(tensors) > 1 else tensors[0]

        return LazyTensors(parameters, convert), new_names

    def _plain(self, name: str) -> str:
        """A tensor's name without the family's prefix, and without TensorFlow's gamma and beta."""
        name = re.sub(rf"^{self.family}\.", "", name)
        return re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name))


def open_weight_files(files: ModelFiles) -> TensorFiles:
    """Open a model's weights, in whichever of Transformers' four layouts they were saved."""
    if paths := _find_shards(files, "model.safetensors"):
        return StoredTensors(paths)
    if paths := _find_shards(files, "pytorch_model.bin"):
        return PickledTensors(paths)
    raise files.missing("weights (model.safetensors or pytorch_model.bin)")


class PickledTensors(TensorFiles):
    """Tensors in `.bin` files. These have no header, so one file at a time is held in memory."""

    def __init__(self, paths: list[Path]) -> None:
        self._load = lru_cache(maxsize=1)(_load_weights_only)
        super().__init__(paths)

    def _shapes_in(self, path: Path) -> Mapping[str, Sequence[int]]:
        return {name: tensor.shape for name, tensor in self._load(path).items()}

    def _read(self, path: Path, name: str) -> Tensor:
        return self._load(path)[name]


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
