"""What the corpus gives the task."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

NO_POLARITY = -1


@dataclass(frozen=True)
class SentenceTask:
    """A task's steps cost `lm_weight` × masked-LM loss + `loss_weight` × its head's loss."""

    name: str
    num_labels: int  # 0 when it has no head
    lm_weight: float = 1.0
    loss_weight: float = 1.0


@dataclass(frozen=True)
class Example:
    """One masked sequence, without padding. It may have nothing to predict."""

    input_ids: np.ndarray
    token_type_ids: np.ndarray
    position_ids: np.ndarray  # from 0, also for RoBERTa
    visible: np.ndarray  # bool: may be attended to. Only stored records have holes, or no True.

    masked_positions: np.ndarray
    masked_ids: np.ndarray
    masked_weights: np.ndarray  # float32; 0 on SKEP's pairs, which `pair_ids` predicts instead

    task: int = 0  # its index among the sentence tasks, if there are any
    sentence_label: int | None = None  # of a pair: 1 is random or swapped

    # SKEP alone. Both are empty otherwise, and neither is longer than `masked_positions`.
    # For each masked position: 0 negative, 1 positive, or NO_POLARITY.
    polarities: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))
    # The tokens of each masked aspect-sentiment pair, to be predicted from the first position.
    pair_ids: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))

    def __len__(self) -> int:
        return len(self.input_ids)
