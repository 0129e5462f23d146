"""Classifying texts with a trained model."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Iterable

from ipu_lm.core.errors import UserError
from ipu_lm.tasks.sentiment.encoder_classifier import EncoderClassifier
from ipu_lm.tasks.sentiment.lstm_model import SavedLstm, is_saved_lstm
from ipu_lm.tasks.sentiment.model import TextModel, probabilities
from ipu_lm.tasks.sentiment.reviews import checked_text, fit_to_model
from ipu_lm.tasks.sentiment.settings import SentimentSettings
from ipu_lm.tasks.sentiment.task import SentimentTask
from ipu_lm.tasks.trained import find_model, settings_of
from ipu_lm.training.checkpoints import Checkpoint, check_shapes
from ipu_lm.training.predictor import Predictor


@dataclass(frozen=True)
class Classification:
    """A text's predicted class, with the probability of each class."""

    label: str
    score: float  # the label's probability
    scores: dict[str, float]  # that of each class


class Classifier:
    """Classifies texts with a model, given as a hub name, a folder, a run or a checkpoint.

    It compiles once, and holds its devices only while it predicts. `execution` takes the command
    line's execution settings, such as `backend="poptorch"`.
    """

    labels: tuple[str, ...]

    def __init__(self, model: str | Path, **execution: Any) -> None:
        source = find_model(model)
        if isinstance(source, Checkpoint):
            self._model, self._weights = _model_behind(source), source.state.weights
        else:
            is_lstm = is_saved_lstm(Path(source))
            self._model = SavedLstm(Path(source)) if is_lstm else EncoderClassifier.saved(source)
            self._weights = self._model.weights(0, None)
        if isinstance(self._model, EncoderClassifier):
            self._model.encoder.check_graph(self._model.graph)
        self.labels = self._model.labels
        self._predictor = Predictor.of(self._model.graph, ["logits"], execution)

    def predict(self, texts: str | Iterable[str | tuple[str, str]]) -> list[Classification]:
        """Classify each text, in order. Give a pair of texts as a tuple."""
        given = enumerate([texts] if isinstance(texts, str) else texts, 1)
        model = self._model
        checked = [checked_text(text, f"text {number}") for number, text in given]
        encoded = model.encode(fit_to_model(checked, model.pairs, "The texts to classify"))
        with self._predictor.using(self._weights):
            rows = probabilities(model, self._predictor, encoded)
        return [
            Classification(
                self.labels[row.argmax()], float(row.max()), dict(zip(self.labels, row.tolist()))
            )
            for row in rows
        ]


def _model_behind(checkpoint: Checkpoint) -> TextModel:
    """The model that a checkpoint's weights belong to, with the vocabulary that it trained on."""
    settings = settings_of(checkpoint, SentimentSettings, "sentiment")
    exported = checkpoint.path.parent.parent / "model"
    model: TextModel
    if settings.classifier.architecture == "lstm" and is_saved_lstm(exported):
        model = SavedLstm(exported)
    else:
        architecture = checkpoint.metadata.get("architecture", {})
        task = SentimentTask(settings, architecture.get("labels", settings.classifier.labels))
        task.continue_from(architecture)
        model = task.model
        if isinstance(model, EncoderClassifier):
            model.encoder.check_checkpoint(model.graph, checkpoint, str(checkpoint.path))
        elif task.feed().fingerprint != checkpoint.metadata["data"]:
            raise UserError(
                f"The vocabulary of {checkpoint.path} is made from its training data and word "
                "vectors, which have changed"
            )
    check_shapes(checkpoint.state, model.graph)
    return model
