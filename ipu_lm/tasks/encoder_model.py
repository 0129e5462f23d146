"""What tasks need of an encoder: its graphs, tokenizer, starting weights and export."""

from __future__ import annotations

import hashlib
import json
from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path
from typing import Any, Callable, Mapping, Sequence

from torch import Tensor

from graphs import Graph
from ipu_lm.core.console import logger
from ipu_lm.core.errors import UserError
from ipu_lm.core.state import LazyTensors, State
from ipu_lm.interop.initial import describe_new_head, new_head_parameters, random_weights
from ipu_lm.interop.tokenizer import load_tokenizer
from ipu_lm.program.target import Target
from ipu_lm.tasks.model_settings import ModelSettings
from ipu_lm.training.checkpoints import Checkpoint, check_shapes
from ipu_lm.training.task import InternalTask


class EncoderTask(InternalTask):
    """A task that runs on an `EncoderModel`, which owns its weights and its export."""

    reads_ahead = reads_files = True
    model: EncoderModel

    def __init__(self, settings: Any) -> None:
        self._settings = settings
        self.model_settings = tuple(vars(settings.model))
        self.has_chosen_weights = "hf_model" in settings.actions.given

    def check_on(self, target: Target) -> None:
        self.model.check_graph(self.graph, target.backend)

    def initial_weights(self, source: str | None) -> Mapping[str, Tensor]:
        return self.model.weights(self.graph, self._settings.training.seed, source)

    def loaded_weights(self, checkpoint: Checkpoint) -> Mapping[str, Tensor]:
        return self.model.loaded_weights(self.graph, self._settings.training.seed, checkpoint)

    def stored_architecture(self) -> Mapping[str, Any]:
        return self.model.stored_architecture()

    def export(self, folder: Path, weights: Mapping[str, Tensor], write: bool) -> None:
        self.model.export(folder, weights)


