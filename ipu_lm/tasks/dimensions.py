"""An encoder's dimensions, from a checkpoint, a JSON file or the flags, which must all agree."""

from __future__ import annotations

from dataclasses import asdict, replace
from typing import Any, Callable, Mapping

from graphs import Graph
from graphs.encoder import EncoderConfig
from ipu_lm.core.errors import UserError
from ipu_lm.interop.configs import read_model_config
from ipu_lm.interop.families import FAMILIES, OUTPUT_BIAS, Family
from ipu_lm.interop.pretrained import Pretrained
from ipu_lm.tasks.model_settings import ModelSettings

# Flags, and the fields of EncoderConfig that they set.
_DIMENSIONS = {
    "layers": "layers",
    "hidden_size": "hidden_size",
    "heads": "heads",
    "intermediate_size": "feed_forward_size",
    "activation": "activation",
    "vocab_size": "vocab_size",
    "max_positional_length": "positions",
    "type_vocab_size": "token_types",
    "embedding_size": "embedding_size",
    "num_hidden_groups": "layer_groups",
    "inner_group_num": "inner_layers",
    "task_type_vocab_size": "task_types",
    "weight_sharing": "tied_output",
}
# In these, a model may differ from the one whose weights it takes.
_FREE_FIELDS = ("dropout", "attention_dropout", "initializer_range", "norm_epsilon")


def choose_dimensions(
    settings: ModelSettings, source: Pretrained | None, named_tokenizer: Callable[[], Any]
) -> tuple[Family, EncoderConfig]:
    """`source` is --hf_model. Only a model made from flags asks for the tokenizer, or its None."""
    if source:
        family, config = source.family, source.encoder
        _check_flags(settings, family, config, "hf_model")
    elif settings.model_config:
        family, config = read_model_config(settings.model_config, settings.model_type)
        _check_flags(settings, family, config, "model_config")
    else:
        family = settings.model_type or "bert"
        config = _from_flags(settings, FAMILIES[family], named_tokenizer())
    check_length(config, settings.sequence_length)
    if config.layer_groups > config.layers:
        raise UserError(
            f"num_hidden_groups {config.layer_groups} is more than the {config.layers} layers"
        )
    if (dropout := settings.dropout_prob) is not None:
        config = replace(config, dropout=dropout, attention_dropout=dropout)
    if settings.initializer_range:
        config = replace(config, initializer_range=settings.initializer_range)
    return FAMILIES[family], config


def longest_sequence(config: EncoderConfig) -> int:
    return config.positions - config.position_offset


def check_length(config: EncoderConfig, length: int) -> None:
    if length > (longest := longest_sequence(config)):
        raise UserError(f"--sequence_length {length} is more than the model's {longest} positions")


def check_alike(
    graph: Graph, config: EncoderConfig, theirs: Mapping[str, Any], source: str, model: str
) -> None:
    """The tensors' shapes show neither heads nor activation, nor the depth of shared layers."""
    predicts_tokens = OUTPUT_BIAS in dict(graph.named_parameters())
    free = _FREE_FIELDS if predicts_tokens else (*_FREE_FIELDS, "tied_output")
    flags = {field: flag for flag, field in _DIMENSIONS.items()}
    for field, ours in asdict(config).items():
        if field not in free and theirs.get(field, ours) != ours:
            raise UserError(
                f"{source} has {flags.get(field, field)} {theirs[field]}, but the model has "
                f"{ours}; to take its dimensions too, give {model} as --hf_model"
            )


def _given(settings: ModelSettings) -> dict[str, Any]:
    values = vars(settings)
    return {flag: values[flag] for flag in _DIMENSIONS if values.get(flag) is not None}


def _check_flags(settings: ModelSettings, family: str, config: EncoderConfig, source: str) -> None:
    actual = {flag: getattr(config, field) for flag, field in _DIMENSIONS.items()}
    actual["model_type"] = family
    for flag, value in {"model_type": settings.model_type or family, **_given(settings)}.items():
        if value != actual[flag]:
            raise UserError(
                f"{flag} is {value}, but {getattr(settings, source)} has {actual[flag]}; "
                f"use --{flag} None, or --{source} None for a new model of your dimensions"
            )


def _from_flags(settings: ModelSettings, family: Family, tokenizer: Any) -> EncoderConfig:
    given = {}
    for flag, value in _given(settings).items():
        field = _DIMENSIONS[flag]
        if field not in family.settings:
            owner = next(other for other in FAMILIES.values() if field in other.settings)
            raise UserError(f"{family.name} has no {flag}; it goes with --model_type {owner.name}")
        given[field] = value
    width = given.get("hidden_size", family.base.hidden_size)
    derived = {"heads": max(1, width // 64), "feed_forward_size": 4 * width}
    if tokenizer is not None:
        derived["vocab_size"] = len(tokenizer)
        # Transformers counts RoBERTa's positions from after the padding's id.
        if family.base.position_offset and tokenizer.pad_token_id is not None:
            derived["position_offset"] = offset = tokenizer.pad_token_id + 1
            derived["positions"] = longest_sequence(family.base) + offset
    config = replace(family.base, **{**derived, **given})
    if width % config.heads:
        raise UserError(f"hidden_size {width} is not a multiple of heads {config.heads}")
    return config
