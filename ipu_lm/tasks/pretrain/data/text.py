"""Finds the documents and sentences in lines of raw text, and tokenises them."""

from __future__ import annotations

import hashlib
import io
import json
import math
import re
import reprlib
from dataclasses import dataclass
from typing import Any, Callable, Iterable, Iterator, Sequence

import numpy as np

from ipu_lm.core import distributed
from ipu_lm.core.errors import UserError
from ipu_lm.core.sharing import divide_work
from ipu_lm.data.files import Line
from ipu_lm.data.tokens import TextEncoder
from ipu_lm.tasks.pretrain.data.records import INSIDE, START, Cursor, Record, Sentence

# Stands for <unk>, as in WikiText, until tokenising. As text, it would be easily guessed tokens.
UNKNOWN_WORD = "\ufffc"

_SAMPLE_CHARACTERS, _SAMPLE_LINES = 2**16, 1000
# A longer run without a full stop is cut, so that the tokenizer never gets a whole book.
_MOST_SENTENCE_CHARACTERS = 2000
_CHARACTERS_PER_SHARE = 2**18  # whose tokens pass between processes at once
_SENTENCE_END = re.compile(
    r"""
    \. (?<!\b[^\W\d]\.) (?<!\b(?:Mr|Ms|Dr|St|No|Jr|vs)\.) (?<!\bMrs\.) ["')\]”’]* (?=\s)
    | [!?؟।] ["')\]”’]* (?=\s+[^\sa-z])
    | [。！？]+ [”」』]?
    | \S (?=[^\S\n]*\n)
    """,
    re.VERBOSE,
)
_WIKITEXT_HEADING = re.compile(r"((?:= )+)[^=].*?(?: =)+")
_WIKITEXT_JOINER = re.compile(r" @(.)@ ")
_WIKIEXTRACTOR_TAG = re.compile(r"<doc id=.*>|</doc>")
_SURROGATE = re.compile("[\ud800-\udfff]")

# Punctuation marks and Chinese characters are words by themselves, as they are for BERT.
_ALONE = (
    r"!-/:-@\[-`{-~¡«»¿،؟।\u2010-\u205e\u3001-\u303f\uff01-\uff0f\uff1a-\uff1f"
    rf"\u3400-\u9fff{UNKNOWN_WORD}"
)
# Words are found in the text, so they are the same for every kind of tokenizer.
_WORD = re.compile(rf"\s*(?:[^\s{_ALONE}]+|\S)")


def first_texts(lines: Iterable[Line]) -> list[str]:
    """Return enough of the first lines to detect a text's layout."""
    texts, size = [], 0
    for line in lines:
        texts.append(line.text[:_SAMPLE_CHARACTERS])
        size += len(line.text)
        if size >= _SAMPLE_CHARACTERS or len(texts) == _SAMPLE_LINES:
            break
    return texts


def detect_layout(lines: Sequence[str]) -> str:
    """Tell `wikitext`, `paragraphs` or `sentences` from a text's first lines."""
    filled = [line for line in lines if line]
    if any(_WIKITEXT_HEADING.fullmatch(line) for line in filled[:3]):
        return "wikitext"
    breaks = sum(_is_break(before) and bool(line) for before, line in zip(lines[1:], lines[2:]))
    with_several = sum(next(split_sentences(line)) != line for line in filled)
    # A stray blank line does not make the rest one document.
    is_divided = breaks * 200 > len(filled)
    return "paragraphs" if not is_divided and with_several * 4 > len(filled) else "sentences"


def split_sentences(text: str) -> Iterator[str]:
    """Split `text`, which must not end in a space, into sentences that join up to it."""
    start = 0
    while start < len(text):
        limit = start + _MOST_SENTENCE_CHARACTERS
        if match := _SENTENCE_END.search(text, start, limit):
            end = match.end()
        elif limit < len(text) and (space := text.rfind(" ", start + 1, limit)) > 0:
            end = space
        else:
            end = limit
        yield text[start:end]
        start = end


