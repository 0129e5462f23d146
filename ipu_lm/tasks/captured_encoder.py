"""Any model that Transformers has a task's head for, beyond what the built-in encoder covers."""

from __future__ import annotations

import inspect
import json
import re
from functools import cached_property
from pathlib import Path
from typing import Any, Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from graphs import Graph
from graphs.capture.checking import short_rows, verify
from graphs.capture.graph import CapturedGraph
from graphs.capture.recording import CaptureError
from graphs.capture.rehearsal import rehearse
from graphs.captured_heads import captured_classifier, captured_span_graph, with_labels
from ipu_lm.backends.custom import SUBSTITUTES
from ipu_lm.core.console import logger
from ipu_lm.core.errors import UserError, describe
from ipu_lm.data.packing import select_streams, token_streams
from ipu_lm.data.tokens import TextEncoder
from ipu_lm.interop.configs import is_built_in
from ipu_lm.interop.hub import ModelFiles
from ipu_lm.interop.initial import new_head_parameters
from ipu_lm.interop.tokenizer import find_vocabulary, load_tokenizer, read_tokenizer
from ipu_lm.interop.transformers_model import TransformersModel, longest_input
from ipu_lm.tasks.built_in_encoder import BuiltInEncoder
from ipu_lm.tasks.encoder_model import EncoderModel, check_length
from ipu_lm.tasks.model_settings import ModelSettings

# The flags that must match the model, and the names that all of Transformers' configs answer to.
_DIMENSIONS = {
    "model_type": "model_type",
    "layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "heads": "num_attention_heads",
    "intermediate_size": "intermediate_size",
    "activation": "hidden_act",
    "vocab_size": "vocab_size",
    "max_positional_length": "max_position_embeddings",
    "type_vocab_size": "type_vocab_size",
    "embedding_size": "embedding_size",
    "num_hidden_groups": "num_hidden_groups",
    "inner_group_num": "inner_group_num",
    "task_type_vocab_size": "task_type_vocab_size",
}
# In these settings, a model may differ from the one whose weights it takes.
_FREE_SETTINGS = re.compile(
    r"^_|drop|init|label|dtype|architectures|version|problem_type|task|cache|ipu_lm|pad_token_id"
)
_PROBE = "Where was the first small bridge over this river built"


def open_encoder(
    settings: ModelSettings, head: str, vocabulary: Sequence[str] | None = None
) -> EncoderModel:
    """Choose the built-in encoder where it covers the model, since it packs its rows.

    `head` is as in the name of a class of Transformers, such as "QuestionAnswering".
    """
    files = ModelFiles(settings.hf_model, settings.hf_revision) if settings.hf_model else None
    if files is None or settings.model_config or is_built_in(files.config):
        return BuiltInEncoder(settings, vocabulary, files)
    return CapturedEncoder(settings, files, head)


def open_trained(model: str, head: str) -> EncoderModel:
    """Open a model by folder or hub name, with no settings of a run."""
    return open_encoder(ModelSettings(hf_model=model, sequence_length=1), head)


