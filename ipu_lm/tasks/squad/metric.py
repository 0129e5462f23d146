"""SQuAD's official scores."""

from __future__ import annotations

import re
import string
import unicodedata
from collections import Counter
from statistics import fmean
from typing import Sequence

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(?:a|an|the)\b")
# Thai, kana, Chinese characters and Hangul, in which blanks don't mark the words that matter.
_UNSPACED = re.compile(
    "[\u0e00-\u0e7f\u1100-\u11ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\uff66-\uff9f]"
)
_LEAST_UNSPACED_SHARE = 0.1  # English data sets quote a Chinese name now and then.


def score(predictions: Sequence[str], references: Sequence[list[str]]) -> dict[str, float]:
    """Return `exact_match` and `f1`, 0 to 100; for SQuAD 2.0 also `has_answer_*`, `no_answer_*`.

    Answers in Chinese, Japanese, Korean or Thai add `character_f1`.
    """
    version_2 = not all(references)
    pairs = list(zip(predictions, references))
    scores = [dict(zip(("exact_match", "f1"), _score(*pair, version_2))) for pair in pairs]
    if suitable_f1(references) != "f1":
        for each, pair in zip(scores, pairs):
            each["character_f1"] = _character_f1(*pair)
    groups = {"": scores}
    if version_2:
        groups["has_answer_"] = [each for each, gold in zip(scores, references) if gold]
        groups["no_answer_"] = [each for each, gold in zip(scores, references) if not gold]
    return {
        prefix + name: 100 * fmean(each[name] for each in group)
        for prefix, group in groups.items()
        if group
        for name in group[0]
    }


def suitable_f1(references: Sequence[list[str]]) -> str:
    """The name of the F1 that suits the script of these answers."""
    unspaced = sum(bool(_UNSPACED.search("".join(answers))) for answers in references)
    return "character_f1" if unspaced > _LEAST_UNSPACED_SHARE * sum(map(bool, references)) else "f1"


def _score(prediction: str, answers: list[str], version_2: bool) -> tuple[float, float]:
    """Exact match and F1 against whichever answer suits each best."""
    predicted = _words(prediction)
    accepted = [_words(answer) for answer in answers]
    if version_2:
        # An answer with no words, such as ".", counts only when there is no other. Matching it
        # then earns full F1, where 1.1 gives an exact match with an F1 of zero.
        accepted = [words for words in accepted if words]
        if not accepted:
            return float(not predicted), float(not predicted)
    return float(predicted in accepted), max(_f1(predicted, words) for words in accepted)


def _character_f1(prediction: str, answers: list[str]) -> float:
    predicted, accepted = _characters(prediction), list(filter(None, map(_characters, answers)))
    return max((_f1(predicted, each) for each in accepted), default=float(not predicted))


def _characters(text: str) -> list[str]:
    kept = unicodedata.normalize("NFC", text).lower().translate(_NO_PUNCTUATION)
    return [each for each in "".join(kept.split()) if unicodedata.category(each)[0] != "P"]


def _words(text: str) -> list[str]:
    return _ARTICLES.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split()


def _f1(predicted: list[str], accepted: list[str]) -> float:
    shared = sum((Counter(predicted) & Counter(accepted)).values())
    return 2 * shared / (len(predicted) + len(accepted)) if shared else 0.0
