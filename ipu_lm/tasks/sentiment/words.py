"""Splits text into words as GloVe's corpus was split, and numbers them."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from typing import Iterable, Sequence

import numpy as np

from ipu_lm.tasks.sentiment.glove import Glove

_LINE_BREAK = re.compile(r"<br ?/?>", re.IGNORECASE)
# Chinese and Japanese have no spaces, so each of their characters is a word.
_WORD = re.compile(r"n't\b|[^\W\u3040-\u30ff\u4e00-\u9fff]+|'(?:s|re|ve|ll|d|m)\b|\.\.\.|--|\S")


def without_markup(text: str) -> str:
    """IMDB's reviews hold HTML line breaks."""
    return _LINE_BREAK.sub(" ", text)


def split_words(text: str) -> list[str]:
    text = unicodedata.normalize("NFC", without_markup(text)).lower()
    text = text.replace("’", "'").replace("“", '"').replace("”", '"')
    return _WORD.findall(text.replace("n't", " n't"))


class Vocabulary:
    """`words[i]` has the id `i`. Unused ids hold "", and so does 0, which is any unknown word."""

    def __init__(self, words: Sequence[str]) -> None:
        self.words = list(words)
        self._ids = {word: index for index, word in enumerate(words)}

    def encode(self, text: str) -> np.ndarray:
        """An empty text is one unknown word."""
        find = self._ids.get
        return np.array([find(word, 0) for word in split_words(text)] or [0], np.int32)


def build_vocabulary(
    texts: Iterable[str], glove: Glove | None, frozen_words: int, learned_words: int
) -> tuple[Vocabulary, list[np.ndarray]]:
    """Ids for both kinds of word, and the vectors of the frozen ones from id 1 on.

    GloVe's words come first: those of `texts` by frequency, then others in the file's order. The
    commonest of the remaining words are learned.
    """
    counts: Counter[str] = Counter()
    for text in texts:
        counts.update(split_words(text))
    ranked = sorted(counts, key=lambda word: (-counts[word], word))
    vectors = glove.read(counts, frozen_words) if glove else {}
    known = dict.fromkeys([*(word for word in ranked if word in vectors), *vectors])
    frozen = list(known)[: frozen_words - 1]
    taken = set(frozen)
    learned = [word for word in ranked if word not in taken][:learned_words]
    words = [*_filled(["", *frozen], frozen_words), *_filled(learned, learned_words)]
    return Vocabulary(words), [vectors[word] for word in frozen]


def _filled(words: list[str], size: int) -> list[str]:
    return words + [""] * (size - len(words))
