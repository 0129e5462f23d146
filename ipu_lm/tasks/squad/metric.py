"""Scores predicted answers with the `evaluate` module beside this file."""

from __future__ import annotations

import tempfile
from typing import Mapping, Sequence

from ipu_lm.data.squad.reader import Question


def score(questions: Sequence[Question], predictions: Mapping[str, str]) -> dict[str, float]:
    """`exact_match` and `f1`, 0 to 100; for SQuAD 2.0 also `has_answer_*` and `no_answer_*`."""
    from ipu_lm.tasks.squad.squad_scores import SquadScores

    # `evaluate.load` would run a copy in its cache, which may be read-only, and would never mend a
    # copy that a kill had cut short.
    with tempfile.TemporaryDirectory() as folder:
        return SquadScores(keep_in_memory=True, cache_dir=folder).compute(
            predictions=[predictions[question.id] for question in questions],
            references=[[answer.text for answer in question.answers] for question in questions],
        )
