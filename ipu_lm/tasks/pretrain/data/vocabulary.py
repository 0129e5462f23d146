"""What the data must know of the model's embeddings."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ipu_lm.core.errors import UserError


@dataclass(frozen=True)
class Vocabulary:
    """Raw text and SKEP need a `tokenizer`. Senta's lines need that or the two ids."""

    size: int  # the model's word embeddings
    token_types: int = 2  # the model's segment embeddings; with fewer than 2, all types are 0
    tokenizer: Any = None  # a Transformers fast tokenizer
    separator_id: int | None = None  # by default the tokenizer's
    mask_id: int | None = None  # by default the tokenizer's

    def special_id(self, name: Literal["sep", "mask"]) -> int:
        token_id = self.separator_id if name == "sep" else self.mask_id
        if token_id is None:
            token_id = getattr(self.tokenizer, f"{name}_token_id", None)
        if token_id is None or token_id >= self.size:
            raise UserError(f"This data needs a --tokenizer whose vocabulary has a {name} token")
        return token_id

    def ordinary_ids(self) -> np.ndarray:
        """Those that may stand in for a masked token."""
        special = [self.special_id("sep"), self.special_id("mask")]
        if self.tokenizer is None:
            return np.setdiff1d(np.arange(1, self.size), special)
        known = np.arange(min(self.size, len(self.tokenizer)))
        return np.setdiff1d(known, [*special, *self.tokenizer.all_special_ids])

    def text_tokenizer(self) -> Any:
        if self.tokenizer is None:
            raise UserError("Raw text and --masking_strategy skep need a --tokenizer")
        if len(self.tokenizer) > self.size:
            raise UserError(
                f"The tokenizer has {len(self.tokenizer)} tokens, "
                f"but the model's vocabulary has only {self.size}"
            )
        return self.tokenizer
