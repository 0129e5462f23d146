"""The masked-LM head on the slots that hold a label, and no others."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from graphs.pretraining import TokenPredictor


class LabelledTokenPredictor(TokenPredictor):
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
