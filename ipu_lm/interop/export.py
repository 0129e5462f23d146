"""Writes a model as a folder that Transformers opens."""

from __future__ import annotations

import json
import re
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Iterable, Iterator, Mapping

import torch
from torch import Tensor

from graphs.encoder import EncoderConfig
from ipu_lm.core import storage
from ipu_lm.core.errors import describe
from ipu_lm.core.state import LazyTensors
from ipu_lm.interop.configs import write_config
from ipu_lm.interop.families import FAMILIES, OUTPUT_BIAS, Family
from ipu_lm.interop.tokenizer import TOKENIZER_FILES

SHARD_BYTES = 500_000_000  # One shard is held in memory. A base-sized model still fits in one.

CONFIG_FILES = ("config.json", "generation_config.json")
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_INDEX = "model.safetensors.index.json"
_FIXED_NAMES = (
    *CONFIG_FILES,
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    "chat_template.jinja",
    _INDEX,
    *TOKENIZER_FILES,
)
_OWN_FILES = re.compile(
    "|".join([r"model(-[0-9]+-of-[0-9]+)?\.safetensors", *map(re.escape, _FIXED_NAMES)])
)


def export_model(
    folder: str | Path,
    family: str,
    encoder: EncoderConfig,
    weights: Mapping[str, Tensor],
    tokenizer: Any,
    *,
    extra_config: Mapping[str, Any] | None = None,
) -> None:
    """Write the model atomically. An earlier export is replaced; other files in `folder` stay.

    `tokenizer` may be None.
    """
    kind, encoder, weights = _equivalent(FAMILIES[family], encoder, weights)
    config = {
        "architectures": [kind.architecture(weights)],
        "pad_token_id": 0 if tokenizer is None else tokenizer.pad_token_id,
        **write_config(kind, encoder),
        **(extra_config or {}),
    }
    with model_folder(Path(folder), tokenizer) as staging:
        _write_weights(staging, kind, encoder, weights)
        (staging / "config.json").write_text(json.dumps(config, indent=2) + "\n")


@contextmanager
def model_folder(folder: Path, tokenizer: Any) -> Iterator[Path]:
    """Yield a folder to write a model in, which gains the tokenizer and then replaces `folder`."""
    with storage.staged_folder(folder, _OWN_FILES) as staging:
        yield staging
        try:
            if tokenizer is not None:
                tokenizer.save_pretrained(str(staging))
        except Exception as error:  # On a full disk, the tokenizers library raises a bare one.
            raise OSError(describe(error)) from error


def _equivalent(
    family: Family, encoder: EncoderConfig, weights: Mapping[str, Tensor]
) -> tuple[Family, EncoderConfig, Mapping[str, Tensor]]:
    """Convert a Google or Baidu variant that Transformers lacks into an equivalent model."""
    width, changed = encoder.embedding_size or encoder.hidden_size, {}
    names = list(weights)
    if encoder.embedding_size or encoder.layer_groups:
        family = FAMILIES["albert"]
        if not encoder.embedding_size:
            changed["embeddings.projection.weight"] = torch.eye(width)
            changed["embeddings.projection.bias"] = torch.zeros(width)
        if encoder.task_types:  # Fine-tuning uses the first task's alone.
            first_task, positions = (
                weights["embeddings.task.weight"][0],
                "embeddings.position.weight",
            )
            changed[positions] = weights[positions] + first_task
            names.remove("embeddings.task.weight")
        groups = encoder.layer_groups or encoder.layers
        encoder = replace(encoder, embedding_size=width, layer_groups=groups, task_types=0)
    if not encoder.token_types and "token_types" in family.settings:
        changed["embeddings.token_type.weight"] = torch.zeros(1, width)
        encoder = replace(encoder, token_types=1)
    equivalent = LazyTensors(
        [*names, *changed], lambda name: (changed if name in changed else weights)[name]
    )
    return family, encoder, equivalent


def _write_weights(
    folder: Path, family: Family, encoder: EncoderConfig, weights: Mapping[str, Tensor]
) -> None:
    def renamed() -> Iterator[tuple[str, Tensor]]:
        for name, tensor in weights.items():
            parts = family.tensor_names(name, encoder)
            if name == OUTPUT_BIAS and family.output_bias not in parts:
                parts, tensor = family.output_bias_names(), tensor.repeat(2)
            yield from zip(parts, tensor.chunk(len(parts)))

    write_weight_files(folder, renamed())


def write_weight_files(folder: Path, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Write tensors in Transformers' layout, with one shard at a time in memory."""
    total_size = 0

    def counted() -> Iterator[tuple[str, Tensor]]:
        nonlocal total_size
        for name, tensor in tensors:
            total_size += tensor.numel() * tensor.element_size()
            yield name, tensor

    shards = storage.write_shards(folder, "model", counted(), SHARD_BYTES)
    if len(shards) == 1:
        (folder / next(iter(shards))).rename(folder / "model.safetensors")
        return
    weight_map = {}
    for number, (written, names) in enumerate(shards.items(), start=1):
        filename = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        (folder / written).rename(folder / filename)
        weight_map.update(dict.fromkeys(names, filename))
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    (folder / _INDEX).write_text(json.dumps(index, indent=2) + "\n")
