"""Extractive question answering: the encoder with a head that points at an answer's ends."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from graphs.encoder import EncoderConfig, encoder_inputs, encoder_stages
from graphs.graph import Graph, Stream

_EXCLUDED_LOGIT = -1e9


class SpanHead(nn.Module):
    """Start and end logits, and a loss with a softmax of its own for each example in a row."""

    slot_ids: Tensor
    positions: Tensor

    def __init__(self, hidden_size: int, sequence_length: int, slots: int) -> None:
        super().__init__()
        self.span = nn.Linear(hidden_size, 2)
        # On the CPU by name, so that they keep their values in a graph built on the meta device.
        slot_ids = torch.arange(1, slots + 1, dtype=torch.int32, device="cpu").reshape(slots, 1)
        positions = torch.arange(sequence_length, dtype=torch.int32, device="cpu")
        self.register_buffer("slot_ids", slot_ids, persistent=False)
        self.register_buffer("positions", positions, persistent=False)

    def forward(
        self,
        hidden: Tensor,
        segment_ids: Tensor,
        start_positions: Tensor,
        end_positions: Tensor,
        label_weights: Tensor,
    ) -> dict[str, Tensor]:
        logits = self.span(hidden).float().masked_fill(segment_ids.unsqueeze(-1) == 0, 0.0)
        start_logits, end_logits = logits[:, :, 0], logits[:, :, 1]
        outside = segment_ids.unsqueeze(1) != self.slot_ids
        start_loss = self._slot_losses(start_logits, outside, start_positions)
        end_loss = self._slot_losses(end_logits, outside, end_positions)
        loss = ((start_loss + end_loss) * label_weights).sum(-1) * 0.5
        return {"loss": loss, "start_logits": start_logits, "end_logits": end_logits}

    def _slot_losses(self, logits: Tensor, outside: Tensor, labels: Tensor) -> Tensor:
        """Cross-entropy `[rows, slots]`, where `outside` is `[rows, slots, length]`."""
        own_logits = logits.unsqueeze(1) + outside.float() * _EXCLUDED_LOGIT
        is_label = (labels.unsqueeze(-1) == self.positions).float()
        return -(own_logits.log_softmax(-1) * is_label).sum(-1)


def span_graph(config: EncoderConfig, sequence_length: int, slots: int) -> Graph:
    """The SQuAD model, for rows of `sequence_length` tokens holding up to `slots` examples."""
    head = SpanHead(config.hidden_size, sequence_length, slots)
    labels = Stream((slots,), torch.int32)
    logits = Stream((sequence_length,), torch.float32)
    return Graph(
        stages={**encoder_stages(config), "head": head},
        inputs={
            **encoder_inputs(sequence_length),
            "start_positions": labels,
            "end_positions": labels,
            "label_weights": Stream((slots,), torch.float32),
        },
        outputs={"loss": Stream((), torch.float32), "start_logits": logits, "end_logits": logits},
        segments="segment_ids",
    )
