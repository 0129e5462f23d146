"""Scores predicted answers with the `evaluate` module beside this file."""

from __future__ import annotations

from pathlib import Path
from typing import Mapping, Sequence

from ipu_lm.data.squad.reader import Question

_MODULE_PATH = Path(__file__).with_name("squad_scores.py")


def score(questions: Sequence[Question], predictions: Mapping[str, str]) -> dict[str, float]:
    """`exact_match` and `f1`, 0 to 100; for SQuAD 2.0 also `has_answer_*` and `no_answer_*`."""
    import evaluate

    # On disk, runs that score at the same time would compete for one cache file.
    module = evaluate.load(str(_MODULE_PATH), keep_in_memory=True)
    return module.compute(
        predictions=[predictions[question.id] for question in questions],
        references=[[answer.text for answer in question.answers] for question in questions],
    )
