"""Reads an encoder's settings from Transformers', Google's or Baidu's JSON, and writes them."""

from __future__ import annotations

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Mapping

from graphs.encoder import EncoderConfig
from ipu_lm.core.errors import UserError
from ipu_lm.interop.families import FAMILIES, Family
from ipu_lm.interop.hub import read_json

# The first name of each activation is the one exported.
_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "relu": "relu",
}
# Settings that change what a model computes, with the only value that the encoder has.
_REQUIRED = {
    "position_embedding_type": "absolute",
    "is_decoder": False,
    "add_cross_attention": False,
    "quantization_config": None,
}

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


def is_built_in(config: Mapping[str, Any]) -> bool:
    """Whether a config.json is for the built-in encoder. `read_config` may still refuse it."""
    family = FAMILIES.get(str(config.get("model_type")))
    if family is None or config.get("is_decoder"):
        return False
    return str(config.get(family.settings["activation"], "gelu")) in _ACTIVATIONS


def family_named(name: Any, source: str) -> Family:
    if not isinstance(name, str) or name not in FAMILIES:
        problem = "there is no model_type" if name is None else f"model_type is {name!r}"
        raise UserError(f"{source}: {problem}; the supported types are {', '.join(FAMILIES)}")
    return FAMILIES[name]


def read_config(family: Family, config: Mapping[str, Any], source: str) -> EncoderConfig:
    for key, supported in _REQUIRED.items():
        if config.get(key) not in (supported, None):
            raise UserError(f"{source}: {key} {config[key]!r} is not supported")
    values = {}
    for field, key in family.settings.items():
        default = getattr(family.defaults, field)
        if field == "position_offset":  # positions are counted from after the padding's id
            pad_id = config.get(key, default - 1)
            values[field] = _checked(pad_id, int, f"{source}: {key}", least=0) + 1
        elif field == "task_types":
            used = _checked(config.get("use_task_id", False), bool, f"{source}: use_task_id")
            values[field] = _checked(config.get(key, 3), int, f"{source}: {key}") if used else 0
        elif key in config:
            values[field] = _checked(config[key], type(default), f"{source}: {key}")
    encoder = replace(family.defaults, **values)
    if encoder.hidden_size % encoder.heads:
        raise UserError(
            f"{source}: {family.settings['hidden_size']} {encoder.hidden_size} is not a "
            f"multiple of {family.settings['heads']} {encoder.heads}"
        )
    return encoder


def write_config(family: Family, encoder: EncoderConfig) -> dict[str, Any]:
    values = asdict(encoder)
    for field, value in values.items():
        if field not in family.settings and value != getattr(family.defaults, field):
            raise ValueError(f"a {family.name} model cannot have {field} = {value}")
    values["activation"] = next(
        theirs for theirs, ours in _ACTIVATIONS.items() if ours == encoder.activation
    )
    values["position_offset"] -= 1
    config = {key: values[field] for field, key in family.settings.items()}
    if "task_types" in family.settings:
        config["use_task_id"] = encoder.task_types > 0
    return {"model_type": family.name, **config}


def read_model_config(path: str | Path, expected: str | None = None) -> tuple[str, EncoderConfig]:
    """Return a file's family and encoder. Its keys show whose it is, or else `expected` does."""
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
    """Read Google's form, whose GELU is tanh's and whose ALBERT projects only to change width."""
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


def _checked(value: Any, kind: type, setting: str, least: int = 1) -> Any:
    """Validate a setting: a string is the activation, an int a size and a float a fraction."""
    if kind is str:
        if isinstance(value, str) and value in _ACTIVATIONS:
            return _ACTIVATIONS[value]
        expected = f"one of {', '.join(_ACTIVATIONS)}"
    elif kind is bool:
        if isinstance(value, bool):
            return value
        expected = "true or false"
    elif kind is int:
        if type(value) is int and value >= least:
            return value
        expected = "a positive whole number" if least else "a whole number"
    else:
        if type(value) in (int, float) and 0 <= value < 1:
            return float(value)
        expected = "a number from 0 to below 1"
    raise UserError(f"{setting} must be {expected}, not {value!r}")
