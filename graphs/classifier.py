"""Text classification: an LSTM or the encoder, with a head that gives each text its logits."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from graphs.encoder import EncoderConfig, encoder_inputs, encoder_stages
from graphs.graph import Graph, Stream
from graphs.lstm import EndsPooling, LstmConfig, MaxPooling, lstm_stages


class _LabelHead(nn.Module):
    """Gives each text its logits, and each row the weighted sum of its texts' losses."""

    class_ids: Tensor

    def __init__(self, features: int, classes: int, dropout: float) -> None:
        super().__init__()
        self.dropout = nn.Dropout(dropout)
        self.classifier = nn.Linear(features, classes)
        class_ids = torch.arange(classes, dtype=torch.int32, device="cpu")
        self.register_buffer("class_ids", class_ids, persistent=False)

    def classify(self, texts: Tensor, labels: Tensor, label_weights: Tensor) -> dict[str, Tensor]:
        """Return the logits and each row's loss, for `texts` of `[rows, slots, features]`."""
        logits = self.classifier(self.dropout(texts)).float()
        is_label = (labels.unsqueeze(-1) == self.class_ids).float()
        losses = -(logits.log_softmax(-1) * is_label).sum(-1)
        return {"loss": (losses * label_weights).sum(-1), "logits": logits}


class LstmHead(_LabelHead):
    """Classifies a text from the LSTM's features, pooled over its words."""

    def __init__(self, config: LstmConfig, classes: int) -> None:
        pooling = MaxPooling(config.sequence_length) if config.pooling == "max" else EndsPooling()
        super().__init__(pooling.copies * config.output_size, classes, config.dropout)
        self.pooling = pooling

    def forward(
        self, hidden: Tensor, lengths: Tensor, labels: Tensor, label_weights: Tensor
    ) -> dict[str, Tensor]:
        return self.classify(self.pooling(hidden, lengths), labels, label_weights)


class FirstTokenHead(_LabelHead):
    """Classifies each text in a packed row from its first token."""

    positions: Tensor

    def __init__(
        self, config: EncoderConfig, sequence_length: int, classes: int, activation: nn.Module
    ) -> None:
        super().__init__(config.hidden_size, classes, config.dropout)
        self.summary = nn.Linear(config.hidden_size, config.hidden_size)
        self.activation = activation
        positions = torch.arange(sequence_length, dtype=torch.int32, device="cpu")
        self.register_buffer("positions", positions, persistent=False)

    def forward(
        self, hidden: Tensor, first_positions: Tensor, labels: Tensor, label_weights: Tensor
    ) -> dict[str, Tensor]:
        is_first = (first_positions.unsqueeze(-1) == self.positions).to(hidden.dtype)
        return self.classify(
            self.activation(self.summary(is_first @ hidden)), labels, label_weights
        )


def lstm_classifier(config: LstmConfig, classes: int) -> Graph:
    """Build the LSTM classifier's graph, with one text in each row."""
    inputs = {
        "word_ids": Stream((config.sequence_length,), torch.int32),
        "lengths": Stream((), torch.int32),
    }
    return _classifier(
        {**lstm_stages(config), "head": LstmHead(config, classes)}, inputs, 1, classes
    )


def encoder_classifier(
    config: EncoderConfig, sequence_length: int, slots: int, classes: int, activation: nn.Module
) -> Graph:
    """Build the graph of the encoder with a classification head.

    A row holds up to `slots` texts. `activation` follows the head's first layer.
    """
    head = FirstTokenHead(config, sequence_length, classes, activation)
    inputs = {**encoder_inputs(sequence_length), "first_positions": Stream((slots,), torch.int32)}
    stages = {**encoder_stages(config), "head": head}
    return _classifier(stages, inputs, slots, classes, segments="segment_ids")


def _classifier(
    stages: dict[str, nn.Module],
    inputs: dict[str, Stream],
    slots: int,
    classes: int,
    segments: str | None = None,
) -> Graph:
    labels = {
        "labels": Stream((slots,), torch.int32),
        "label_weights": Stream((slots,), torch.float32),
    }
    outputs = {"loss": Stream((), torch.float32), "logits": Stream((slots, classes), torch.float32)}
    return Graph(stages, {**inputs, **labels}, outputs, segments)
