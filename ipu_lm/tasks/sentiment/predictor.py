"""Classifying texts with a trained model."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Iterable

from ipu_lm import open_inference
from ipu_lm.data.sentiment.reviews import checked_text
from ipu_lm.tasks.sentiment.encoder_classifier import EncoderClassifier
from ipu_lm.tasks.sentiment.lstm_model import SavedLstm, is_saved_lstm
from ipu_lm.tasks.sentiment.model import TextModel, probabilities


@dataclass(frozen=True)
class Classification:
    label: str
    score: float  # the label's probability
    scores: dict[str, float]  # that of each class


class Classifier:
    """The model in an exported folder or a run's, or a Transformers classifier by hub name.

    `execution` takes the command line's execution settings, such as `backend="poptorch"`.
    """

    def __init__(self, model: str | Path, **execution: Any) -> None:
        path = Path(model).expanduser()
        if (path / "model" / "config.json").is_file() and not (path / "config.json").exists():
            model = path = path / "model"
        self._model: TextModel = (
            SavedLstm(path) if is_saved_lstm(path) else EncoderClassifier.saved(str(model))
        )
        self.labels = self._model.labels
        self._weights, self._execution = self._model.weights(0, None), execution

    def predict(self, texts: str | Iterable[str]) -> list[Classification]:
        """One result for each text, in order. It holds the devices only while it runs."""
        given = enumerate([texts] if isinstance(texts, str) else texts, 1)
        model = self._model
        encoded = model.encode([checked_text(text, f"text {number}") for number, text in given])
        with open_inference(
            model.graph, self._weights, outputs=["logits"], **self._execution
        ) as session:
            rows = probabilities(model, session, encoded)
        return [
            Classification(
                self.labels[row.argmax()], float(row.max()), dict(zip(self.labels, row.tolist()))
            )
            for row in rows
        ]