class EncoderModel(ABC):
    """The encoder that the settings describe: the built-in one, or any of Transformers'."""

    saved_config: Mapping[str, Any]  # the config.json of `--hf_model`
    longest_sequence: int | None  # in tokens; None is no limit
    initializer_range: float

    def __init__(self, settings: ModelSettings) -> None:
        self._settings = settings
        self.uses_tokenizer: Callable[[], bool] = lambda: True  # not if the data comes as ids

    @property
    @abstractmethod
    def tokenizer(self) -> Any:
        """The fast tokenizer, which is loaded when first needed."""

    @abstractmethod
    def span_graph(self, length: int, slots: int) -> Graph:
        """Build the graph that points at answers. It has `slots` in a row, or one if unpacked."""

    @abstractmethod
    def classifier_graph(self, length: int, slots: int, labels: Sequence[str]) -> Graph:
        """Build the graph that classifies texts, with slots as in `span_graph`."""

    def check_graph(self, graph: Graph, backend: str | None = None) -> None:  # noqa: B027
        """Refuse a graph that wouldn't compute what its model does, or train so on `backend`."""

    @abstractmethod
    def read_weights(
        self, graph: Graph, other: str | None
    ) -> tuple[Mapping[str, Tensor], list[str]]:
        """Return the weights of `other` or `--hf_model`, and the head's names that it lacks."""

    @abstractmethod
    def export(
        self,
        folder: Path,
        weights: Mapping[str, Tensor],
        extra_config: Mapping[str, Any] | None = None,
    ) -> None:
        """Write a folder that Transformers opens."""

    def weights(self, graph: Graph, seed: int, other: str | None) -> Mapping[str, Tensor]:
        """Return the starting weights: from the Transformers model `other`, if there is one."""
        if source := other or self._settings.hf_model:
            return self._with_new_head(graph, seed, source, *self.read_weights(graph, other))
        return self._with_new_head(graph, seed, "random weights", self._fresh(graph, seed), [])

    def loaded_weights(self, graph: Graph, seed: int, loaded: Checkpoint) -> Mapping[str, Tensor]:
        """Return a checkpoint's whole encoder, and those parts of its head that `graph` has too."""
        self.check_checkpoint(graph, loaded, f"--load {loaded.path}")
        stored, ours = loaded.state.weights, dict(graph.named_parameters())
        names = [name for name in stored if name in ours or not self._may_drop(name)]
        kept = LazyTensors(names, stored.__getitem__)
        new_names = new_head_parameters(graph, kept.__contains__)
        weights = self._with_new_head(graph, seed, f"the weights in {loaded.path}", kept, new_names)
        check_shapes(State(weights), graph)
        return weights

    def stored_architecture(self) -> Mapping[str, Any]:
        digest = {"vocabulary": self._vocabulary_digest} if self.uses_tokenizer() else {}
        return {**self._architecture(), **digest}

    def check_checkpoint(self, graph: Graph, loaded: Checkpoint, source: str) -> None:
        """Refuse a checkpoint that was trained with other dimensions or another vocabulary."""
        theirs, advice = loaded.metadata.get("architecture", {}), "that run's model folder"
        self._check_alike(graph, theirs, source, advice)
        exported = loaded.path.parent.parent / "model"
        if not self.uses_tokenizer():
            return
        if digest := theirs.get("vocabulary"):
            self._check_vocabulary(digest, source, advice)
        # Not every release stored the digest, but a finished run has its tokenizer.
        elif (exported / "tokenizer_config.json").is_file():
            self._check_tokenizer(load_tokenizer(str(exported)), source, advice)

    @abstractmethod
    def _architecture(self) -> Mapping[str, Any]:
        """Return the JSON that `_check_alike` compares."""

    @abstractmethod
    def _check_alike(
        self, graph: Graph, theirs: Mapping[str, Any], source: str, model: str
    ) -> None:
        """Refuse a model that differs where shapes don't show it, as in heads or activation."""

    def _may_drop(self, parameter: str) -> bool:
        """Whether a checkpoint's tensor, which the graph lacks, can be of another task's head."""
        return True

    def _with_new_head(
        self,
        graph: Graph,
        seed: int,
        source: str,
        stored: Mapping[str, Tensor],
        new_names: Sequence[str],
    ) -> Mapping[str, Tensor]:
        fresh = self._fresh(graph, seed)
        logger.info(f"Starting from {source}{describe_new_head(new_names)}")
        return LazyTensors(
            [*stored, *new_names], lambda name: (fresh if name in new_names else stored)[name]
        )

    def _fresh(self, graph: Graph, seed: int) -> Mapping[str, Tensor]:
        return random_weights(graph, seed, self._settings.initializer, self.initializer_range)

    @cached_property
    def _vocabulary_digest(self) -> str:
        return _digest(self.tokenizer)

    def _check_size(self, tokenizer: Any, vocab_size: int) -> None:
        if len(tokenizer) > vocab_size:
            raise UserError(
                f"The tokenizer {tokenizer.name_or_path} has {len(tokenizer)} tokens, but the "
                f"model's vocab_size is {vocab_size}; see --tokenizer"
            )

    def _check_tokenizer(self, tokenizer: Any, source: str, model: str) -> None:
        self._check_vocabulary(_digest(tokenizer), source, model)

    def _check_vocabulary(self, digest: str, source: str, model: str) -> None:
        """Refuse another vocabulary, which passes every check of shapes if it has the same size."""
        if digest != self._vocabulary_digest:
            problem = f"{source} was trained with another vocabulary than this run's"
            if not self._settings.tokenizer:
                raise UserError(f"{problem}; give {model} as --tokenizer")
            logger.warning(problem)


def check_length(length: int, longest: int | None) -> None:
    if longest is not None and length > longest:
        raise UserError(f"--sequence_length {length} is more than the model's {longest} positions")


def slots_of(graph: Graph) -> int:
    """Return the most examples in a row of a graph for spans or classes."""
    return graph.inputs["label_weights"].shape[0]


def _digest(tokenizer: Any) -> str:
    return hashlib.sha256(json.dumps(tokenizer.get_vocab(), sort_keys=True).encode()).hexdigest()
