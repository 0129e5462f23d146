"""Pre-training a decoder to predict each next token, on rows that are packed with documents."""

from __future__ import annotations

import hashlib
import json
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from typing import Any, Mapping, Sequence

import numpy as np
from torch import Tensor

from ipu_lm.core.console import logger
from ipu_lm.core.errors import UserError
from ipu_lm.core.state import LazyTensors
from ipu_lm.data.feed import Feed
from ipu_lm.interop.export import model_folder, write_weight_files
from ipu_lm.interop.hub import ModelFiles, read_json
from ipu_lm.interop.initial import random_weights
from ipu_lm.interop.tokenizer import load_tokenizer, tokenizer_from_vocabulary
from ipu_lm.interop.transformers_model import TransformersModel
from ipu_lm.program.target import Target
from ipu_lm.tasks import token_loss
from ipu_lm.tasks.language_model import LanguageModel, tokenizer_for
from ipu_lm.tasks.pretrain.data import corpus, synthetic
from ipu_lm.tasks.pretrain.data.packed_text import RowMaker, end_token
from ipu_lm.tasks.pretrain.data.records import Example, Vocabulary
from ipu_lm.tasks.pretrain.settings import MaskingSettings, PretrainModel, PretrainSettings
from ipu_lm.tasks.pretrain.task import CorpusFeed, PretrainTask, check_corpus_files
from ipu_lm.tasks.token_loss import TokenLoss
from ipu_lm.training.checkpoints import Checkpoint
from ipu_lm.training.task import InternalTask, Monitor, StepResult

_USUAL_TOKENIZERS = {"gpt2": "openai-community/gpt2", "llama": "HuggingFaceTB/SmolLM2-135M"}
# For each flag, its key in the family's config.json and its default.
_DIMENSIONS: dict[str, dict[str, tuple[str, Any]]] = {
    "gpt2": {
        "layers": ("n_layer", 12),
        "hidden_size": ("n_embd", 768),
        "heads": ("n_head", None),
        "intermediate_size": ("n_inner", None),
        "activation": ("activation_function", "gelu_new"),
        "max_positional_length": ("n_positions", 1024),
    },
    "llama": {
        "layers": ("num_hidden_layers", 8),
        "hidden_size": ("hidden_size", 512),
        "heads": ("num_attention_heads", None),
        "intermediate_size": ("intermediate_size", None),
        "activation": ("hidden_act", "silu"),
        "max_positional_length": ("max_position_embeddings", 2048),
    },
}
_SHARED = {"vocab_size": ("vocab_size", None), "weight_sharing": ("tie_word_embeddings", True)}
_NO_DIMENSIONS = (
    *("hf_model", "hf_revision", "model_config", "model_type", "tokenizer", "sequence_length"),
    *("dropout_prob", "initializer", "initializer_range"),
)
_HEAD_SIZE = 64


