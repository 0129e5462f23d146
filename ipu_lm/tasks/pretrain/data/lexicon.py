"""Sentiment words and their polarities (0 negative, 1 positive), from a file or mined from text."""

from __future__ import annotations

import logging
import math
import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import Iterable, Sequence

from ipu_lm.core import limits
from ipu_lm.core.errors import UserError
from ipu_lm.data.lines import read_lines
from ipu_lm.tasks.pretrain.data.skep import is_content_word

logger = logging.getLogger(__name__)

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


def read_lexicon(path: Path) -> dict[str, int]:
    """Lines of a word and then its polarity, as a name or a signed number."""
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
