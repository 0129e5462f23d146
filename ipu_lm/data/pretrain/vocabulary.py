"""What the data must know of the model's embeddings."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Vocabulary:
    """Raw text and SKEP need a `tokenizer`; Senta's lines, that or the two ids; records, neither."""

    size: int  # the model's word embeddings
    token_types: int = 2  # the model's segment embeddings; with fewer than 2, all types are 0
    tokenizer: Any = None  # a Transformers fast tokenizer
    separator_id: int | None = None  # by default the tokenizer's
    mask_id: int | None = None  # by default the tokenizer's