class CausalTask(InternalTask):
    """Causal pre-training of Transformers' own GPT-2 or Llama."""

    reads_ahead = True
    changed_data_advice = PretrainTask.changed_data_advice

    def __init__(self, settings: PretrainSettings) -> None:
        self._settings, model = settings, settings.model
        self._data = check_corpus_files(settings)
        if self._data.task_group_path:
            raise UserError(f"--task_group_path is for encoders, not for {model.model_type}")
        self.model_settings = tuple(vars(model))
        self.has_chosen_weights = "hf_model" in settings.actions.given
        self._source = source = TransformersModel(self._files(), "CausalLM")
        _check_flags(model, source)
        if model.dropout_prob is not None:
            source.set_dropout(model.dropout_prob)
        self._model = LanguageModel(source, model.sequence_length, stored_buffers=False)
        if not self._model.packing:
            raise UserError(f"Cannot keep the documents in a row apart in {source.files.name}")
        self.graph = self._model.graph

    def check_on(self, target: Target) -> None:
        self._model.check(target.backend)

    def rows_to_plan_for(self, batch_size: int) -> int:
        return corpus.most_rows(self._data, self._model.length, batch_size)

    def describe_batch(self, batch_size: int) -> str:
        return f"at most {self._data.tokens_per_step or batch_size * self._model.length} tokens"

    def feed(self) -> Feed:
        rows = self.rows_to_plan_for(self._settings.training.global_batch_size)
        return CorpusFeed(self._corpus, self._streams, rows)

    def describe_update(self, update: StepResult) -> dict[str, float]:
        epoch = self._corpus.counts(update.batch.position)["epoch"]
        return {**token_loss.describe_update(update), "epoch": epoch}

    def evaluation(self) -> TokenLoss:
        return self._evaluation

    def monitor(self, feed: Feed) -> Monitor | None:
        if not self._settings.actions.do_eval:
            return None
        return Monitor(self._evaluation, self._settings.validation.eval_steps, "loss", False)

    def initial_weights(self, source: str | None) -> Mapping[str, Tensor]:
        model, seed = self._settings.model, self._settings.training.seed
        logger.info(f"Starting from {source or model.hf_model or 'random weights'}")
        if source:
            other = TransformersModel(ModelFiles(source), "CausalLM")
            self._check_alike(_architecture(other, tokenizer_for(other, None)), source)
            return other.weights_for(self.graph)
        if model.hf_model:
            return self._source.weights_for(self.graph)
        config = self._source.config
        deviation = model.initializer_range or config.initializer_range
        drawn = random_weights(self.graph, seed, model.initializer, deviation)
        # GPT-2 starts each addition to its residual stream smaller, by their number.
        scale = (2 * config.num_hidden_layers) ** -0.5
        return LazyTensors(drawn, lambda n: drawn[n] * (scale if ".c_proj." in n else 1))

    def stored_architecture(self) -> Mapping[str, Any]:
        return _architecture(self._source, self._tokenizer)

    def loaded_weights(self, checkpoint: Checkpoint) -> Mapping[str, Tensor]:
        self._check_alike(checkpoint.metadata.get("architecture", {}), checkpoint.path)
        return super().loaded_weights(checkpoint)

    def export(self, folder: Path, weights: Mapping[str, Tensor], write: bool) -> None:
        config = {**self._source.files.config, "architectures": [type(self._model.model).__name__]}
        config.update(dict.fromkeys(config.keys() & {"dtype", "torch_dtype"}, "float32"))
        with model_folder(folder, self._tokenizer) as staging:
            write_weight_files(staging, weights.items())
            (staging / "config.json").write_text(json.dumps(config, indent=2) + "\n")

    def _files(self) -> ModelFiles:
        model = self._settings.model
        if model.hf_model and model.model_config:
            raise UserError(
                "--hf_model and --model_config both give the model's dimensions; set one to None"
            )
        if model.hf_model:
            return ModelFiles(model.hf_model, model.hf_revision)
        if model.model_config:
            return _NewModel(model.model_config, read_json(Path(model.model_config)))
        return _NewModel(str(model.model_type), _new_config(model, self._own_tokenizer))

    @cached_property
    def _own_tokenizer(self) -> Any:
        model = self._settings.model
        if corpus.is_synthetic(self._settings.data) and not model.tokenizer:
            return tokenizer_from_vocabulary(synthetic.vocabulary())
        return load_tokenizer(model.tokenizer or _USUAL_TOKENIZERS[str(model.model_type)])

    @cached_property
    def _tokenizer(self) -> Any:
        model = self._settings.model
        return (
            tokenizer_for(self._source, model.tokenizer) if model.hf_model else self._own_tokenizer
        )

    @cached_property
    def _corpus(self) -> corpus.Corpus:
        settings = self._settings
        return corpus.Corpus(
            self._data,
            MaskingSettings(sentence_task="none"),
            settings.validation,
            Vocabulary(self._source.config.vocab_size, 0, self._tokenizer),
            length=self._model.length,
            batch_size=settings.training.global_batch_size,
            seed=settings.training.seed,
            maker=RowMaker,
        )

    @cached_property
    def _evaluation(self) -> TokenLoss:
        rows = self._corpus.validation_examples()
        held_out = "" if self._settings.validation.validation_file else ", held out of training"
        logger.info(f"Validation data: {sum(map(len, rows))} tokens{held_out}")
        return TokenLoss(self.graph, [piece for row in rows for piece in _pieces(row)])

    def _streams(self, rows: Sequence[Example]) -> dict[str, np.ndarray]:
        return token_loss.step_streams(self.graph, [_pieces(row) for row in rows])

    def _check_alike(self, theirs: Mapping[str, Any], source: object) -> None:
        """Refuse other heads or another vocabulary, which the tensors' shapes don't show."""
        for key, value in self.stored_architecture().items():
            if theirs.get(key) != value:
                raise UserError(
                    f"--load {source} differs from this run's model in its {key}; to take that "
                    "too, give its model folder as --hf_model"
                )


class _NewModel(ModelFiles):
    """A model that has settings, and no files yet."""

    def __init__(self, name: str, config: dict[str, Any]) -> None:
        self.name, self.config = name, config


def _new_config(model: PretrainModel, tokenizer: Any) -> dict[str, Any]:
    family = str(model.model_type)
    table = {**_DIMENSIONS[family], **_SHARED}
    width = model.hidden_size or table["hidden_size"][1]
    derived = {
        "heads": max(1, width // _HEAD_SIZE),
        # A gated layer has three matrices, and so gets two thirds of the width.
        "intermediate_size": 4 * width if family == "gpt2" else -(-width // 24) * 64,
        "vocab_size": len(tokenizer),
    }
    config = {
        key: derived.get(flag, default) if (given := _flag(model, flag)) is None else given
        for flag, (key, default) in table.items()
    }
    if width % (heads := config[table["heads"][0]]):
        raise UserError(f"--hidden_size {width} is not a multiple of the {heads} --heads")
    ends = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": end_token(tokenizer)}
    return {"model_type": family, **config, **ends}


def _flag(model: PretrainModel, flag: str) -> Any:
    """A flag's value, as Transformers spells it."""
    value = getattr(model, flag)
    return "gelu_new" if value == "gelu_tanh" else value


def _check_flags(model: PretrainModel, source: TransformersModel) -> None:
    family, name = str(model.model_type), source.files.name
    if source.config.model_type != family:
        raise UserError(f"model_type is {family}, but {name} has {source.config.model_type}")
    table = {**_DIMENSIONS[family], **_SHARED}
    for flag in (each.name for each in fields(model) if each.name not in _NO_DIMENSIONS):
        actual = getattr(source.config, table[flag][0]) if flag in table else "no such setting"
        if (given := _flag(model, flag)) is not None and given != actual:
            raise UserError(f"{flag} is {given}, but {name} has {actual}; use --{flag} None")


def _architecture(source: TransformersModel, tokenizer: Any) -> dict[str, Any]:
    table = {**_DIMENSIONS.get(source.config.model_type, {}), **_SHARED}
    vocabulary = json.dumps(sorted(tokenizer.get_vocab().items())).encode()
    return {
        "model_type": source.config.model_type,
        **{flag: getattr(source.config, key) for flag, (key, _) in table.items()},
        "vocabulary": hashlib.sha256(vocabulary).hexdigest(),
    }


def _pieces(row: Example) -> list[token_loss.Example]:
    """The parts of documents that a row holds."""
    starts = np.flatnonzero(row.position_ids == 0)[1:]
    parts = (np.split(each, starts) for each in (row.input_ids, row.masked_ids))
    return list(map(token_loss.Example, *parts))
