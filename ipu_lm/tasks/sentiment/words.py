"""The LSTM's words: how text is split into them, their GloVe vectors and their ids."""

from __future__ import annotations

import itertools
import re
import unicodedata
import zipfile
from collections import Counter
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import IO, Collection, Iterable, Iterator, Sequence

import numpy as np

from ipu_lm.core.errors import UserError
from ipu_lm.core.limits import WORD_VECTOR_BYTES
from ipu_lm.data.files import decode_lines, open_bytes, reading_archive

_LINE_BREAK = re.compile(r"<br ?/?>", re.IGNORECASE)
# Models keep the splitter that they were trained with. The first cut words at combining marks.
FIRST_SPLITTER, SPLITTER = 1, 2
# These scripts have no spaces, so each of their characters is a word.
_CHINESE_AND_JAPANESE = r"\u3040-\u30ff\u4e00-\u9fff"
_SOUTHEAST_ASIAN = r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"

_HEADER = re.compile(r"[0-9]+ ([0-9]+)")  # word2vec's: the count of words, and their width
_NUMBER = re.compile(r"[-+]?[0-9]*\.?[0-9]+(e[-+]?[0-9]+)?", re.IGNORECASE)
# How two binary formats start, and the Python that turns each into text.
_BINARY_FORMS = {
    "word2vec's": (
        rb"[0-9]+ [0-9]+ ?\r?\n[^ \t\n]+ [ -~]{0,64}[^\t\n\r -~]",
        "gensim.models.KeyedVectors.load_word2vec_format(PATH, binary=True)",
    ),
    "fastText's": (rb"\xba\x16\x4f\x2f", "gensim.models.fasttext.load_facebook_vectors(PATH)"),
}


def without_markup(text: str) -> str:
    """Remove the HTML line breaks that IMDB's reviews hold."""
    return _LINE_BREAK.sub(" ", text)


def split_words(text: str, splitter: int = SPLITTER) -> list[str]:
    """Split a text as GloVe's corpus was split."""
    text = unicodedata.normalize("NFC", without_markup(text)).lower()
    text = text.replace("’", "'").replace("“", '"').replace("”", '"')
    return _word_pattern(splitter).findall(text.replace("n't", " n't"))


@lru_cache(maxsize=None)
def _word_pattern(splitter: int) -> re.Pattern[str]:
    word = rf"[^\W{_CHINESE_AND_JAPANESE}]+"
    if splitter != FIRST_SPLITTER:
        # For `re`, vowel signs and the like are not part of a word. Nor are the two joiners.
        is_mark = [unicodedata.category(chr(code))[0] == "M" for code in range(0x20000)]
        edges = np.flatnonzero(np.diff(is_mark)).reshape(-1, 2)
        mark = "[\u200c\u200d" + "".join(f"{chr(a + 1)}-{chr(b)}" for a, b in edges) + "]"
        letter = rf"[^\W{_CHINESE_AND_JAPANESE}{_SOUTHEAST_ASIAN}]"
        word = f"{letter}+(?:{mark}{letter}*)*|[{_SOUTHEAST_ASIAN}]{mark}*"
    return re.compile(rf"n't\b|{word}|'(?:s|re|ve|ll|d|m)\b|\.\.\.|--|\S")


