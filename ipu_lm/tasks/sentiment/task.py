"""Training a classifier of texts."""

from __future__ import annotations

import hashlib
import json
import logging
import os
import shlex
from collections import Counter
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any, Mapping, Sequence

import numpy as np
from torch import Tensor

from ipu_lm.core.errors import UserError
from ipu_lm.data.feed import PackedFeed
from ipu_lm.interop.hub import read_json
from ipu_lm.program.target import Target
from ipu_lm.tasks.captured_encoder import open_encoder
from ipu_lm.tasks.commands import check_files
from ipu_lm.tasks.sentiment import synthetic
from ipu_lm.tasks.sentiment.encoder_classifier import (
    HEAD,
    EncoderClassifier,
    saved_labels,
    saved_pairs,
)
from ipu_lm.tasks.sentiment.labels import Labels, class_scores, find_classes
from ipu_lm.tasks.sentiment.lstm_model import NewLstm, lstm_model
from ipu_lm.tasks.sentiment.model import TextModel, Texts, fill_labels, probabilities
from ipu_lm.tasks.sentiment.reviews import (
    Columns,
    Review,
    Table,
    fit_to_model,
    hold_out,
    load_hub_labelled,
    parts,
    read_aclimdb,
    read_labelled,
)
from ipu_lm.tasks.sentiment.settings import ClassifierSettings, SentimentData, SentimentSettings
from ipu_lm.tasks.sentiment.words import FIRST_SPLITTER
from ipu_lm.training.checkpoints import checkpoint_at
from ipu_lm.training.task import Infer, InternalTask, Monitor, Scores

logger = logging.getLogger(__name__)

_SHARED_SETTINGS = ("sequence_length", "dropout_prob", "layers", "hidden_size")
_OVERALL = ("accuracy", "macro_f1")
_DEMO_WORDS = """
These texts are synthetic, so the accuracy says nothing about real text. To train on IMDB:

  python run_sentiment.py --glove_path glove.6B.50d.txt    (or: ipu-lm sentiment ...)"""


@dataclass
class LabelledTexts:
    """Texts to score by accuracy and macro-F1 and, if they are the final ones, class by class."""

    model: TextModel
    texts: Texts
    labels: Sequence[int]
    is_final: bool = True
    closing_words: str = ""
    outputs: tuple[str, ...] = ("logits",)

    def score(self, infer: Infer, step: int) -> Scores:
        predicted = probabilities(self.model, infer, self.texts).argmax(1)
        scores = class_scores(self.model.labels, self.labels, predicted.tolist())
        if not self.is_final:
            return Scores({name: scores[name] for name in _OVERALL})
        names = [self.model.labels[number] for number in predicted]
        return Scores(
            scores,
            {"predictions.json": json.dumps(names, indent=0) + "\n"},
            self._table(scores) + (self.closing_words and f"\n{self.closing_words}"),
        )

    def _table(self, scores: Mapping[str, float]) -> str:
        counts, lines = Counter(self.labels), ["precision     recall         f1      texts  class"]
        for number, name in enumerate(self.model.labels):
            if f"f1/{name}" in scores:
                shares = (
                    f"{scores[f'{kind}/{name}']:9.3f}" for kind in ("precision", "recall", "f1")
                )
                lines.append("  ".join([*shares, f"{counts[number]:9}", name]))
        return "\n".join(lines)