def read_sentences(
    lines: Iterable[Line], layout: str, start: Cursor, place: Callable[[int], str]
) -> Iterator[Record]:
    """A record for each sentence. `lines` begin at `start`; `place` names a line by its number."""
    before, after_break, after_blank = start, start == Cursor(), True
    for line in lines:
        text, is_break = line.text, False
        if layout == "wikitext":
            text, is_break = _from_wikitext(text, after_blank)
        elif layout == "sentences" and _is_break(text):
            text, is_break = "", True
        elif layout == "jsonl" and text:
            text = _json_text(text, place(line.number))
        after_break = after_break or is_break or layout in ("paragraphs", "jsonl")

        for index, piece in enumerate(split_sentences(text.replace("<unk>", UNKNOWN_WORD))):
            if index >= before.sentences:
                is_spaced = not after_break and (index == 0 or piece[0].isspace())
                words = " ".join(piece.split())
                sentence = Sentence(f" {words}" if is_spaced else words, after_break)
                yield Record([sentence], len(piece), Cursor(*before[:2], index + 1))
            after_break = False
        before, after_blank = Cursor(line.end, line.number), not line.text


def _is_break(line: str) -> bool:
    return not line or _WIKIEXTRACTOR_TAG.fullmatch(line) is not None


def _from_wikitext(line: str, after_blank: bool) -> tuple[str, bool]:
    """The line's running text, and whether it is an article's title."""
    if heading := _WIKITEXT_HEADING.fullmatch(line):
        # Parts of formulas can look like titles, but follow text.
        return "", heading[1] == "= " and after_blank
    return _WIKITEXT_JOINER.sub(r"\1", line), False


def _json_text(line: str, place: str) -> str:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"{place}: not valid JSON ({getattr(error, 'msg', error)}); "
            'each line must be one whole object, such as {"text": "..."}'
        ) from None
    if not isinstance(record, dict):
        raise UserError(f"{place}: expected an object with a 'text' field, one on each line")
    if "text" not in record:
        raise UserError(f"{place}: no 'text' field among {reprlib.repr(list(record))}")
    return field_text(record["text"], place)


def field_text(value: object, place: str) -> str:
    """The value of a `text` field or column."""
    if value is None:
        return ""
    if not isinstance(value, str):
        raise UserError(f"{place}: 'text' must be text, not {reprlib.repr(value)}")
    # JSON can escape half an emoji. Tokenizers fail on it, and it is not worth stopping a run for.
    return _SURROGATE.sub("", value).strip()


@dataclass(frozen=True)
class Document:
    """A document's tokens, with the starts of its words and sentences."""

    ids: np.ndarray
    units: np.ndarray  # START or INSIDE
    bounds: list[int]  # where each sentence starts, and then the end


class DocumentEncoder:
    """A tokenizer of sentences that also marks where their words start."""

    def __init__(self, tokenizer: Any) -> None:
        self._encoder = TextEncoder(tokenizer)
        self._unknown_id = tokenizer.unk_token_id
        self.layout = self._encoder.pair_layout()

    def encode(self, sentences: Sequence[Sentence]) -> list[Document]:
        """Group sentences into documents, but for empty ones. The first must start one."""
        tokenise = self._tokenise_together if distributed.is_joined() else self._tokenise
        ids, units, bounds = tokenise([sentence.text for sentence in sentences])
        firsts = [index for index, sentence in enumerate(sentences) if sentence.starts_document]
        documents = []
        for first, last in zip(firsts, [*firsts[1:], len(sentences)]):
            start, end = bounds[first], bounds[last]
            if start < end:
                own_bounds = np.unique(bounds[first : last + 1]) - start
                documents.append(Document(ids[start:end], units[start:end], own_bounds.tolist()))
        return documents

    def _tokenise_together(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Tokenise as `_tokenise` does, with each process doing an equal share."""
        ends, processes = np.cumsum(list(map(len, texts))), distributed.world_size()
        count = processes * math.ceil(ends[-1] / (processes * _CHARACTERS_PER_SHARE))
        cuts = np.searchsorted(ends, np.linspace(0, ends[-1], count + 1)[1:-1]) + 1
        # A blank text's tokens belong to the next one's first word.
        edges = sorted({0, *(cut for cut in cuts if texts[cut - 1].strip()), len(texts)})

        def make(share: int) -> bytes:
            file = io.BytesIO()
            np.savez(file, *self._tokenise(texts[edges[share] : edges[share + 1]]))
            return file.getvalue()

        name = hashlib.sha256(json.dumps(texts).encode()).hexdigest()
        shares = divide_work(name, len(edges) - 1, make)
        ids, units, bounds = zip(*(np.load(io.BytesIO(share)).values() for share in shares))
        lengths = np.concatenate([[0], *map(np.diff, bounds)])
        return np.concatenate(ids), np.concatenate(units), lengths.cumsum()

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
