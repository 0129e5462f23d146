"""The encoder in `graphs`, which packs its rows, for the families that it covers."""

from __future__ import annotations

from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Callable, Mapping, Sequence

from torch import Tensor, nn

from graphs import Graph
from graphs.classifier import encoder_classifier
from graphs.encoder import EncoderConfig
from graphs.span import span_graph
from ipu_lm.core.console import logger
from ipu_lm.core.errors import UserError
from ipu_lm.core.meta_init import meta_init
from ipu_lm.interop.configs import is_built_in, read_model_config
from ipu_lm.interop.export import export_model
from ipu_lm.interop.families import FAMILIES, OUTPUT_BIAS, Family
from ipu_lm.interop.hub import ModelFiles
from ipu_lm.interop.pretrained import Pretrained, open_pretrained
from ipu_lm.interop.tokenizer import load_tokenizer, tokenizer_from_vocabulary
from ipu_lm.tasks.encoder_model import EncoderModel, check_length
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


class BuiltInEncoder(EncoderModel):
    """The built-in encoder with the dimensions of `--hf_model`, `--model_config` or the flags."""

    def __init__(
        self,
        settings: ModelSettings,
        vocabulary: Sequence[str] | None = None,
        files: ModelFiles | None = None,
    ) -> None:
        """Open `--hf_model`, or its `files`. A new model with no tokenizer takes `vocabulary`."""
        super().__init__(settings)
        self._vocabulary = vocabulary
        if settings.hf_model and settings.model_config:
            raise UserError(
                "--hf_model and --model_config both give the model's dimensions; set one to None"
            )
        self._source = None
        if settings.hf_model:
            files = files or ModelFiles(settings.hf_model, settings.hf_revision)
            self._source = open_pretrained(files)
        self.family, self.config = choose_dimensions(
            settings, self._source, lambda: self._named_tokenizer
        )
        self.saved_config = self._source.config if self._source else {}
        self.longest_sequence = longest_sequence(self.config)
        self.initializer_range = self.config.initializer_range

    @cached_property
    def tokenizer(self) -> Any:
        tokenizer = self._named_tokenizer
        if tokenizer is None:
            source = self._source
            tokenizer = source.tokenizer() if source else load_tokenizer(self.family.tokenizer)
        self._check_size(tokenizer, self.config.vocab_size)
        return tokenizer

    def has_own_tokenizer(self) -> bool:
        """Whether --tokenizer or the model supplies a tokenizer, so that no default is used."""
        named = self._named_tokenizer is not None
        return named or (self._source is not None and self._source.has_tokenizer())

    def span_graph(self, length: int, slots: int) -> Graph:
        check_length(length, self.longest_sequence)
        with meta_init():
            return span_graph(self.config, length, slots)

    def classifier_graph(self, length: int, slots: int, labels: Sequence[str]) -> Graph:
        activation = nn.ReLU() if self.family.name == "distilbert" else nn.Tanh()
        with meta_init():
            return encoder_classifier(self.config, length, slots, len(labels), activation)

    def read_weights(
        self, graph: Graph, other: str | None
    ) -> tuple[Mapping[str, Tensor], list[str]]:
        source = self._source
        if other:
            files, flag = ModelFiles(other), f"--load {other}"
            if not is_built_in(files.config):
                self._check_alike(graph, {"transformers": files.config}, flag, "it")
            source = open_pretrained(files)
            self._check_alike(graph, asdict(source.encoder), flag, "it")
            if self.uses_tokenizer() and source.has_tokenizer():
                self._check_tokenizer(source.tokenizer(), flag, "it")
        assert source is not None
        return source.weights(graph, seed=0)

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

    def _architecture(self) -> Mapping[str, Any]:
        return asdict(self.config)

    def _check_alike(
        self, graph: Graph, theirs: Mapping[str, Any], source: str, model: str
    ) -> None:
        advice = f"to take its dimensions too, give {model} as --hf_model"
        if "transformers" in theirs:
            family = theirs["transformers"].get("model_type")
            raise UserError(f"{source} is another kind of model (model_type {family}); {advice}")
        predicts_tokens = OUTPUT_BIAS in dict(graph.named_parameters())
        free = _FREE_FIELDS if predicts_tokens else (*_FREE_FIELDS, "tied_output")
        flags = {field: flag for flag, field in _DIMENSIONS.items()}
        for field, ours in asdict(self.config).items():
            if field not in free and theirs.get(field, ours) != ours:
                raise UserError(
                    f"{source} has {flags.get(field, field)} {theirs[field]}, but the model has "
                    f"{ours}; {advice}"
                )

    def _may_drop(self, parameter: str) -> bool:
        return parameter.startswith("head.")

    @cached_property
    def _named_tokenizer(self) -> Any:
        if self._settings.tokenizer:
            return load_tokenizer(self._settings.tokenizer)
        if self._vocabulary and not self._source:
            return tokenizer_from_vocabulary(self._vocabulary)
        return None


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
    check_length(settings.sequence_length, longest_sequence(config))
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
