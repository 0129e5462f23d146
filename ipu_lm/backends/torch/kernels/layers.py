"""Subclasses of the built-in models' modules that skip padding and unlabelled slots on a CPU."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from graphs.lstm import LstmLayer, MaxPooling
from graphs.pretraining import TokenPredictor

# oneDNN builds and keeps a kernel for each length that it meets.
_LENGTH_MULTIPLE = 8


def _cut(hidden: Tensor, lengths: Tensor) -> Tensor:
    longest = max(1, int(lengths.max()))
    return hidden[:, : longest + -longest % _LENGTH_MULTIPLE]


class CutLstmLayer(LstmLayer):
    """An LSTM layer that stops at the end of a micro-batch's longest text.

    On rows sorted by length little padding is left, and the LSTM stays on oneDNN's fused kernel,
    which a `PackedSequence` would leave.
    """

    def forward(self, hidden: Tensor, lengths: Tensor) -> Tensor:
        outputs = super().forward(_cut(hidden, lengths), lengths)
        return functional.pad(outputs, (0, 0, 0, hidden.shape[1] - outputs.shape[1]))


class CutMaxPooling(MaxPooling):
    """Max pooling that stops at the end of a micro-batch's longest text."""

    def forward(self, hidden: Tensor, lengths: Tensor) -> Tensor:
        return super().forward(_cut(hidden, lengths), lengths)


class LabelledTokenPredictor(TokenPredictor):
    """The masked-LM head on the slots that hold a label, and no others."""

    def forward(self, masked: Tensor, ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        rows, slots = weights.nonzero(as_tuple=True)
        labels, own_weights = ids[rows, slots].long(), weights[rows, slots]
        logits = self.logits(masked[rows, slots]).float()
        losses = functional.cross_entropy(logits, labels, reduction="none")
        # NumPy's argmax is vectorised, and torch's is not.
        correct = torch.from_numpy(logits.detach().numpy().argmax(-1)) == labels
        zeros = weights.new_zeros(len(weights))
        return (
            zeros.index_add(0, rows, losses * own_weights),
            zeros.index_add(0, rows, correct * own_weights),
        )
