"""Reads a Transformers model, by hub name or folder, into a graph's terms."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Mapping

import torch
from torch import Tensor

from graphs import Graph
from graphs.encoder import EncoderConfig
from ipu_lm.core.errors import UserError
from ipu_lm.core.state import LazyTensors
from ipu_lm.interop.families import FAMILIES, OUTPUT_BIAS
from ipu_lm.interop.files import ModelFiles, read_json
from ipu_lm.interop.initial import new_head_parameters, random_weights
from ipu_lm.interop.tokenizer import find_vocabulary, read_tokenizer
from ipu_lm.interop.transformers_config import family_named, read_config
from ipu_lm.interop.weight_files import open_weight_files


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


def open_pretrained(name_or_folder: str | Path) -> Pretrained:
    """Read a model's config.json, and nothing else yet."""
    files = ModelFiles(name_or_folder)
    path = files.find("config.json")
    if path is None:
        raise files.missing("config.json")
    config, source = read_json(path), f"config.json of {files.name}"
    family = family_named(config.get("model_type"), source)
    return Pretrained(family.name, read_config(family, config, source), config, files)
