"""Classifying texts with a trained model."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Iterable

from ipu_lm.api.trained import Inference, find_model
from ipu_lm.tasks.sentiment.encoder_classifier import EncoderClassifier
from ipu_lm.tasks.sentiment.lstm_model import SavedLstm, is_saved_lstm
from ipu_lm.tasks.sentiment.model import TextModel, probabilities
from ipu_lm.tasks.sentiment.reviews import checked_text
from ipu_lm.training.inference import infer


@dataclass(frozen=True)
class Classification:
    label: str
    score: float  # the label's probability
    scores: dict[str, float]  # that of each class


class Classifier:
    """A model that classifies texts: a hub name, a model's folder or a run's.

    It compiles once, and holds its devices only while it predicts. `execution` takes the command
    line's execution settings, such as `backend="poptorch"`.
    """

    labels: tuple[str, ...]

    def __init__(self, model: str | Path, **execution: Any) -> None:
        source = find_model(model)
        folder = Path(source)
        self._model: TextModel = (
            SavedLstm(folder) if is_saved_lstm(folder) else EncoderClassifier.saved(source)
        )
        self.labels = self._model.labels
        weights = self._model.weights(0, None)
        self._inference = Inference(self._model.graph, weights, ["logits"], execution)

    def predict(self, texts: str | Iterable[str]) -> list[Classification]:
        """One result for each text, in order."""
        given = enumerate([texts] if isinstance(texts, str) else texts, 1)
        model = self._model
        encoded = model.encode([checked_text(text, f"text {number}") for number, text in given])
        with self._inference.open() as session:
            rows = probabilities(model, partial(infer, session), encoded)
        return [
            Classification(
                self.labels[row.argmax()], float(row.max()), dict(zip(self.labels, row.tolist()))
            )
            for row in rows
        ]
