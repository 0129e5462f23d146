"""Tokenises sentences into documents, marking where their words start."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any, Sequence

import numpy as np

from ipu_lm.data.tokens import TextEncoder
from ipu_lm.tasks.pretrain.data.records import INSIDE, START, Sentence
from ipu_lm.tasks.pretrain.data.text import UNKNOWN_WORD

# Punctuation marks and Chinese characters are words by themselves, as they are for BERT.
_ALONE = (
    r"!-/:-@\[-`{-~¡«»¿،؟।\u2010-\u205e\u3001-\u303f\uff01-\uff0f\uff1a-\uff1f"
    rf"\u3400-\u9fff{UNKNOWN_WORD}"
)
# Words are found in the text, so they are the same for every kind of tokenizer.
_WORD = re.compile(rf"\s*(?:[^\s{_ALONE}]+|\S)")


@dataclass(frozen=True)
class Document:
    ids: np.ndarray
    units: np.ndarray  # START or INSIDE
    bounds: list[int]  # where each sentence starts, and then the end


class DocumentEncoder:
    def __init__(self, tokenizer: Any) -> None:
        self._encoder = TextEncoder(tokenizer)
        self._unknown_id = tokenizer.unk_token_id
        self.layout = self._encoder.pair_layout()

    def encode(self, sentences: Sequence[Sentence]) -> list[Document]:
        """The first sentence must start a document. Those without tokens are left out."""
        ids, units, bounds = self._tokenise([sentence.text for sentence in sentences])
        firsts = [index for index, sentence in enumerate(sentences) if sentence.starts_document]
        documents = []
        for first, last in zip(firsts, [*firsts[1:], len(sentences)]):
            start, end = bounds[first], bounds[last]
            if start < end:
                own_bounds = np.unique(bounds[first : last + 1]) - start
                documents.append(Document(ids[start:end], units[start:end], own_bounds.tolist()))
        return documents

    def _tokenise(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        tokens = self._encoder.encode(texts)
        joined = "\n".join(texts)
        text_starts = np.cumsum([0, *(len(text) + 1 for text in texts[:-1])])
        token_ends = tokens.characters[:, 1] + np.repeat(text_starts, np.diff(tokens.bounds))
        word_ends = np.fromiter((match.end() for match in _WORD.finditer(joined)), np.int64)
        # A token belongs to the word in which it ends.
        words = np.searchsorted(word_ends, token_ends)
        starts_word = np.diff(words, prepend=-1) != 0

        ids, kept = tokens.ids, np.ones(len(words), bool)
        if self._unknown_id is not None:
            unknown_ends = [match.end() for match in re.finditer(UNKNOWN_WORD, joined)]
            is_unknown = np.isin(words, np.searchsorted(word_ends, unknown_ends))
            ids, kept = np.where(is_unknown, self._unknown_id, ids), starts_word | ~is_unknown
        units = np.where(starts_word, START, INSIDE).astype(np.int8)
        return ids[kept].astype(np.int32), units[kept], np.append(0, kept.cumsum())[tokens.bounds]
