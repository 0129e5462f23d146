"""The encoder that the settings describe: its dimensions, tokenizer and starting weights."""

from __future__ import annotations

import hashlib
import json
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Mapping, Sequence

from torch import Tensor

from graphs import Graph
from graphs.encoder import EncoderConfig
from ipu_lm.backends.state import LazyTensors, State
from ipu_lm.errors import UserError
from ipu_lm.pretrained.export import export_model
from ipu_lm.pretrained.families import FAMILIES, OUTPUT_BIAS
from ipu_lm.pretrained.initial import head_part, new_head_parameters, random_weights
from ipu_lm.pretrained.model_config import read_model_config
from ipu_lm.pretrained.source import open_pretrained
from ipu_lm.pretrained.tokenizer import load_tokenizer, tokenizer_from_vocabulary
from ipu_lm.tasks.model_settings import ModelSettings
from ipu_lm.training.checkpoints import Checkpoint, check_shapes
from ipu_lm.training.console import logger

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


class EncoderModel:
    def __init__(self, settings: ModelSettings, vocabulary: Sequence[str] | None = None) -> None:
        """`vocabulary` serves a model with random weights that names no tokenizer."""
        self._settings, self._vocabulary = settings, vocabulary
        if settings.hf_model and settings.model_config:
            raise UserError(
                "--hf_model and --model_config both give the model's dimensions; set one to None"
            )
        self._source = open_pretrained(settings.hf_model) if settings.hf_model else None
        if self._source:
            family, config = self._source.family, self._source.encoder
            self._check_flags(family, config, "hf_model")
        elif settings.model_config:
            family, config = read_model_config(settings.model_config, settings.model_type)
            self._check_flags(family, config, "model_config")
        else:
            family = settings.model_type or "bert"
            config = self._new_config(family)
        if settings.sequence_length > (positions := config.positions - config.position_offset):
            raise UserError(
                f"--sequence_length {settings.sequence_length} is more than the model's "
                f"{positions} positions"
            )
        if config.layer_groups > config.layers:
            raise UserError(
                f"num_hidden_groups {config.layer_groups} is more than the {config.layers} layers"
            )
        if (dropout := settings.dropout_prob) is not None:
            config = replace(config, dropout=dropout, attention_dropout=dropout)
        if settings.initializer_range:
            config = replace(config, initializer_range=settings.initializer_range)
        self.family, self.config = FAMILIES[family], config
        self.saved_config = self._source.config if self._source else {}  # hf_model's config.json

    @cached_property
    def tokenizer(self) -> Any:
        tokenizer = self._named_tokenizer
        if tokenizer is None:
            source = self._source
            tokenizer = source.tokenizer() if source else load_tokenizer(self.family.tokenizer)
        if len(tokenizer) > self.config.vocab_size:
            raise UserError(
                f"The tokenizer {tokenizer.name_or_path} has {len(tokenizer)} tokens, but the "
                f"model's vocab_size is {self.config.vocab_size}; see --tokenizer"
            )
        return tokenizer

    @cached_property
    def vocabulary_digest(self) -> str:
        return _digest(self.tokenizer)

    def has_own_tokenizer(self) -> bool:
        """Whether the settings name one, as opposed to leaving it to the family."""
        named = self._named_tokenizer is not None
        return named or (self._source is not None and self._source.has_tokenizer())

    def weights(
        self, graph: Graph, seed: int, other: str | None, with_tokenizer: bool = True
    ) -> Mapping[str, Tensor]:
        """The starting weights: from the Transformers model `other`, if there is one."""
        source = open_pretrained(other) if other else self._source
        fresh = self._random_weights(graph, seed)
        if source is None:
            logger.info("Starting from random weights")
            return fresh
        self._check_alike(graph, asdict(source.encoder), f"--load {other}", "it")
        if other and with_tokenizer and source.has_tokenizer():
            self._check_vocabulary(_digest(source.tokenizer()), other, "it")
        weights, new_names = source.weights(graph, seed)
        _announce(other or self._settings.hf_model, new_names)
        return LazyTensors(weights, lambda name: (fresh if name in new_names else weights)[name])

    def loaded_weights(
        self, graph: Graph, seed: int, loaded: Checkpoint, with_tokenizer: bool = True
    ) -> Mapping[str, Tensor]:
        """A checkpoint's whole encoder, and those parts of its head that `graph` has too."""
        theirs, stored = loaded.metadata.get("architecture", {}), loaded.state.weights
        self._check_alike(graph, theirs, f"--load {loaded.path}", "that run's model folder")
        if with_tokenizer and "vocabulary" in theirs:
            self._check_vocabulary(theirs["vocabulary"], loaded.path, "that run's model folder")
        ours, fresh = dict(graph.named_parameters()), self._random_weights(graph, seed)
        new_names = new_head_parameters(graph, stored.__contains__)
        kept = [name for name in stored if name in ours or not name.startswith("head.")]
        weights = LazyTensors(
            [*kept, *new_names], lambda name: (fresh if name in new_names else stored)[name]
        )
        check_shapes(State(weights), graph)
        _announce(f"the weights in {loaded.path}", new_names)
        return weights

    def export(
        self,
        folder: Path,
        weights: Mapping[str, Tensor],
        write: bool,
        with_tokenizer: bool = True,
        extra_config: Mapping[str, Any] | None = None,
    ) -> None:
        tokenizer = self.tokenizer if with_tokenizer else None
        export_model(
            folder,
            self.family.name,
            self.config,
            weights,
            tokenizer,
            write=write,
            extra_config=extra_config,
        )

    def _random_weights(self, graph: Graph, seed: int) -> Mapping[str, Tensor]:
        deviation = self.config.initializer_range
        return random_weights(graph, seed, self._settings.initializer, deviation)

    def _check_alike(
        self, graph: Graph, theirs: Mapping[str, Any], source: str, model: str
    ) -> None:
        """The tensors' shapes show neither heads nor activation, nor the depth of shared layers."""
        predicts_tokens = OUTPUT_BIAS in dict(graph.named_parameters())
        free = _FREE_FIELDS if predicts_tokens else (*_FREE_FIELDS, "tied_output")
        flags = {field: flag for flag, field in _DIMENSIONS.items()}
        for field, ours in asdict(self.config).items():
            if field not in free and theirs.get(field, ours) != ours:
                raise UserError(
                    f"{source} has {flags.get(field, field)} {theirs[field]}, but the model has "
                    f"{ours}; to take its dimensions too, give {model} as --hf_model"
                )

    def _check_vocabulary(self, digest: str, source: str | Path, model: str) -> None:
        """Two vocabularies of one size pass every check of shapes."""
        if digest != self.vocabulary_digest:
            problem = f"--load {source} was trained with another vocabulary than this run's"
            if not self._settings.tokenizer:
                raise UserError(f"{problem}; give {model} as --tokenizer")
            logger.warning(problem)

    def _given_dimensions(self) -> dict[str, Any]:
        given = vars(self._settings)
        return {flag: given[flag] for flag in _DIMENSIONS if given.get(flag) is not None}

    def _check_flags(self, family: str, config: EncoderConfig, source: str) -> None:
        actual = {flag: getattr(config, field) for flag, field in _DIMENSIONS.items()}
        actual["model_type"] = family
        given = {"model_type": self._settings.model_type or family, **self._given_dimensions()}
        for flag, value in given.items():
            if value != actual[flag]:
                raise UserError(
                    f"{flag} is {value}, but {getattr(self._settings, source)} has {actual[flag]}; "
                    f"use --{flag} None, or --{source} None for a new model of your dimensions"
                )

    def _new_config(self, name: str) -> EncoderConfig:
        family, given = FAMILIES[name], {}
        for flag, value in self._given_dimensions().items():
            field = _DIMENSIONS[flag]
            if field not in family.settings:
                owner = next(other for other in FAMILIES.values() if field in other.settings)
                raise UserError(f"{name} has no {flag}; it goes with --model_type {owner.name}")
            given[field] = value
        width = given.get("hidden_size", family.base.hidden_size)
        derived = {"heads": max(1, width // 64), "feed_forward_size": 4 * width}
        if (tokenizer := self._named_tokenizer) is not None:
            derived["vocab_size"] = len(tokenizer)
            # Transformers counts RoBERTa's positions from after the padding's id.
            if family.base.position_offset and tokenizer.pad_token_id is not None:
                derived["position_offset"] = offset = tokenizer.pad_token_id + 1
                derived["positions"] = family.base.positions - family.base.position_offset + offset
        config = replace(family.base, **{**derived, **given})
        if width % config.heads:
            raise UserError(f"hidden_size {width} is not a multiple of heads {config.heads}")
        return config

    @cached_property
    def _named_tokenizer(self) -> Any:
        if self._settings.tokenizer:
            return load_tokenizer(self._settings.tokenizer)
        if self._vocabulary and not self._source:
            return tokenizer_from_vocabulary(self._vocabulary)
        return None


def _digest(tokenizer: Any) -> str:
    return hashlib.sha256(json.dumps(tokenizer.get_vocab(), sort_keys=True).encode()).hexdigest()


def _announce(source: str | None, new_names: Sequence[str]) -> None:
    parts = ", ".join(dict.fromkeys(map(head_part, new_names)))
    new = f"; the head is new and starts at random in {parts}" if parts else ""
    logger.info(f"Starting from {source}{new}")
