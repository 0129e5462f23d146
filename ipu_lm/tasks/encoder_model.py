"""The encoder that the settings describe: its dimensions, tokenizer and starting weights."""

from __future__ import annotations

import dataclasses
from functools import cached_property
from pathlib import Path
from typing import Any, Mapping, Sequence

from torch import Tensor

from graphs import Graph
from graphs.encoder import EncoderConfig
from ipu_lm.errors import UserError
from ipu_lm.pretrained.export import export_model
from ipu_lm.pretrained.initial import random_weights
from ipu_lm.pretrained.source import open_pretrained
from ipu_lm.pretrained.tokenizer import load_tokenizer, tokenizer_from_vocabulary
from ipu_lm.tasks.model_settings import ModelSettings
from ipu_lm.training.console import logger

_DEFAULT_TOKENIZER = "google-bert/bert-base-uncased"
_BERT_BASE = EncoderConfig(30522, hidden_size=768, layers=12, heads=12, feed_forward_size=3072)
_DIMENSIONS = {
    "layers": "layers",
    "hidden_size": "hidden_size",
    "heads": "heads",
    "vocab_size": "vocab_size",
    "max_positional_length": "positions",
}


class EncoderModel:
    def __init__(self, settings: ModelSettings, vocabulary: Sequence[str] | None = None) -> None:
        """`vocabulary` serves a model with random weights that names no tokenizer."""
        self._settings, self._vocabulary = settings, vocabulary
        self._source = open_pretrained(settings.hf_model) if settings.hf_model else None
        config = self._checked_config(self._source.encoder) if self._source else self._new_config()
        if settings.sequence_length > config.positions:
            raise UserError(
                f"--sequence_length {settings.sequence_length} is more than the model's "
                f"{config.positions} positions"
            )
        if (dropout := settings.dropout_prob) is not None:
            config = dataclasses.replace(config, dropout=dropout, attention_dropout=dropout)
        self.config = config

    @cached_property
    def tokenizer(self) -> Any:
        tokenizer = self._load_tokenizer()
        if len(tokenizer) > self.config.vocab_size:
            raise UserError(
                f"The tokenizer has {len(tokenizer)} tokens, but the model's vocab_size is "
                f"{self.config.vocab_size}"
            )
        return tokenizer

    def weights(self, graph: Graph, seed: int, other: str | None) -> Mapping[str, Tensor]:
        """The starting weights: from the Transformers model `other`, if there is one."""
        source = open_pretrained(other) if other else self._source
        if source is None:
            logger.info("Starting from random weights")
            return random_weights(graph, seed)
        for name in ("layers", "heads", "activation"):  # the tensors' shapes don't show these
            theirs, ours = getattr(source.encoder, name), getattr(self.config, name)
            if theirs != ours:
                raise UserError(
                    f"--load {other} has {name} {theirs}, but the model has {ours}; to take its "
                    "dimensions too, give it as --hf_model"
                )
        weights, new_names = source.weights(graph, seed)
        new_head = f"; the head is new and starts at random ({', '.join(new_names)})"
        logger.info(
            f"Starting from {other or self._settings.hf_model}{new_head if new_names else ''}"
        )
        return weights

    def export(self, folder: Path, weights: Mapping[str, Tensor], write: bool) -> None:
        family = self._source.family if self._source else "bert"
        export_model(folder, family, self.config, weights, self.tokenizer, write=write)

    def _given_dimensions(self) -> dict[str, Any]:
        values = {flag: getattr(self._settings, flag) for flag in _DIMENSIONS}
        return {flag: value for flag, value in values.items() if value is not None}

    def _checked_config(self, config: EncoderConfig) -> EncoderConfig:
        for flag, value in self._given_dimensions().items():
            if value != (actual := getattr(config, _DIMENSIONS[flag])):
                raise UserError(
                    f"{flag} is {value}, but {self._settings.hf_model} has {actual}; drop the "
                    "setting, or use --hf_model None for random weights"
                )
        return config

    def _new_config(self) -> EncoderConfig:
        given = {_DIMENSIONS[flag]: value for flag, value in self._given_dimensions().items()}
        if "vocab_size" not in given and (self._settings.tokenizer or self._vocabulary):
            given["vocab_size"] = len(self._load_tokenizer())
        config = dataclasses.replace(_BERT_BASE, **given)
        heads = given.get("heads", max(1, config.hidden_size // 64))
        if config.hidden_size % heads:
            raise UserError(f"hidden_size {config.hidden_size} is not a multiple of heads {heads}")
        return dataclasses.replace(config, heads=heads, feed_forward_size=4 * config.hidden_size)

    def _load_tokenizer(self) -> Any:
        if self._settings.tokenizer:
            return load_tokenizer(self._settings.tokenizer)
        if self._source:
            return self._source.tokenizer()
        if self._vocabulary:
            return tokenizer_from_vocabulary(self._vocabulary)
        return load_tokenizer(_DEFAULT_TOKENIZER)
