"""Answering the validation questions, and scoring the answers."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Mapping, Sequence

from ipu_lm.data.packing import pack_rows
from ipu_lm.tasks.squad import metric
from ipu_lm.tasks.squad.decoding import AnswerDecoder
from ipu_lm.tasks.squad.questions import Question, has_unanswerable
from ipu_lm.tasks.squad.windows import Windows, fill_rows
from ipu_lm.training.inference import Infer
from ipu_lm.training.task import Scores

LOGITS = ("start_logits", "end_logits")
# A row has one slot for this many tokens. Few real windows are shorter.
_TOKENS_PER_SLOT = 24


def slots_in_row(row_length: int) -> int:
    return max(1, row_length // _TOKENS_PER_SLOT)


def decode_windows(infer: Infer, windows: Windows, decoder: AnswerDecoder) -> None:
    """Pack the windows, and give the decoder their logits."""
    slots = slots_in_row(windows.sequence_length)
    for rows, outputs in infer(
        pack_rows(windows.lengths, windows.sequence_length, slots),
        lambda rows: fill_rows(windows, rows, slots=slots, label_weight=0.0),
    ):
        decoder.add(rows, outputs["start_logits"], outputs["end_logits"])


@dataclass
class SquadEvaluation:
    questions: Sequence[Question]
    windows: Windows
    is_demo: bool = False
    outputs: tuple[str, ...] = LOGITS

    def score(self, infer: Infer, step: int) -> Scores:
        allow_no_answer = has_unanswerable(self.questions)
        decoder = AnswerDecoder(self.questions, self.windows, allow_no_answer=allow_no_answer)
        decode_windows(infer, self.windows, decoder)
        predictions = decoder.predictions()
        return Scores(
            metric.score(
                [predictions[question.id] for question in self.questions],
                [[answer.text for answer in question.answers] for question in self.questions],
            ),
            {"predictions.json": json.dumps(predictions, indent=1) + "\n"},
            self._demo_answers(predictions) if self.is_demo else "",
        )

    def _demo_answers(self, predictions: Mapping[str, str]) -> str:
        shown = [
            f"  Passage:  {question.context}\n"
            f"  Question: {question.question}\n"
            f"  Answer:   {predictions[question.id]}  (expected: {question.answers[0].text})\n"
            for question in self.questions[:: len(self.questions) // 3][:3]
        ]
        return "\n".join(
            [
                "\nThese questions are synthetic, so the scores say nothing about real text.",
                "A few of them, on passages that the model did not train on:\n",
                *shown,
                "To fine-tune BERT on real SQuAD:\n",
                "  python run_squad.py --config base    (or: ipu-lm squad --config base)",
            ]
        )
