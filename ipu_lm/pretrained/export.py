"""Writes a model as a folder that Transformers opens."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any, Iterator, Mapping

from torch import Tensor

from graphs.encoder import EncoderConfig
from ipu_lm import storage
from ipu_lm.pretrained.families import FAMILIES, Family
from ipu_lm.pretrained.tokenizer import TOKENIZER_FILES

SHARD_BYTES = 1_000_000_000

_INDEX = "model.safetensors.index.json"
_FIXED_NAMES = ("config.json", "chat_template.jinja", _INDEX, *TOKENIZER_FILES)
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
    write: bool = True,
) -> None:
    """Write the model atomically. An earlier export is replaced; other files in `folder` stay.

    With `write=False` it only reads the tensors, in the order in which the writer does.
    """
    if not write:
        storage.read_through(weights)
        return
    config = {**FAMILIES[family].write_config(encoder), "pad_token_id": tokenizer.pad_token_id}
    with storage.staged_folder(Path(folder), _OWN_FILES) as staging:
        _write_weights(staging, FAMILIES[family], weights)
        (staging / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        try:
            tokenizer.save_pretrained(str(staging))
        except Exception as error:  # On a full disk, the tokenizers library raises a bare one.
            raise OSError(storage.describe(error)) from error


def _write_weights(folder: Path, family: Family, weights: Mapping[str, Tensor]) -> None:
    total_size = 0

    def renamed() -> Iterator[tuple[str, Tensor]]:
        nonlocal total_size
        for name, tensor in weights.items():
            parts = family.tensor_names(name)
            total_size += tensor.numel() * tensor.element_size()
            yield from zip(parts, tensor.chunk(len(parts)))

    shards = storage.write_shards(folder, "model", renamed(), SHARD_BYTES)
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