class Glove:
    """Word vectors in a text file, gzipped or not, or a folder or zip where `width` picks one."""

    def __init__(self, path: str | Path, width: int | None = None) -> None:
        self._path, self._member = Path(path), None
        with reading_archive(path):
            if self._path.is_dir():
                self._path /= _pick(path, [file.name for file in self._path.iterdir()], width)
            elif self._path.suffix.lower() == ".zip":
                with zipfile.ZipFile(path) as archive:
                    self._member = _pick(path, archive.namelist(), width)
        self._name = f"{self._path}: {self._member}" if self._member else str(self._path)
        self._refuse_binary()
        number, first = next(self._lines(), (0, ""))
        header = _HEADER.fullmatch(first)
        self._header_line = number if header else 0
        self.width = int(header[1]) if header else first.count(" ")
        if not self.width or next(self._entries(), None) is None:
            raise UserError(f"{self._name}: expected a word and its numbers on each line")
        if width not in (None, self.width):
            raise UserError(f"--embed_size is {width}, but {self._name} is {self.width} wide")

    def count(self, most: int) -> int:
        """Count the words, reading no further than `most`."""
        return sum(1 for _ in itertools.islice(self._entries(), most))

    def read(self, wanted: Collection[str], first: int) -> dict[str, np.ndarray]:
        """The vectors of the `first` words and of those `wanted`, by the word in lower case.

        Of a word's spellings the earliest counts, which in GloVe's files is the commonest.
        """
        vectors: dict[str, np.ndarray] = {}
        for number, word, numbers in self._entries():
            word = word.lower()
            if word not in vectors and (word in wanted or len(vectors) < first):
                vectors[word] = self._vector(number, numbers)
        return vectors

    def _refuse_binary(self) -> None:
        with self._open() as file:
            start = file.read(512)
        for form, (signature, load) in _BINARY_FORMS.items():
            if re.match(signature, start):
                raise UserError(
                    f"{self._name}: is in {form} binary format; convert it to text with "
                    f"{load}.save_word2vec_format('vectors.txt')"
                )

    def _lines(self) -> Iterator[tuple[int, str]]:
        with self._open() as file:
            for text, number, _ in decode_lines(file, self._name, most_bytes=WORD_VECTOR_BYTES):
                # Not str.split: some of GloVe's words are other kinds of space.
                if text := text.replace("\t", " ").strip(" "):
                    yield number, re.sub(" +", " ", text) if "  " in text else text

    @contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        if self._member is None:
            with open_bytes(self._path) as file:
                yield file
        else:
            with reading_archive(self._name), zipfile.ZipFile(self._path) as archive:
                yield archive.open(self._member)

    def _entries(self) -> Iterator[tuple[int, str, str]]:
        for number, line in self._lines():
            if number == self._header_line:
                continue
            spaces = line.count(" ")
            # A few words of GloVe 840B hold spaces, such as ". . .".
            *parts, numbers = line.split(" ", max(1, spaces - self.width + 1))
            if spaces < self.width or any(map(_NUMBER.fullmatch, parts[1:])):
                raise UserError(
                    f"{self._name}, line {number}: {spaces} numbers, but the file's first line "
                    f"makes the width {self.width}"
                )
            yield number, " ".join(parts), numbers

    def _vector(self, number: int, numbers: str) -> np.ndarray:
        try:
            vector = np.array(numbers.split(" "), np.float64)
        except ValueError as error:
            raise UserError(f"{self._name}, line {number}: {str(error)[:100]}") from None
        if not (np.abs(vector) <= np.finfo(np.float32).max).all():
            raise UserError(f"{self._name}, line {number}: a number is not finite")
        return vector.astype(np.float32)


def _pick(place: str | Path, names: Sequence[str], width: int | None) -> str:
    pattern = re.compile(rf"[^.].*\.{width or '[0-9]+'}d\b.*\.?txt(\.gz)?", re.IGNORECASE)
    found = sorted(name for name in names if pattern.fullmatch(Path(name).name))
    if not found:
        raise UserError(f"{place}: there is no file like glove.6B.{width or 300}d.txt in it")
    if len(found) > 1:
        raise UserError(f"{place}: it holds {', '.join(found)}; name one, or give --embed_size")
    return found[0]


class Vocabulary:
    """A numbering of words, in which `words[i]` has the id `i`.

    Unused ids hold "", and so does 0, which stands for any unknown word.
    """

    def __init__(self, words: Sequence[str], splitter: int = SPLITTER) -> None:
        self.words, self.splitter = list(words), splitter
        self._ids = {word: index for index, word in enumerate(words)}

    def encode(self, text: str) -> np.ndarray:
        """Return the ids of a text's words. An empty text is one unknown word."""
        find = self._ids.get
        return np.array(
            [find(word, 0) for word in split_words(text, self.splitter)] or [0], np.int32
        )


def build_vocabulary(
    texts: Iterable[str],
    glove: Glove | None,
    frozen_words: int,
    learned_words: int,
    splitter: int = SPLITTER,
) -> tuple[Vocabulary, list[np.ndarray]]:
    """Ids for both kinds of word, and the vectors of the frozen ones from id 1 on.

    GloVe's words come first: those of `texts` by frequency, then others in the file's order. The
    commonest of the remaining words are learned.
    """
    counts: Counter[str] = Counter()
    for text in texts:
        counts.update(split_words(text, splitter))
    ranked = sorted(counts, key=lambda word: (-counts[word], word))
    vectors = glove.read(counts, frozen_words) if glove else {}
    known = dict.fromkeys([*(word for word in ranked if word in vectors), *vectors])
    frozen = list(known)[: frozen_words - 1]
    taken = set(frozen)
    learned = [word for word in ranked if word not in taken][:learned_words]
    words = [*_filled(["", *frozen], frozen_words), *_filled(learned, learned_words)]
    return Vocabulary(words, splitter), [vectors[word] for word in frozen]


def _filled(words: list[str], size: int) -> list[str]:
    return words + [""] * (size - len(words))
