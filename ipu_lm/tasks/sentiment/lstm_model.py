"""The LSTM classifier: its dimensions, vocabulary, starting weights and saved folder."""

from __future__ import annotations

import dataclasses
import json
from functools import cached_property
from pathlib import Path
from typing import Any, Callable, Mapping, Sequence

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from graphs.classifier import lstm_classifier
from graphs.lstm import LstmConfig
from ipu_lm.core.console import logger
from ipu_lm.core.errors import UserError
from ipu_lm.core.storage import write_folder
from ipu_lm.core.threads import borrowed_generator
from ipu_lm.data.packing import slot_stream
from ipu_lm.tasks.sentiment.model import Rows, Texts, shorten, shorten_pair
from ipu_lm.tasks.sentiment.reviews import Text
from ipu_lm.tasks.sentiment.settings import SentimentSettings
from ipu_lm.tasks.sentiment.words import (
    FIRST_SPLITTER,
    SPLITTER,
    Glove,
    Vocabulary,
    build_vocabulary,
)

_MODEL_TYPE = "ipu-lm-lstm"
_CONFIG, _VOCABULARY, _WEIGHTS = "config.json", "vocabulary.json", "model.safetensors"
_LEARNED_DEVIATION = 0.1


class LstmModel:
    """An LSTM that classifies texts, one in each row."""

    vocabulary: Vocabulary
    splitter: int
    pairs: bool | None = None
    slots = 1

    def __init__(self, config: LstmConfig, labels: Sequence[str], keep: str) -> None:
        self.config, self.labels, self.keep = config, tuple(labels), keep
        self.length = config.sequence_length
        with torch.device("meta"):
            self.graph = lstm_classifier(config, len(labels))

    def encode(self, texts: Sequence[Text]) -> Texts:
        encode = self.vocabulary.encode

        def pair(first: str, second: str) -> np.ndarray:
            """Encode two texts as one, with an unknown word between them, whose vector is zero."""
            kept = shorten_pair(encode(first), encode(second), self.length - 1, self.keep)
            return np.concatenate([kept[0], np.zeros(1, np.int32), kept[1]])

        return [
            shorten(encode(text), self.length, self.keep) if isinstance(text, str) else pair(*text)
            for text in texts
        ]

    def fill(self, texts: Texts, rows: Rows) -> dict[str, np.ndarray]:
        words = [texts[index] for (index,) in rows]
        lengths = np.array([len(ids) for ids in words], np.int32)
        return {"word_ids": slot_stream(words, self.length), "lengths": lengths}

    def export(self, folder: Path, weights: Mapping[str, Tensor]) -> None:
        tensors = {name: tensor.contiguous() for name, tensor in weights.items()}
        config: dict[str, Any] = {
            "model_type": _MODEL_TYPE,
            "labels": self.labels,
            "keep": self.keep,
        }
        config.update(pairs=self.pairs, splitter=self.splitter)
        values = {
            _CONFIG: {**config, "lstm": dataclasses.asdict(self.config)},
            _VOCABULARY: self.vocabulary.words,
        }
        files = {
            name: f"{json.dumps(value, indent=1)}\n".encode() for name, value in values.items()
        }
        write_folder(folder, {**files, _WEIGHTS: safetensors.torch.save(tensors)})


class SavedLstm(LstmModel):
    """The model in an exported folder. `changes` may alter whatever the weights don't depend on."""

    def __init__(self, folder: Path, keep: str | None = None, **changes: Any) -> None:
        self._folder = folder
        try:
            saved = json.loads((folder / _CONFIG).read_bytes())
            config = LstmConfig(**{**saved["lstm"], **changes})
            self.pairs, self.splitter = (
                saved.get("pairs", False),
                saved.get("splitter", FIRST_SPLITTER),
            )
            words = json.loads((folder / _VOCABULARY).read_bytes())
            self.vocabulary = Vocabulary(words, self.splitter)
            super().__init__(config, saved["labels"], keep or saved["keep"])
        except (OSError, ValueError, KeyError, TypeError, RuntimeError) as error:
            raise UserError(f"{folder}: cannot read the LSTM model ({error!r})") from None
        if len(self.vocabulary.words) != config.frozen_words + config.learned_words:
            raise UserError(f"{folder}: {_VOCABULARY} is not the one that was saved with the model")

    def weights(self, seed: int, source: str | None) -> Mapping[str, Tensor]:
        path = self._folder / _WEIGHTS
        try:
            weights = safetensors.torch.load(path.read_bytes())
        except (OSError, safetensors.SafetensorError) as error:
            raise UserError(f"{path}: cannot read it as safetensors ({error})") from None
        shapes = {name: tensor.shape for name, tensor in self.graph.named_parameters()}
        if {name: tensor.shape for name, tensor in weights.items()} != shapes:
            raise UserError(f"{path}: these are not the weights that {_CONFIG} describes")
        return {name: weights[name] for name in shapes}


