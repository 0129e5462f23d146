"""SQuAD's official scores as an `evaluate` module: `evaluate.load(path_of_this_file)`.

A run calls `metric.score` itself, since importing `evaluate` takes seconds.
"""

from __future__ import annotations

import datasets
import evaluate

from ipu_lm.tasks.squad.metric import score

_INPUTS = """
Args:
    predictions: One answer for each question; "" for no answer.
    references: The accepted answers of each question; [] when it is unanswerable.
Returns:
    exact_match and f1, from 0 to 100. When any question is unanswerable, SQuAD 2.0's rules apply
    and both scores are also given with the prefixes has_answer_ and no_answer_. Answers in
    Chinese, Japanese, Korean or Thai add character_f1.
"""


class SquadScores(evaluate.Metric):
    """Exact match and F1, as a metric of the `evaluate` library."""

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
        return score(predictions, references)
