"""SKEP's sentiment masking, and its lexicon of words that are negative (0) or positive (1)."""

from __future__ import annotations

import functools
import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any, Iterable, Mapping, Sequence

from ipu_lm.core import limits
from ipu_lm.core.console import logger
from ipu_lm.core.errors import UserError
from ipu_lm.data.files import read_lines
from ipu_lm.tasks.pretrain.data.records import NO_POLARITY, Unmasked

PAIR_TOKENS = 12  # room for the pairs, beside the budget

_MOST_PAIRS = 2
_ASPECT_REACH = 3  # in words
_SENTENCE_ENDS = frozenset(".!?;。！？")
_DETERMINER_LIST = "a an the this that these those my your his her its our their"
_FUNCTION_LIST = """
    about above after again against all almost also although always among and another any anyone
    anything are aren around because been before being below between both but can could couldn did
    didn does doesn doing don down during each either else enough even ever every everyone
    everything few for from had has have having here hers herself him himself how however into isn
    itself just least less many may might mine more most much must myself neither never none nor not
    nothing now off often once one only onto other others out over own quite rather same several
    shall she should since some someone something still such than them themselves then there they
    though through too under until upon very was wasn were weren what when where whether which while
    who whom whose why will with within without would wouldn yet you yourself
"""
_DETERMINERS = frozenset(_DETERMINER_LIST.split())
_FUNCTION_WORDS = _DETERMINERS.union(_FUNCTION_LIST.split())

_NAMED_SCORES = {
    **dict.fromkeys(("positive", "pos", "+"), 1.0),
    **dict.fromkeys(("negative", "neg", "-"), -1.0),
    **dict.fromkeys(("neutral", "both"), math.nan),
}
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?")
_MOST_HEADER_LINES = 3

_NEIGHBOURHOOD = 10  # words on either side of a starting word
_LEAST_DEVIATIONS = 2.5  # from an even spread, or chance would fill the lexicon
_LEAST_SCORE = math.log(2)
_BEFORE_ADJECTIVES = {"very", "so", "too", "quite", "really", "pretty", "is", "was", "are", "were"}


class Speller:
    """A speller of a sequence's words, in lower case."""

    def __init__(self, tokenizer: Any) -> None:
        decode = tokenizer.backend_tokenizer.decode
        self._normalizer = tokenizer.backend_tokenizer.normalizer
        # Chinese characters of one unit come back with spaces between them.
        self._spell = functools.lru_cache(2**16)(lambda ids: "".join(decode(ids).lower().split()))

    def __call__(self, sequence: Unmasked, words: Sequence[range]) -> list[str]:
        ids = tuple(sequence.ids.tolist())
        return [self._spell(ids[word.start : word.stop]) for word in words]

    def respell(self, word: str) -> str:
        """Spell a word as it would come from text, where the tokenizer may drop its accents."""
        normal = self._normalizer.normalize_str(word) if self._normalizer else word
        return "".join(normal.lower().split())


@dataclass(frozen=True)
class Choice:
    """The positions that SKEP masks in one sequence."""

    polarities: dict[int, int]  # of every position to mask
    paired: set[int]


@dataclass(frozen=True)
class SentimentWords:
    """SKEP's choice of what to mask: aspect-sentiment pairs, sentiment words, then any tokens."""

    lexicon: Mapping[str, int]
    spell: Speller

    def choose(self, sequence: Unmasked, budget: int, most: int, random: Random) -> Choice:
        """Choose pairs, and beside them `budget` tokens; at most `most` in all."""
        words = sequence.words()
        spelt = self.spell(sequence, words)
        sentiments = [index for index, word in enumerate(spelt) if word in self.lexicon]
        random.shuffle(sentiments)
        masked: dict[int, int] = {}

        def add(indices: Sequence[int], limit: int) -> bool:
            new = {p: self.lexicon.get(spelt[i], NO_POLARITY) for i in indices for p in words[i]}
            fits = len(masked) + len(new) <= limit and masked.keys().isdisjoint(new)
            masked.update(new if fits else {})
            return fits

        pairs = 0
        for index in sentiments:
            if pairs < _MOST_PAIRS and (aspect := self._aspect(words, spelt, index)) is not None:
                pairs += add([index, aspect], min(PAIR_TOKENS, most - 1))
        paired = set(masked)
        limit = min(most, len(paired) + budget)

        random.shuffle(sentiments)  # again, or those that found no aspect would come first
        for index in sentiments:
            add([index], limit)
        ordinary = [p for word, text in zip(words, spelt) if text not in self.lexicon for p in word]
        free = [position for position in ordinary if position not in masked]
        if not masked and not free:  # Its only words are sentiment words longer than the budget.
            free = [position for word in words for position in word]
        filling = random.sample(free, min(len(free), limit - len(masked)))
        return Choice({**masked, **dict.fromkeys(filling, NO_POLARITY)}, paired)

    def _aspect(self, words: Sequence[range], spelt: Sequence[str], index: int) -> int | None:
        """The nearest likely noun in the same sentence; of two as near, the later."""
        found = []
        for direction in (1, -1):
            for distance in range(1, _ASPECT_REACH + 1):
                other = index + direction * distance
                if not 0 <= other < len(words) or spelt[other] in _SENTENCE_ENDS:
                    break
                left, right = sorted((other, other - direction))
                if words[left].stop != words[right].start:  # A separator lies between.
                    break
                if self._is_likely_noun(spelt, other):
                    found.append((distance, -other))
        return -min(found)[1] if found else None

    def _is_likely_noun(self, spelt: Sequence[str], index: int) -> bool:
        """A content word after a determiner ("the plot") or a sentiment word ("great acting")."""
        word, before = spelt[index], spelt[max(0, index - 2) : index]
        if not is_content_word(word) or word in self.lexicon or word.endswith("ly"):
            return False
        return not _DETERMINERS.isdisjoint(before) or any(w in self.lexicon for w in before[-1:])


