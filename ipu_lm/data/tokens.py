"""Tokenises many texts into flat arrays, and finds where a tokenizer puts its special tokens."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from itertools import chain
from typing import Any, Iterator, Sequence

import numpy as np

from ipu_lm.core.errors import UserError

# The tokenizer's own results take over a hundred bytes a token, so few are kept at a time.
_TEXTS_PER_CALL, _CHARACTERS_PER_CALL = 1000, 1_000_000


@dataclass(frozen=True)
class Tokens:
    """The tokens of many texts, end to end. Text `i` is `ids[bounds[i] : bounds[i + 1]]`."""

    ids: np.ndarray
    characters: np.ndarray  # [tokens, 2]: where each starts and ends in its own text
    bounds: np.ndarray


@dataclass(frozen=True)
class PairLayout:
    """A tokenizer's special tokens: `before`, first text, `between`, second text, `after`."""

    before: np.ndarray
    between: np.ndarray
    after: np.ndarray
    first_type: int  # The token type up to the second text
    second_type: int  # The token type from the second text on

    @property
    def special_count(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)


class TextEncoder:
    """A Transformers fast tokenizer that neither pads nor cuts, and reads "[SEP]" as text."""

    def __init__(self, tokenizer: Any) -> None:
        if not getattr(tokenizer, "is_fast", False):
            raise UserError(
                f"{type(tokenizer).__name__} gives no character offsets; "
                "use a checkpoint with a fast tokenizer (tokenizer.json)"
            )
        # A copy, because the caller's tokenizer is saved with the model, settings included.
        self._backend = copy.deepcopy(tokenizer.backend_tokenizer)
        self._backend.no_padding()
        self._backend.no_truncation()
        self._backend.encode_special_tokens = True
        self._special_ids = tokenizer.all_special_ids
        self._unknown_id = tokenizer.unk_token_id

    def definition(self) -> list[Any]:
        """Return all that decides the encoder's results, as JSON."""
        from tokenizers import __version__

        return [__version__, self._backend.to_str(), sorted(self._special_ids), self._unknown_id]

    def pair_layout(self) -> PairLayout:
        probe = self._backend.encode("a", "a")
        ids = np.array(probe.ids, dtype=np.int32)
        text = np.flatnonzero(np.array(probe.special_tokens_mask) == 0)
        first, second = np.split(text, 2)
        return PairLayout(
            before=ids[: first[0]],
            between=ids[first[-1] + 1 : second[0]],
            after=ids[second[-1] + 1 :],
            first_type=probe.type_ids[first[0]],
            second_type=probe.type_ids[second[0]],
        )

    def encode(self, texts: Sequence[str]) -> Tokens:
        ids, characters = [np.zeros(0, np.int32)], [np.zeros(0, np.int32)]
        counts = [0]
        for batch in _batches(texts):
            encodings = self._backend.encode_batch(batch, add_special_tokens=False)
            counts.extend(len(encoding) for encoding in encodings)
            ids.append(np.fromiter(chain.from_iterable(each.ids for each in encodings), np.int32))
            pairs = chain.from_iterable(each.offsets for each in encodings)
            characters.append(np.fromiter(chain.from_iterable(pairs), np.int32))

        flat_ids = np.concatenate(ids)
        if self._unknown_id is not None:
            # SentencePiece vocabularies also hold "<pad>" and the like as ordinary pieces.
            flat_ids[np.isin(flat_ids, self._special_ids)] = self._unknown_id
        return Tokens(flat_ids, np.concatenate(characters).reshape(-1, 2), np.cumsum(counts))


def _batches(texts: Sequence[str]) -> Iterator[list[str]]:
    batch, size = [], 0
    for text in texts:
        batch.append(text)
        size += len(text)
        if len(batch) == _TEXTS_PER_CALL or size >= _CHARACTERS_PER_CALL:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