class CapturedEncoder(EncoderModel):
    """Transformers' own model, cut into stages as by `to_graph`, with one example in each row."""

    def __init__(self, settings: ModelSettings, files: ModelFiles, head: str) -> None:
        super().__init__(settings)
        self._head, self.saved_config = head, files.config
        self._source = TransformersModel(files, head)
        self._config = config = self._source.config
        self._check_flags()
        self.longest_sequence = longest_input(self._source.without_weights())
        check_length(settings.sequence_length, self.longest_sequence)
        self.initializer_range = getattr(config, "initializer_range", None) or 0.02
        if settings.initializer_range:
            self.initializer_range = config.initializer_range = settings.initializer_range
        if settings.dropout_prob is not None:
            self._source.set_dropout(settings.dropout_prob)

    @cached_property
    def tokenizer(self) -> Any:
        named = self._settings.tokenizer
        tokenizer = load_tokenizer(named) if named else read_tokenizer(self._source.files)
        self._check_size(tokenizer, getattr(self._config, "vocab_size", len(tokenizer)))
        return tokenizer

    def span_graph(self, length: int, slots: int) -> Graph:
        return self._capture(captured_span_graph, length)

    def classifier_graph(self, length: int, slots: int, labels: Sequence[str]) -> Graph:
        self._config.id2label = dict(enumerate(labels))
        return self._capture(captured_classifier, length)

    def check_graph(self, graph: Graph, backend: str | None = None) -> None:
        """Compare the stages with the model as Transformers loads it, on a few short rows."""
        assert isinstance(graph, CapturedGraph)
        model, _ = self._source.load()
        parameters = dict(model.named_parameters(remove_duplicate=False))
        filled: Any = graph.copy_with(lambda name, own: parameters.get(name, own).detach())
        for name, own in list(filled.model.named_parameters()):
            if own.is_meta:  # The graph leaves out those that the model never uses.
                path, _, leaf = name.rpartition(".")
                setattr(filled.model.get_submodule(path), leaf, parameters[name])
        examples = self._examples(graph.inputs["input_ids"].shape[0], graph.model)
        examples = with_labels(examples, *graph.inputs.keys() - examples.keys() - {"label_weights"})
        try:
            verify(filled, examples)
            short = short_rows(filled, examples)
            if backend in SUBSTITUTES:  # It runs a recording, which must have the same gradients.
                copy = filled.copy_with(lambda name, tensor: tensor)
                rehearse(filled, copy, short, [slice(None)], lambda module: False)
        except (CaptureError, RuntimeError) as error:
            raise self._refusal(describe(error)) from error
        with torch.no_grad():
            own, theirs = (graph.call_model(each.eval(), short) for each in (filled.model, model))
        if not torch.allclose(own["loss"], theirs["loss"], rtol=1e-4, atol=1e-5):
            raise self._refusal("its files hold state besides weights, which changes its results")
        if not graph.blueprint.skips_padding:
            logger.warning(
                f"Padding can change the results of {self._source.files.name}, so they depend on "
                "--sequence_length, and every row costs its full length"
            )

    def read_weights(
        self, graph: Graph, other: str | None
    ) -> tuple[Mapping[str, Tensor], list[str]]:
        source = self._source
        if other:
            source = TransformersModel(ModelFiles(other), self._head)
            self._check_alike(graph, _architecture(source.config), f"--load {other}", "it")
            if find_vocabulary(source.files):
                self._check_tokenizer(read_tokenizer(source.files), f"--load {other}", "it")
            source.config = self._config
        model, missing = source.load(strict=True)
        weights = {name: model.get_parameter(name).detach() for name, _ in graph.named_parameters()}
        new_names = new_head_parameters(graph, lambda name: name not in missing)
        for name in weights.keys() & set(missing) - set(new_names):
            raise UserError(f"The model {source.files.name} lacks the tensor {name}")
        return weights, new_names

    def export(
        self,
        folder: Path,
        weights: Mapping[str, Tensor],
        extra_config: Mapping[str, Any] | None = None,
    ) -> None:
        self._source.export(folder, weights, self.tokenizer, extra_config or {})

    def _architecture(self) -> Mapping[str, Any]:
        return _architecture(self._config)

    def _check_alike(
        self, graph: Graph, theirs: Mapping[str, Any], source: str, model: str
    ) -> None:
        advice = f"to take its dimensions too, give {model} as --hf_model"
        stored, ours = theirs.get("transformers"), self._architecture()["transformers"]
        if stored is None or stored["model_type"] != ours["model_type"]:
            raise UserError(f"{source} is not a {ours['model_type']} model; {advice}")
        for key, value in ours.items():
            if stored.get(key, value) != value:
                raise UserError(
                    f"{source} has {key} {stored[key]}, but the model has {value}; {advice}"
                )

    def _capture(self, capture: Callable[[Any, Mapping[str, Tensor]], Graph], length: int) -> Graph:
        check_length(length, self.longest_sequence)
        if getattr(self._config, "pad_token_id", None) is None:
            self._config.pad_token_id = self.tokenizer.pad_token_id
        model = self._source.without_weights()
        try:
            return capture(model, self._examples(length, model))
        except CaptureError as error:
            raise self._refusal(error) from error

    def _examples(self, length: int, model: Any) -> dict[str, Tensor]:
        """Make three rows of unequal length, of the streams that the tokenizer gives the model."""
        words = _PROBE.split()
        pairs = [self.tokenizer(*[" ".join(words[:count])] * 2) for count in (3, 1, 6)]
        has_types = "token_type_ids" in {*pairs[0]} & {*inspect.signature(model.forward).parameters}
        if has_types:
            self._check_token_types()
        rows = [
            [(pair["input_ids"][:length], pair["token_type_ids"][:length] if has_types else 0)]
            for pair in pairs
        ]
        names = ["input_ids", "attention_mask", *(["token_type_ids"] if has_types else [])]
        streams = select_streams(token_streams(rows, length), names)
        return {name: torch.from_numpy(stream) for name, stream in streams.items()}

    def _check_token_types(self) -> None:
        """Refuse a tokenizer whose token types differ from those that our rows would have.

        Our rows give each special token the type of the text before it, and a single text type 0.
        """
        layout = TextEncoder(self.tokenizer).pair_layout()
        alone, pair = (self.tokenizer(*texts)["token_type_ids"] for texts in (["a"], ["a", "a"]))
        second = (len(pair) - layout.special_count) // 2 + len(layout.after)
        ours = np.repeat([layout.first_type, layout.second_type], [len(pair) - second, second])
        if any(alone) or pair != ours.tolist():
            raise self._refusal("its tokenizer gives special tokens a token type of their own")

    def _check_flags(self) -> None:
        name = self._source.files.name
        for flag, key in _DIMENSIONS.items():
            given, actual = getattr(self._settings, flag), getattr(self._config, key, None)
            if given is not None and given != actual:
                has = "no such setting" if actual is None else actual
                raise UserError(f"{flag} is {given}, but {name} has {has}; use --{flag} None")

    def _refusal(self, reason: object) -> UserError:
        return UserError(f"Cannot run the model {self._source.files.name}: {reason}")


def _architecture(config: Any) -> dict[str, Any]:
    settings = json.loads(config.to_json_string(use_diff=False))
    return {"transformers": {k: v for k, v in settings.items() if not _FREE_SETTINGS.search(k)}}