def is_content_word(word: str) -> bool:
    return word.isalpha() and (len(word) > 2 or not word.isascii()) and word not in _FUNCTION_WORDS


def read_lexicon(path: Path) -> dict[str, int]:
    """Read lines of a word and then its polarity, as a name or a signed number."""
    entries: list[tuple[str, float]] = []
    headers = 0
    for line in read_lines(path, limits.SIDE_FILE_BYTES):
        text = line.text.strip()
        if entry := _parse_entry(text.lower()):
            entries.append(entry)
        elif text.strip(",;\t") and not text.startswith(("#", ";")):
            headers += 1
            if entries or headers > _MOST_HEADER_LINES:
                raise UserError(
                    f"{path}, line {line.number}: expected a word, a tab and then positive, "
                    f"negative or a signed number, not {text[:60]!r}"
                )
            logger.warning(f"{path}, line {line.number}: taken for a heading: {text[:60]!r}")
    # Among ones and zeros alone, 0 is negative. On a signed scale it is neutral.
    zero_is_negative = not any(score < 0 for _, score in entries)
    polarities = defaultdict(set)
    for word, score in entries:
        if abs(score) > 0 or (score == 0 and zero_is_negative):
            polarities[word].add(int(score > 0))
    lexicon = {word: found.pop() for word, found in polarities.items() if len(found) == 1}
    if set(lexicon.values()) != {0, 1}:
        raise UserError(f"{path}: needs both positive and negative words, each with its polarity")
    if zero_is_negative and any(score not in (0, 1) and score > 0 for _, score in entries):
        raise UserError(f"{path}: no score is below 0, so the scale's neutral point is unknown")
    return lexicon


def _parse_entry(line: str) -> tuple[str, float] | None:
    for separator in ("\t", ";", "|", ",", None):
        fields = [field.strip().strip('"') for field in line.split(separator)]
        if len(fields) > 1 and fields[0]:
            word, polarity = fields[0], fields[1].replace("−", "-")
            if polarity in _NAMED_SCORES:
                return word, _NAMED_SCORES[polarity]
            if _NUMBER.fullmatch(polarity):
                return word, float(polarity.replace(",", "."))
    return None


def mine_lexicon(
    passages: Iterable[Sequence[str]], positive: Sequence[str], negative: Sequence[str]
) -> dict[str, int]:
    """Score a word by its PMI with the positive starting words, less that with the negative.

    Each side's starting words count as one, since most words never meet most of them. The word's
    own frequency cancels, which leaves how often it meets each side.
    """
    starting = {**dict.fromkeys(negative, 0), **dict.fromkeys(positive, 1)}
    meetings: list[Counter[str]] = [Counter(), Counter()]
    adjectives: set[str] = set()
    for words in passages:
        adjectives.update(b for a, b in zip(words, words[1:]) if a in _BEFORE_ADJECTIVES)
        for index, word in enumerate(words):
            if word in starting:
                near = words[max(0, index - _NEIGHBOURHOOD) : index + _NEIGHBOURHOOD + 1]
                meetings[starting[word]].update(near)

    totals = [sum(side.values()) for side in meetings]
    for total, flag in zip(totals, ("--negative_words", "--positive_words")):
        if not total:
            raise UserError(f"None of {flag} occurs in the text; give others, or a --lexicon")
    lexicon, share = {}, totals[1] / sum(totals)
    for word in filter(is_content_word, adjectives):
        counts = [side[word] for side in meetings]
        # One more meeting, shared in proportion, pulls rare words towards neutral.
        rates = [count / total + 1 / sum(totals) for count, total in zip(counts, totals)]
        score = math.log(rates[1] / rates[0])
        deviation = math.sqrt(sum(counts) * share * (1 - share))
        excess = abs(counts[1] - sum(counts) * share)
        if abs(score) >= _LEAST_SCORE and excess >= _LEAST_DEVIATIONS * deviation:
            lexicon[word] = int(score > 0)
    return {**lexicon, **starting}