class NewLstm(LstmModel):
    """An untrained LSTM. Its vocabulary is built from GloVe and the texts when first needed."""

    def __init__(
        self, settings: SentimentSettings, labels: Sequence[str], texts: Callable[[], Sequence[str]]
    ) -> None:
        lstm, self._texts, self.splitter = settings.lstm, texts, SPLITTER
        if not (lstm.glove_path or lstm.learned_words):
            raise UserError("The LSTM needs word vectors: give --glove_path, or --learned_words")
        self._glove = glove = Glove(lstm.glove_path, lstm.embed_size) if lstm.glove_path else None
        config = LstmConfig(
            frozen_words=1 + (glove.count(lstm.glove_words) if glove else 0),
            learned_words=lstm.learned_words,
            embed_size=glove.width if glove else lstm.embed_size or 50,
            sequence_length=settings.model.sequence_length,
            dropout=settings.model.dropout_prob or 0.0,
            **_shape(settings),
        )
        super().__init__(config, labels, settings.classifier.keep)

    @property
    def vocabulary(self) -> Vocabulary:  # type: ignore[override]
        return self._words[0]

    def weights(self, seed: int, source: str | None) -> Mapping[str, Tensor]:
        if source:  # the run's own export, when its checkpoints are gone
            saved = SavedLstm(Path(source))
            self._words, self.splitter = (saved.vocabulary, []), saved.splitter
            return saved.weights(seed, None)
        with borrowed_generator():
            torch.default_generator.manual_seed(seed)
            graph = lstm_classifier(self.config, len(self.labels))
        weights = {name: tensor.detach() for name, tensor in graph.named_parameters()}
        frozen = weights["embeddings.frozen.weight"].zero_().numpy()
        for row, vector in zip(frozen[1:], self._words[1]):
            row[:] = vector
        if self.config.learned_words:
            weights["embeddings.learned.weight"] *= _LEARNED_DEVIATION
        return weights

    @cached_property
    def _words(self) -> tuple[Vocabulary, list[np.ndarray]]:
        sizes = self.config.frozen_words, self.config.learned_words
        vocabulary, vectors = build_vocabulary(self._texts(), self._glove, *sizes, self.splitter)
        learned = sum(map(bool, vocabulary.words[sizes[0] :]))
        logger.info(
            f"Vocabulary: {len(vectors)} frozen words from "
            f"{'GloVe' if self._glove else 'no --glove_path'} and {learned} learned ones, "
            f"{self.config.embed_size} wide"
        )
        return vocabulary, vectors


def lstm_model(
    settings: SentimentSettings, labels: Sequence[str], texts: Callable[[], Sequence[str]]
) -> NewLstm | SavedLstm:
    """Make the run's LSTM. Weights need their vocabulary, so those of `--load` bring theirs."""
    model, load = settings.model, settings.training.load
    output = settings.output.output_dir
    if output and not settings.actions.do_train and is_saved_lstm(Path(output, "model")):
        load = output
    if not load:
        return NewLstm(settings, labels, texts)
    # It is the exported folder, the run's, or a checkpoint in the run's.
    path = Path(load)
    places = [path, path / "model", path.parent / "model", path.parent.parent / "model"]
    folder = next((place for place in places if is_saved_lstm(place)), None)
    if folder is None or not path.is_dir():
        raise UserError(f"--load {load}: an LSTM needs the model folder of a finished LSTM run")
    saved = SavedLstm(
        folder,
        settings.classifier.keep,
        sequence_length=model.sequence_length,
        dropout=model.dropout_prob or 0.0,
    )
    theirs = {**dataclasses.asdict(saved.config), "labels": saved.labels}
    for name, ours in {**_shape(settings), "labels": tuple(labels)}.items():
        if theirs[name] != ours:
            raise UserError(f"--load {load} has {name} {theirs[name]}, but this run has {ours}")
    return saved


def is_saved_lstm(folder: Path) -> bool:
    return (folder / _VOCABULARY).is_file()


def _shape(settings: SentimentSettings) -> dict[str, Any]:
    return {
        "hidden_size": settings.model.hidden_size or 64,
        "layers": settings.model.layers or 1,
        "bidirectional": settings.lstm.bidirectional,
        "pooling": settings.lstm.pooling,
    }
