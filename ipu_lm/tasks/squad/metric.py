"""SQuAD's official scores."""

from __future__ import annotations

import re
import string
from collections import Counter
from statistics import fmean
from typing import Sequence

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(?:a|an|the)\b")


def score(predictions: Sequence[str], references: Sequence[list[str]]) -> dict[str, float]:
    """Return `exact_match` and `f1`, 0 to 100; for SQuAD 2.0 also `has_answer_*`, `no_answer_*`."""
    version_2 = not all(references)
    scores = [_score(*pair, version_2) for pair in zip(predictions, references)]
    groups = {"": scores}
    if version_2:
        groups["has_answer_"] = [each for each, gold in zip(scores, references) if gold]
        groups["no_answer_"] = [each for each, gold in zip(scores, references) if not gold]

    results = {}
    for prefix, group in groups.items():
        if group:
            results[f"{prefix}exact_match"] = 100 * fmean(exact for exact, _ in group)
            results[f"{prefix}f1"] = 100 * fmean(f1 for _, f1 in group)
    return results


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


def _words(text: str) -> list[str]:
    return _ARTICLES.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split()


def _f1(predicted: list[str], accepted: list[str]) -> float:
    shared = sum((Counter(predicted) & Counter(accepted)).values())
    return 2 * shared / (len(predicted) + len(accepted)) if shared else 0.0
