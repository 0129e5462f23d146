"""Any of the encoders, with the classification head that Transformers gives it."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Mapping, Sequence

import numpy as np
from torch import Tensor

from ipu_lm.core.errors import UserError
from ipu_lm.data.packing import first_positions, select_streams, slot_stream, token_streams
from ipu_lm.data.tokens import TextEncoder
from ipu_lm.interop.hub import ModelFiles
from ipu_lm.tasks.captured_encoder import open_trained
from ipu_lm.tasks.encoder_model import EncoderModel, slots_of
from ipu_lm.tasks.sentiment.labels import Labels
from ipu_lm.tasks.sentiment.model import Rows, Texts, shorten, shorten_pair
from ipu_lm.tasks.sentiment.reviews import Text, parts
from ipu_lm.tasks.sentiment.words import without_markup

# A row has one slot for this many tokens, which a short sentence fills.
_TOKENS_PER_SLOT = 16
_USUAL_LENGTH = 512
HEAD = "SequenceClassification"


class EncoderClassifier:
    """A Transformer encoder that classifies texts."""

    def __init__(
        self, encoder: EncoderModel, length: int, labels: Sequence[str], keep: str
    ) -> None:
        self.encoder, self.labels, self._keep = encoder, tuple(labels), keep
        self.graph = encoder.classifier_graph(length, max(1, length // _TOKENS_PER_SLOT), labels)
        self.length, self.slots = length, slots_of(self.graph)
        self.pairs = saved_pairs(encoder.saved_config)

    @classmethod
    def saved(cls, source: str) -> EncoderClassifier:
        """A trained classifier, by folder or hub name."""
        encoder = open_trained(source, HEAD)
        labels, ours = saved_labels(encoder.saved_config), encoder.saved_config.get("ipu_lm", {})
        if labels is None:
            raise UserError(f"{source} is not a classifier; train it with ipu-lm sentiment")
        if len(labels) < 2 or "multi" in str(encoder.saved_config.get("problem_type")):
            raise UserError(f"{source} is not trained to choose one of several labels")
        longest = min(_USUAL_LENGTH, encoder.longest_sequence or _USUAL_LENGTH)
        return cls(encoder, ours.get("sequence_length", longest), labels, ours.get("keep", "start"))

    def encode(self, texts: Sequence[Text]) -> Texts:
        """The ids of a single text, or for a pair, `[tokens, 2]` with each token's type."""
        encoder = TextEncoder(self.encoder.tokenizer)
        tokens = encoder.encode([without_markup(part) for text in texts for part in parts(text)])
        pieces = (tokens.ids[start:end] for start, end in zip(tokens.bounds, tokens.bounds[1:]))
        layout = encoder.pair_layout()

        def single() -> np.ndarray:
            room = self.length - len(layout.before) - len(layout.after)
            kept = shorten(next(pieces), room, self._keep)
            return np.concatenate([layout.before, kept, layout.after])

        def pair() -> np.ndarray:
            room = self.length - layout.special_count
            first, second = shorten_pair(next(pieces), next(pieces), room, self._keep)
            ids = np.concatenate([layout.before, first, layout.between, second, layout.after])
            is_first = np.arange(len(ids)) < len(ids) - len(second) - len(layout.after)
            return np.stack([ids, np.where(is_first, layout.first_type, layout.second_type)], 1)

        return [single() if isinstance(text, str) else pair() for text in texts]

    def fill(self, texts: Texts, rows: Rows) -> dict[str, np.ndarray]:
        def typed(tokens: np.ndarray) -> tuple[np.ndarray, Any]:
            return (tokens, 0) if tokens.ndim == 1 else (tokens[:, 0], tokens[:, 1])

        firsts = [first_positions([len(texts[index]) for index in row]) for row in rows]
        streams = token_streams(
            [[typed(texts[index]) for index in row] for row in rows], self.length
        )
        streams["first_positions"] = slot_stream(firsts, self.slots)
        return select_streams(streams, self.graph.inputs)

    def weights(self, seed: int, source: str | None) -> Mapping[str, Tensor]:
        theirs = saved_labels(ModelFiles(source).config if source else self.encoder.saved_config)
        if theirs and Labels(self.labels).contradicts(theirs):
            raise UserError(f"The model's head is trained for --labels {' '.join(theirs)}")
        return self.encoder.weights(self.graph, seed, source)

    def export(self, folder: Path, weights: Mapping[str, Tensor]) -> None:
        config: dict[str, Any] = {
            "id2label": dict(enumerate(self.labels)),
            "label2id": {name: number for number, name in enumerate(self.labels)},
            "ipu_lm": {"sequence_length": self.length, "keep": self._keep, "pairs": self.pairs},
        }
        self.encoder.export(folder, weights, extra_config=config)


def saved_pairs(config: Mapping[str, Any]) -> bool | None:
    """Whether a model is for pairs. Only those that were trained here say."""
    return config["ipu_lm"].get("pairs", False) if "ipu_lm" in config else None


def saved_labels(config: Mapping[str, Any]) -> list[str] | None:
    if f"For{HEAD}" not in str(config.get("architectures")):
        return None
    names = config.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}
    return [str(names[number]) for number in sorted(names, key=int)]
