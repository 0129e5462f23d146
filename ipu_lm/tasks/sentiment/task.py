"""Training a classifier of texts."""

from __future__ import annotations

import hashlib
import json
import logging
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any, Mapping, Sequence

import numpy as np
from torch import Tensor

from ipu_lm.core.errors import UserError
from ipu_lm.data.feed import PackedFeed
from ipu_lm.program.target import Target
from ipu_lm.tasks.commands import check_files
from ipu_lm.tasks.sentiment import synthetic
from ipu_lm.tasks.sentiment.encoder_classifier import EncoderClassifier
from ipu_lm.tasks.sentiment.lstm_model import lstm_model
from ipu_lm.tasks.sentiment.model import TextModel, Texts, fill_labels, probabilities
from ipu_lm.tasks.sentiment.reviews import (
    Labels,
    Review,
    hold_out,
    load_hub_reviews,
    read_aclimdb,
    read_reviews,
)
from ipu_lm.tasks.sentiment.settings import SentimentSettings
from ipu_lm.training.task import Infer, InternalTask, Monitor, Scores

logger = logging.getLogger(__name__)

_SHARED_SETTINGS = ("sequence_length", "dropout_prob", "layers", "hidden_size")
_DEMO_WORDS = """
These reviews are synthetic, so the accuracy says nothing about real text. To train on IMDB:

  python run_sentiment.py --glove_path glove.6B.50d.txt    (or: ipu-lm sentiment ...)"""


@dataclass
class Accuracy:
    """Labelled texts, which are scored by the share that is classified rightly."""

    model: TextModel
    texts: Texts
    labels: Sequence[int]
    closing_words: str = ""
    outputs: tuple[str, ...] = ("logits",)

    def score(self, infer: Infer, step: int) -> Scores:
        predicted = probabilities(self.model, infer, self.texts).argmax(1)
        names = [self.model.labels[number] for number in predicted]
        return Scores(
            {"accuracy": float(np.mean(predicted == self.labels))},
            {"predictions.json": json.dumps(names, indent=0) + "\n"},
            self.closing_words,
        )


class SentimentTask(InternalTask):
    """Text classification. A held-out share of the training data chooses the best weights."""

    reads_ahead = True
    score_files = ("predictions.json",)

    def __init__(self, settings: SentimentSettings) -> None:
        self._settings, data = settings, settings.data
        trains, scores = settings.actions.do_train, settings.actions.do_eval
        check_files(
            settings,
            train_file=trains and data.train_file,
            aclimdb_path=trains and data.aclimdb_path,
            validation_file=scores and settings.validation.validation_file,
        )
        self.model_settings = tuple(vars(settings.model))
        self.has_chosen_weights = "hf_model" in settings.actions.given
        self._labels = Labels(settings.classifier.labels)
        self._is_synthetic = data.dataset == "synthetic" and not data.aclimdb_path
        self.model: TextModel = self._make_model()
        self.graph = self.model.graph
        self.uses_best = data.held_out > 0

    def feed(self) -> PackedFeed:
        model, training = self.model, self._settings.training
        texts, labels = self._encoded(self._split[0])
        lengths = np.array([len(text) for text in texts])
        digest = hashlib.sha256(np.concatenate([lengths, labels, *texts]).astype("<i4").tobytes())
        return PackedFeed(
            lengths,
            lambda rows: {**model.fill(texts, rows), **fill_labels(labels, rows, model.slots)},
            digest.hexdigest(),
            model.length,
            model.slots,
            training.global_batch_size,
            training.seed,
        )

    def monitor(self, feed: Any) -> Monitor | None:
        if not self.uses_best:
            return None
        held_out = Accuracy(self.model, *self._encoded(self._split[1]))
        return Monitor(
            held_out, self._settings.validation.eval_steps or feed.epoch_steps, "accuracy"
        )

    def evaluation(self) -> Accuracy:
        data, path = self._settings.data, self._settings.validation.validation_file
        if path or data.aclimdb_path or not data.train_file:
            closing_words = _DEMO_WORDS if self._is_synthetic and not path else ""
            return Accuracy(self.model, *self._encoded(self._read("test", path)), closing_words)
        if not self.uses_best:
            raise UserError("Nothing to score: give --validation_file, or --do_eval False")
        logger.warning(
            "With no --validation_file, the final accuracy is that of the held-out reviews. They "
            "also choose the best epoch, so it is somewhat too high."
        )
        return Accuracy(self.model, *self._encoded(self._split[1]))

    def check_on(self, target: Target) -> None:
        if isinstance(self.model, EncoderClassifier):
            self.model.encoder.check_graph(self.graph, target.backend)

    def initial_weights(self, source: str | None) -> Mapping[str, Tensor]:
        return self.model.weights(self._settings.training.seed, source)

    def loaded_weights(self, checkpoint: Any) -> Mapping[str, Tensor]:
        if not isinstance(self.model, EncoderClassifier):
            return super().loaded_weights(checkpoint)
        seed = self._settings.training.seed
        return self.model.encoder.loaded_weights(self.graph, seed, checkpoint)

    def stored_architecture(self) -> Mapping[str, Any]:
        if not isinstance(self.model, EncoderClassifier):
            return {}
        return self.model.encoder.stored_architecture()

    def export(self, folder: Path, weights: Mapping[str, Tensor], write: bool) -> None:
        self.model.export(folder, weights)

    def _make_model(self) -> TextModel:
        settings = self._settings
        if settings.classifier.architecture == "lstm":
            _refuse_unused(settings.model, _SHARED_SETTINGS, "the encoder, as in --config bert")
            return lstm_model(settings, lambda: [review.text for review in self._split[0]])
        _refuse_unused(settings.lstm, (), "the LSTM, as in --config lstm")
        words = synthetic.vocabulary() if self._is_synthetic else None
        return EncoderClassifier.new(settings, words)

    @cached_property
    def _split(self) -> tuple[list[Review], list[Review]]:
        data = self._settings.data
        trained, held = hold_out(self._read("train", data.train_file), data.held_out)
        if held:
            logger.info(f"Held out of training, to choose the best epoch: {len(held)} reviews")
        return trained, held

    def _read(self, split: str, path: str | None) -> list[Review]:
        data = self._settings.data
        columns = data.text_column, data.label_column
        if path:
            reviews = read_reviews(path, self._labels, *columns)
        elif data.aclimdb_path:
            reviews = read_aclimdb(data.aclimdb_path, split, self._labels)
        elif self._is_synthetic:
            reviews = synthetic.generate_reviews(split, self._labels)
        else:
            reviews = load_hub_reviews(data.dataset, split, self._labels, *columns)
        names = self._labels.names
        counts = np.bincount([review.label for review in reviews], minlength=len(names))
        logger.info(
            f"{split.capitalize()} data: {len(reviews)} reviews "
            f"({', '.join(f'{count} {name}' for count, name in zip(counts, names))}), from "
            f"{path or data.aclimdb_path or data.dataset}"
        )
        return reviews

    def _encoded(self, reviews: Sequence[Review]) -> tuple[Texts, list[int]]:
        return self.model.encode([r.text for r in reviews]), [r.label for r in reviews]


def _refuse_unused(section: Any, used: Sequence[str], owner: str) -> None:
    for field in fields(section):
        if field.name not in used and getattr(section, field.name) != field.default:
            raise UserError(f"--{field.name} is a setting of {owner}")