class SentimentTask(InternalTask):
    """Text classification. A held-out share of the training data chooses the best weights."""

    reads_ahead = reads_files = True
    score_files = ("predictions.json",)

    def __init__(self, settings: SentimentSettings, labels: Sequence[str] | None = None) -> None:
        """Build the model. Without `labels` or --labels, read the data to find the classes."""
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
        self._is_synthetic = data.dataset == "synthetic" and not data.aclimdb_path
        self._tables: dict[str, Table] = {}
        self.model: TextModel = self._make_model(labels)
        self.graph = self.model.graph
        self.uses_best = data.held_out > 0

    def feed(self) -> PackedFeed:
        model, training = self.model, self._settings.training
        texts, labels = self._encoded(self._split[0])
        lengths = np.array([len(text) for text in texts])
        numbers = np.concatenate([lengths, labels, *(text.ravel() for text in texts)])
        digest = hashlib.sha256(numbers.astype("<i4").tobytes())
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
        held_out = LabelledTexts(self.model, *self._encoded(self._split[1]), is_final=False)
        return Monitor(
            held_out, self._settings.validation.eval_steps or feed.epoch_steps, "accuracy"
        )

    def evaluation(self) -> LabelledTexts:
        data, path = self._settings.data, self._settings.validation.validation_file
        if path or data.aclimdb_path or not data.train_file:
            closing_words = _DEMO_WORDS if self._is_synthetic and not path else ""
            return LabelledTexts(
                self.model, *self._encoded(self._read("test")), True, closing_words
            )
        if not self.uses_best:
            raise UserError("Nothing to score: give --validation_file, or --do_eval False")
        logger.warning(
            "With no --validation_file, the final accuracy is that of the held-out texts. They "
            "also choose the best epoch, so it is somewhat too high."
        )
        return LabelledTexts(self.model, *self._encoded(self._split[1]))

    def headline(self, metrics: Mapping[str, float]) -> Mapping[str, float]:
        return {name: metrics[name] for name in _OVERALL}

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
        model = self.model
        shared = {"labels": list(model.labels), "pairs": model.pairs}
        if isinstance(model, EncoderClassifier):
            return {**model.encoder.stored_architecture(), **shared}
        return {**shared, "splitter": model.splitter} if isinstance(model, NewLstm) else shared

    def continue_from(self, architecture: Mapping[str, Any]) -> None:
        if isinstance(self.model, NewLstm):
            self.model.splitter = architecture.get("splitter", FIRST_SPLITTER)
        self.model.pairs = architecture.get("pairs", False)

    def export(self, folder: Path, weights: Mapping[str, Tensor], write: bool) -> None:
        self.model.export(folder, weights)

    def _make_model(self, labels: Sequence[str] | None) -> TextModel:
        settings, model = self._settings, self._settings.model
        saved_names, pairs = _saved_classifier(settings)
        made: TextModel
        if settings.classifier.architecture == "lstm":
            _refuse_unused(model, _SHARED_SETTINGS, "the encoder, as in --config bert")
            self._labels = Labels(labels) if labels else self._find_labels(saved_names)
            made = lstm_model(
                settings,
                self._labels.names,
                lambda: [part for review in self._split[0] for part in parts(review.text)],
            )
        else:
            _refuse_unused(settings.lstm, (), "the LSTM, as in --config lstm")
            encoder = open_encoder(
                model, HEAD, synthetic.vocabulary() if self._is_synthetic else None
            )
            saved_names = saved_names or saved_labels(encoder.saved_config)
            self._labels = Labels(labels) if labels else self._find_labels(saved_names)
            made = EncoderClassifier(
                encoder, model.sequence_length, self._labels.names, settings.classifier.keep
            )
        made.pairs = made.pairs if pairs is None else pairs
        return made

    def _find_labels(self, saved: Sequence[str] | None) -> Labels:
        """Choose the classes: --labels, or else the default's, the head's or the data's own."""
        settings, actions = self._settings, self._settings.actions
        usual = Labels(settings.classifier.labels)
        if "labels" in actions.given or usual.names != ClassifierSettings.labels:
            return usual
        has_file = os.path.exists(settings.data.train_file or "")
        split = "train" if actions.do_train or (has_file and not saved) else "test"
        path = self._path(split)
        is_on_hub = not path and settings.data.dataset != SentimentData.dataset
        is_read = actions.do_train or actions.do_eval or has_file
        is_at_hand = os.path.exists(path or "") or (is_on_hub and not actions.plan)
        table = self._table(split) if is_read and is_at_hand else None
        labels = table.labels if table else []
        fits_usual = usual.accepts(labels)
        if fits_usual and not (saved and usual.contradicts(saved)):
            stored = getattr(labels[0][1], "names", ()) if labels else ()
            if not usual.accepts(("", name) for name in stored):
                logger.warning(
                    "The classes 0 and 1 are called negative and positive here. For the data set's "
                    f"own names, give --labels {shlex.join(stored)}"
                )
            return usual
        if saved and len(saved) > 1 and (table or not is_read):
            # Only names count, since a head from elsewhere may number the classes otherwise.
            theirs = Labels(saved, numbered=any(hasattr(label, "names") for _, label in labels[:1]))
            if theirs.accepts(labels):
                return theirs
        return usual if fits_usual or not table else find_classes(labels, table.source)

    @cached_property
    def _split(self) -> tuple[list[Review], list[Review]]:
        trained, held = hold_out(self._read("train"), self._settings.data.held_out)
        if held:
            logger.info(f"Held out of training, to choose the best epoch: {len(held)} texts")
        return trained, held

    def _path(self, split: str) -> str | None:
        settings = self._settings
        if split == "train":
            return settings.data.train_file
        is_held_out = settings.data.train_file and not settings.data.aclimdb_path
        return settings.validation.validation_file or (
            settings.data.train_file if is_held_out else None
        )

    def _table(self, split: str) -> Table | None:
        """A split's texts and labels, or None if they come from no table."""
        data, path = self._settings.data, self._path(split)
        if not path and (data.aclimdb_path or self._is_synthetic):
            return None
        if split not in self._tables:
            columns = Columns(data.text_column, data.label_column, data.text_pair_column)
            self._tables[split] = (
                read_labelled(path, columns)
                if path
                else load_hub_labelled(data.dataset, split, columns)
            )
        return self._tables[split]

    def _read(self, split: str) -> list[Review]:
        data, source = self._settings.data, self._path(split)
        if self._settings.actions.do_train:
            trained = self._table("train")
            self.model.pairs = bool(trained and not isinstance(trained.texts[0], str))
        if table := self._table(split):
            texts = fit_to_model(table.texts, self.model.pairs, table.source)
            reviews = table._replace(texts=list(texts)).reviews(self._labels)
        elif data.aclimdb_path:
            reviews = read_aclimdb(data.aclimdb_path, split, self._labels)
        else:
            reviews = synthetic.generate_reviews(split, self._labels)
        names, kind = (
            self._labels.names,
            "texts" if isinstance(reviews[0].text, str) else "pairs of texts",
        )
        counts = np.bincount([review.label for review in reviews], minlength=len(names))
        logger.info(
            f"{split.capitalize()} data: {len(reviews)} {kind} "
            f"({', '.join(f'{name}: {count}' for count, name in zip(counts, names))}), from "
            f"{source or data.aclimdb_path or data.dataset}"
        )
        return reviews

    def _encoded(self, reviews: Sequence[Review]) -> tuple[Texts, list[int]]:
        return self.model.encode([r.text for r in reviews]), [r.label for r in reviews]


def _saved_classifier(settings: SentimentSettings) -> tuple[Sequence[str] | None, bool | None]:
    """The classes of the model to load or score, and whether it is for pairs, where known."""
    own = None if settings.actions.do_train else settings.output.output_dir
    for folder in (Path(name).expanduser() for name in (own, settings.training.load) if name):
        for path in folder / "config.json", folder / "model" / "config.json":
            if path.is_file():
                config = read_json(path)
                return config.get("labels") or saved_labels(config), saved_pairs(config)
        if checkpoint := checkpoint_at(folder):
            architecture = checkpoint.metadata.get("architecture", {})
            return architecture.get("labels"), architecture.get("pairs")
    return None, None


def _refuse_unused(section: Any, used: Sequence[str], owner: str) -> None:
    for field in fields(section):
        if field.name not in used and getattr(section, field.name) != field.default:
            raise UserError(f"--{field.name} is a setting of {owner}")
