"""The encoder that tasks share: its dimensions, tokenizer, starting weights and export."""

from __future__ import annotations

import hashlib
import json
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Callable, Mapping, Sequence

from torch import Tensor

from graphs import Graph
from graphs.encoder import EncoderConfig
from ipu_lm.core.console import logger
from ipu_lm.core.errors import UserError
from ipu_lm.core.state import LazyTensors, State
from ipu_lm.interop.configs import read_model_config
from ipu_lm.interop.export import export_model
from ipu_lm.interop.families import FAMILIES, OUTPUT_BIAS, Family
from ipu_lm.interop.initial import head_part, new_head_parameters, random_weights
from ipu_lm.interop.pretrained import Pretrained, open_pretrained
from ipu_lm.interop.tokenizer import load_tokenizer, tokenizer_from_vocabulary
from ipu_lm.tasks.model_settings import ModelSettings
from ipu_lm.training.checkpoints import Checkpoint, check_shapes
from ipu_lm.training.task import InternalTask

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


class EncoderTask(InternalTask):
    """A task that runs on an `EncoderModel`, which owns its weights and its export."""

    reads_ahead = True
    model: EncoderModel

    def __init__(self, settings: Any) -> None:
        self._settings = settings
        self.model_settings = tuple(vars(settings.model))
        self.has_chosen_weights = "hf_model" in settings.actions.given

    def initial_weights(self, source: str | None) -> Mapping[str, Tensor]:
        return self.model.weights(self.graph, self._settings.training.seed, source)

    def loaded_weights(self, checkpoint: Checkpoint) -> Mapping[str, Tensor]:
        return self.model.loaded_weights(self.graph, self._settings.training.seed, checkpoint)

    def stored_architecture(self) -> Mapping[str, Any]:
        return self.model.stored_architecture()

    def export(self, folder: Path, weights: Mapping[str, Tensor], write: bool) -> None:
        self.model.export(folder, weights)


class EncoderModel:
    """The encoder that the settings describe, with its tokenizer and starting weights."""

    def __init__(self, settings: ModelSettings, vocabulary: Sequence[str] | None = None) -> None:
        """`vocabulary` serves a model with random weights that names no tokenizer."""
        self._settings, self._vocabulary = settings, vocabulary
        self.uses_tokenizer: Callable[[], bool] = lambda: True  # not if the data comes as ids
        if settings.hf_model and settings.model_config:
            raise UserError(
                "--hf_model and --model_config both give the model's dimensions; set one to None"
            )
        self._source = open_pretrained(settings.hf_model) if settings.hf_model else None
        self.family, self.config = choose_dimensions(
            settings, self._source, lambda: self._named_tokenizer
        )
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

    def weights(self, graph: Graph, seed: int, other: str | None) -> Mapping[str, Tensor]:
        """The starting weights: from the Transformers model `other`, if there is one."""
        source = open_pretrained(other) if other else self._source
        fresh = self._random_weights(graph, seed)
        if source is None:
            logger.info("Starting from random weights")
            return fresh
        check_alike(graph, self.config, asdict(source.encoder), f"--load {other}", "it")
        if other and self.uses_tokenizer() and source.has_tokenizer():
            self._check_vocabulary(_digest(source.tokenizer()), f"--load {other}", "it")
        weights, new_names = source.weights(graph, seed)
        _announce(other or self._settings.hf_model, new_names)
        return LazyTensors(weights, lambda name: (fresh if name in new_names else weights)[name])

    def loaded_weights(self, graph: Graph, seed: int, loaded: Checkpoint) -> Mapping[str, Tensor]:
        """A checkpoint's whole encoder, and those parts of its head that `graph` has too."""
        self.check_checkpoint(graph, loaded, f"--load {loaded.path}")
        stored = loaded.state.weights
        ours, fresh = dict(graph.named_parameters()), self._random_weights(graph, seed)
        new_names = new_head_parameters(graph, stored.__contains__)
        kept = [name for name in stored if name in ours or not name.startswith("head.")]
        weights = LazyTensors(
            [*kept, *new_names], lambda name: (fresh if name in new_names else stored)[name]
        )
        check_shapes(State(weights), graph)
        _announce(f"the weights in {loaded.path}", new_names)
        return weights

    def stored_architecture(self) -> Mapping[str, Any]:
        digest = {"vocabulary": self.vocabulary_digest} if self.uses_tokenizer() else {}
        return {**asdict(self.config), **digest}

    def check_checkpoint(self, graph: Graph, loaded: Checkpoint, source: str) -> None:
        """Refuse a checkpoint that was trained with other dimensions or another vocabulary."""
        theirs, advice = loaded.metadata.get("architecture", {}), "that run's model folder"
        check_alike(graph, self.config, theirs, source, advice)
        digest, exported = theirs.get("vocabulary"), loaded.path.parent.parent / "model"
        if not self.uses_tokenizer():
            return
        # Not every release stored the digest, but a finished run has its tokenizer.
        if digest is None and (exported / "tokenizer_config.json").is_file():
            digest = _digest(load_tokenizer(str(exported)))
        if digest:
            self._check_vocabulary(digest, source, advice)

    def export(
        self,
        folder: Path,
        weights: Mapping[str, Tensor],
        extra_config: Mapping[str, Any] | None = None,
    ) -> None:
        tokenizer = self.tokenizer if self.uses_tokenizer() else None
        export_model(
            folder, self.family.name, self.config, weights, tokenizer, extra_config=extra_config
        )
        if tokenizer is None:
            logger.info("The data came as token ids and no --tokenizer, so the model has none")

    def _random_weights(self, graph: Graph, seed: int) -> Mapping[str, Tensor]:
        deviation = self.config.initializer_range
        return random_weights(graph, seed, self._settings.initializer, deviation)

    def _check_vocabulary(self, digest: str, source: str, model: str) -> None:
        """Refuse another vocabulary, which passes every check of shapes if it has the same size."""
        if digest != self.vocabulary_digest:
            problem = f"{source} was trained with another vocabulary than this run's"
            if not self._settings.tokenizer:
                raise UserError(f"{problem}; give {model} as --tokenizer")
            logger.warning(problem)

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


def choose_dimensions(
    settings: ModelSettings, source: Pretrained | None, named_tokenizer: Callable[[], Any]
) -> tuple[Family, EncoderConfig]:
    """The family and dimensions of `--hf_model`, of `--model_config`, or else of the flags.

    Only the flags need the tokenizer, so it is fetched on demand.
    """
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
    """Refuse a model that differs where shapes don't show it, as in heads or activation."""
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
