"""Any of the encoders, with the classification head that Transformers gives it."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Mapping, Sequence

import numpy as np
from torch import Tensor, nn

from graphs.classifier import encoder_classifier
from ipu_lm.core.errors import UserError
from ipu_lm.core.meta_init import meta_init
from ipu_lm.data.packing import first_positions, slot_stream, token_streams
from ipu_lm.data.tokens import TextEncoder
from ipu_lm.tasks.encoder_model import EncoderModel, longest_sequence
from ipu_lm.tasks.model_settings import ModelSettings
from ipu_lm.tasks.sentiment.model import Rows, Texts, shorten
from ipu_lm.tasks.sentiment.reviews import Labels
from ipu_lm.tasks.sentiment.settings import SentimentSettings
from ipu_lm.tasks.sentiment.words import without_markup

# A row has one slot for this many tokens, which a short sentence fills.
_TOKENS_PER_SLOT = 16
_USUAL_LENGTH = 512


class EncoderClassifier:
    """A Transformer encoder that classifies texts."""

    def __init__(
        self, encoder: EncoderModel, length: int, labels: Sequence[str], keep: str
    ) -> None:
        self.encoder, self.labels, self._keep = encoder, tuple(labels), keep
        self.length, self.slots = length, max(1, length // _TOKENS_PER_SLOT)
        activation = nn.ReLU() if encoder.family.name == "distilbert" else nn.Tanh()
        with meta_init():
            self.graph = encoder_classifier(
                encoder.config, length, self.slots, len(labels), activation
            )

    @classmethod
    def new(cls, settings: SentimentSettings, words: Sequence[str] | None) -> EncoderClassifier:
        """Make the run's model. `words` serve random weights that name no tokenizer."""
        model, classifier = settings.model, settings.classifier
        encoder = EncoderModel(model, words)
        return cls(encoder, model.sequence_length, classifier.labels, classifier.keep)

    @classmethod
    def saved(cls, source: str) -> EncoderClassifier:
        """A trained classifier, by folder or hub name."""
        encoder = _open(source)
        labels, ours = _saved_labels(encoder), encoder.saved_config.get("ipu_lm", {})
        if labels is None:
            raise UserError(f"{source} is not a classifier; train it with ipu-lm sentiment")
        if len(labels) < 2 or "multi" in str(encoder.saved_config.get("problem_type")):
            raise UserError(f"{source} is not trained to choose one of several labels")
        longest = min(_USUAL_LENGTH, longest_sequence(encoder.config))
        return cls(encoder, ours.get("sequence_length", longest), labels, ours.get("keep", "start"))

    def encode(self, texts: Sequence[str]) -> Texts:
        encoder = TextEncoder(self.encoder.tokenizer)
        layout, tokens = encoder.pair_layout(), encoder.encode(list(map(without_markup, texts)))
        room = self.length - len(layout.before) - len(layout.after)
        pieces = (tokens.ids[start:end] for start, end in zip(tokens.bounds, tokens.bounds[1:]))
        return [
            np.concatenate([layout.before, shorten(ids, room, self._keep), layout.after])
            for ids in pieces
        ]

    def fill(self, texts: Texts, rows: Rows) -> dict[str, np.ndarray]:
        firsts = [first_positions([len(texts[index]) for index in row]) for row in rows]
        return {
            **token_streams([[(texts[index], 0) for index in row] for row in rows], self.length),
            "first_positions": slot_stream(firsts, self.slots),
        }

    def weights(self, seed: int, source: str | None) -> Mapping[str, Tensor]:
        theirs = _saved_labels(_open(source) if source else self.encoder)
        if theirs and Labels(self.labels).contradicts(theirs):
            raise UserError(f"The model's head is trained for --labels {' '.join(theirs)}")
        return self.encoder.weights(self.graph, seed, source)

    def export(self, folder: Path, weights: Mapping[str, Tensor]) -> None:
        config: dict[str, Any] = {
            "id2label": dict(enumerate(self.labels)),
            "label2id": {name: number for number, name in enumerate(self.labels)},
            "ipu_lm": {"sequence_length": self.length, "keep": self._keep},
        }
        self.encoder.export(folder, weights, extra_config=config)


def _open(source: str) -> EncoderModel:
    return EncoderModel(ModelSettings(hf_model=source, sequence_length=1))


def _saved_labels(encoder: EncoderModel) -> list[str] | None:
    config = encoder.saved_config
    if "ForSequenceClassification" not in str(config.get("architectures")):
        return None
    names = config.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}
    return [str(names[number]) for number in sorted(names, key=int)]
