"""Reads a model's dimensions from a JSON file of Google's, Baidu's or Transformers'."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any, Mapping

from graphs.encoder import EncoderConfig
from ipu_lm.core.errors import UserError
from ipu_lm.interop.families import FAMILIES
from ipu_lm.interop.files import read_json
from ipu_lm.interop.transformers_config import family_named, read_config

_ALBERT_KEYS = {"embedding_size", "num_hidden_groups", "inner_group_num"}
_BAIDU_KEYS = {
    *("sent_type_vocab_size", "use_sentence_id", "task_type_vocab_size", "use_task_id"),
    *("emb_size", "emb_mapping_in"),
}
_BAIDU_ACTIVATIONS = {"gelu.precise": "gelu", "gelu.approximate": "gelu_new"}
# Baidu's encoder can be rearranged. These values make it BERT's.
_BAIDU_REQUIRED = {
    "param_share": "normal",
    "pre_encoder_cmd": "nd",
    "preprocess_cmd": "",
    "postprocess_cmd": "dan",
}


def read_model_config(path: str | Path, expected: str | None = None) -> tuple[str, EncoderConfig]:
    """The family and the encoder. The file's keys show whose it is, or else `expected` does."""
    config, source = read_json(Path(path)), str(path)
    if "model_type" in config:
        family = family_named(config["model_type"], source)
        return family.name, read_config(family, config, source)
    if "vocab_size" not in config:
        raise UserError(f"{source}: there is no vocab_size, so this is not a model's config")
    if _ALBERT_KEYS & config.keys():
        return "albert", _read_googles("albert", config, source)
    if _BAIDU_KEYS & config.keys() or expected in ("ernie", "roberta"):
        return _read_baidus(config, source, expected)
    return expected or "bert", _read_googles(expected or "bert", config, source)


def _read_googles(family: str, config: Mapping[str, Any], source: str) -> EncoderConfig:
    """Google's GELU is the tanh form, and its ALBERT projects only to change the width."""
    encoder = read_config(FAMILIES[family], config, source)
    if encoder.activation == "gelu":
        encoder = replace(encoder, activation="gelu_tanh")
    if encoder.embedding_size == encoder.hidden_size:
        encoder = replace(encoder, embedding_size=0)
    return encoder


def _read_baidus(
    config: Mapping[str, Any], source: str, expected: str | None
) -> tuple[str, EncoderConfig]:
    for key, supported in _BAIDU_REQUIRED.items():
        if config.get(key, supported) != supported:
            raise UserError(f"{source}: {key} {config[key]!r} is not supported")
    activation = str(config.get("hidden_act", "gelu"))
    has_types = config.get("use_sentence_id", True)
    types = config.get("sent_type_vocab_size", config.get("type_vocab_size", 2))
    renamed = {
        **config,
        "hidden_act": _BAIDU_ACTIVATIONS.get(activation, activation),
        "layer_norm_eps": config.get("epsilon", 1e-5),
        "type_vocab_size": types if has_types else 1,
    }
    encoder = read_config(FAMILIES["ernie"], renamed, source)
    encoder = replace(
        encoder,
        feed_forward_size=4 * encoder.hidden_size,
        token_types=encoder.token_types if has_types else 0,
    )
    width = config.get("emb_size", encoder.hidden_size)
    if config.get("emb_mapping_in"):
        if type(width) is not int or width < 1:
            raise UserError(f"{source}: emb_size must be a positive whole number, not {width!r}")
        return "ernie", replace(encoder, embedding_size=width)
    if width != encoder.hidden_size:
        raise UserError(f"{source}: emb_size differs from hidden_size, which needs emb_mapping_in")
    roberta = FAMILIES["roberta"].base
    looks_like_roberta = not has_types and encoder.positions == roberta.positions
    if (looks_like_roberta or expected == "roberta") and not encoder.task_types:
        return "roberta", replace(encoder, position_offset=roberta.position_offset)
    return "ernie", encoder
