"""The encoder that the settings describe, with its tokenizer and starting weights."""

from __future__ import annotations

import hashlib
import json
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any, Mapping, Sequence

from torch import Tensor

from graphs import Graph
from ipu_lm.core.console import logger
from ipu_lm.core.errors import UserError
from ipu_lm.core.state import LazyTensors, State
from ipu_lm.interop.export import export_model
from ipu_lm.interop.initial import head_part, new_head_parameters, random_weights
from ipu_lm.interop.pretrained import open_pretrained
from ipu_lm.interop.tokenizer import load_tokenizer, tokenizer_from_vocabulary
from ipu_lm.tasks.dimensions import check_alike, choose_dimensions
from ipu_lm.tasks.model_settings import ModelSettings
from ipu_lm.training.checkpoints import Checkpoint, check_shapes


class EncoderModel:
    def __init__(self, settings: ModelSettings, vocabulary: Sequence[str] | None = None) -> None:
        """`vocabulary` serves a model with random weights that names no tokenizer."""
        self._settings, self._vocabulary = settings, vocabulary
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

    def weights(
        self, graph: Graph, seed: int, other: str | None, with_tokenizer: bool = True
    ) -> Mapping[str, Tensor]:
        """The starting weights: from the Transformers model `other`, if there is one."""
        source = open_pretrained(other) if other else self._source
        fresh = self._random_weights(graph, seed)
        if source is None:
            logger.info("Starting from random weights")
            return fresh
        check_alike(graph, self.config, asdict(source.encoder), f"--load {other}", "it")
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
        check_alike(graph, self.config, theirs, f"--load {loaded.path}", "that run's model folder")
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

    def _check_vocabulary(self, digest: str, source: str | Path, model: str) -> None:
        """Two vocabularies of one size pass every check of shapes."""
        if digest != self.vocabulary_digest:
            problem = f"--load {source} was trained with another vocabulary than this run's"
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
