"""SQuAD's official scores as an `evaluate` module: `evaluate.load(path_of_this_file)`.

`evaluate` runs a copy of this file, so it imports nothing from its own package.
"""

from __future__ import annotations

import re
import string
from collections import Counter
from statistics import fmean

import datasets
import evaluate

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(?:a|an|the)\b")

_INPUTS = """
Args:
    predictions: One answer for each question; "" for no answer.
    references: The accepted answers of each question; [] when it is unanswerable.
Returns:
    exact_match and f1, from 0 to 100. When any question is unanswerable, SQuAD 2.0's rules apply
    and both scores are also given with the prefixes has_answer_ and no_answer_.
"""


class SquadScores(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        text = datasets.Value("string")
        return evaluate.MetricInfo(
            description="Exact match and word-overlap F1, as SQuAD 1.1 and 2.0 define them.",
            citation="Rajpurkar et al. (2016); Rajpurkar, Jia and Liang (2018)",
            inputs_description=_INPUTS,
            features=datasets.Features(
                {"predictions": text, "references": datasets.Sequence(text)}
            ),
        )

    def _compute(self, predictions: list[str], references: list[list[str]]) -> dict[str, float]:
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
