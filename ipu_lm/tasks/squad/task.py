"""Fine-tuning for extractive question answering."""

from __future__ import annotations

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Mapping, Sequence

import numpy as np

from graphs import Graph
from ipu_lm.core import distributed
from ipu_lm.core.console import logger
from ipu_lm.core.errors import UserError
from ipu_lm.data.feed import Feed, PackedFeed, Rows
from ipu_lm.data.packing import pack_rows, select_streams
from ipu_lm.data.tokens import TextEncoder
from ipu_lm.tasks.captured_encoder import open_encoder
from ipu_lm.tasks.commands import check_files
from ipu_lm.tasks.encoder_model import EncoderModel, EncoderTask, slots_of
from ipu_lm.tasks.squad import metric, synthetic
from ipu_lm.tasks.squad.decoding import AnswerDecoder
from ipu_lm.tasks.squad.questions import (
    Question,
    has_unanswerable,
    load_hub_questions,
    read_questions,
)
from ipu_lm.tasks.squad.settings import MAX_ANSWER_LENGTH, SquadData, SquadSettings, validates
from ipu_lm.tasks.squad.windows import Prepared, Windows, fill_rows, prepare
from ipu_lm.training.task import Infer, Monitor, Scores

_MOST_UNKNOWN = 0.1  # beyond this share, the model is probably for other text
_READ_CHARACTER_F1 = (
    "Read character_f1. SQuAD's f1 splits words at blanks, which doesn't suit these answers."
)

HEAD = "QuestionAnswering"
LOGITS = ("start_logits", "end_logits")
# A row has one slot for this many tokens. Few real windows are shorter.
_TOKENS_PER_SLOT = 24


def build_graph(model: EncoderModel, length: int) -> Graph:
    return model.span_graph(length, max(1, length // _TOKENS_PER_SLOT))


def _streams(graph: Graph, windows: Windows, rows: Rows, weight: float) -> dict[str, np.ndarray]:
    streams = fill_rows(windows, rows, slots=slots_of(graph), label_weight=weight)
    return select_streams(streams, graph.inputs)


def decode_windows(infer: Infer, graph: Graph, windows: Windows, decoder: AnswerDecoder) -> None:
    """Pack the windows, and give the decoder their logits."""
    for rows, outputs in infer(
        pack_rows(windows.lengths, windows.sequence_length, slots_of(graph)),
        lambda rows: _streams(graph, windows, rows, weight=0.0),
    ):
        decoder.add(rows, outputs["start_logits"], outputs["end_logits"])


@dataclass
class SquadEvaluation:
    """The validation questions, which are answered and scored as SQuAD defines."""

    graph: Graph
    questions: Sequence[Question]
    windows: Windows
    is_demo: bool = False
    max_answer_length: int = MAX_ANSWER_LENGTH
    outputs: tuple[str, ...] = LOGITS

    @property
    def references(self) -> list[list[str]]:
        return [[answer.text for answer in question.answers] for question in self.questions]

    def score(self, infer: Infer, step: int) -> Scores:
        decoder = AnswerDecoder(
            self.questions,
            self.windows,
            allow_no_answer=has_unanswerable(self.questions),
            max_answer_length=self.max_answer_length,
        )
        decode_windows(infer, self.graph, self.windows, decoder)
        predictions = decoder.predictions()
        metrics = metric.score(
            [predictions[question.id] for question in self.questions], self.references
        )
        advice = _READ_CHARACTER_F1 if "character_f1" in metrics else ""
        return Scores(
            metrics,
            {"predictions.json": json.dumps(predictions, indent=1) + "\n"},
            self._demo_answers(predictions) if self.is_demo else advice,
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


class SquadTask(EncoderTask):
    """Extractive question answering, on windows of passages that are packed into rows."""

    uses_best = True  # if it validates
    score_files = ("predictions.json",)

    def __init__(self, settings: SquadSettings) -> None:
        super().__init__(settings)
        check_files(
            settings,
            train_file=settings.actions.do_train and settings.data.train_file,
            validation_file=validates(settings) and settings.validation.validation_file,
        )
        self._is_synthetic = settings.data.dataset == "synthetic"
        vocabulary = synthetic.vocabulary() if self._is_synthetic else None
        self.model = open_encoder(settings.model, HEAD, vocabulary)
        self._length = settings.model.sequence_length
        self.graph = build_graph(self.model, self._length)

    def feed(self) -> PackedFeed:
        _, (windows, fingerprint, _) = self._read("train", self._settings.data.train_file)
        return PackedFeed(
            windows.lengths,
            lambda rows: _streams(self.graph, windows, rows, weight=1 / sum(map(len, rows))),
            fingerprint,
            self._length,
            slots_of(self.graph),
            self._settings.training.global_batch_size,
            self._settings.training.seed,
        )

    def evaluation(self) -> SquadEvaluation | None:  # type: ignore[override]
        settings = self._settings
        data, validation = settings.data, settings.validation
        is_chosen = validation.validation_file or data.dataset != SquadData.dataset
        if is_chosen or not (data.train_file and settings.actions.do_train):
            return self._evaluation
        logger.warning(
            f"This run will be scored on SQuAD's own questions ({data.dataset}). For others, give "
            "--validation_file, or for none, --do_eval False"
        )
        try:
            evaluation = self._evaluation
        except UserError as error:
            # Unless those questions are to choose the weights, training can do without them.
            # Every process follows the first.
            if validation.eval_steps or not distributed.broadcast(True):
                raise
            logger.warning(f"Training goes on, but will not be scored. {error}")
            return None
        return None if distributed.broadcast(False) else evaluation

    def monitor(self, feed: Feed) -> Monitor | None:
        if not (interval := self._settings.validation.eval_steps):
            return None
        return Monitor(self._evaluation, interval, metric.suitable_f1(self._evaluation.references))

    @cached_property
    def _evaluation(self) -> SquadEvaluation:
        path = self._settings.validation.validation_file
        questions, (windows, _, _) = self._read("validation", path)
        is_demo = self._is_synthetic and path is None
        longest = self._settings.validation.max_answer_length
        return SquadEvaluation(self.graph, questions, windows, is_demo, longest)

    def _read(
        self, split: Literal["train", "validation"], path: str | None
    ) -> tuple[list[Question], Prepared]:
        data, for_training = self._settings.data, split == "train"
        how = {"for_training": for_training, "skip_bad_records": data.skip_bad_records}
        if path:
            questions = read_questions(path, **how)
        elif self._is_synthetic:
            questions = synthetic.generate_questions(split)
        else:
            questions = load_hub_questions(data.dataset, split, **how)
        prepared = prepare(
            questions,
            self.model.tokenizer,
            sequence_length=self._length,
            overlap=data.window_overlap,
            max_question_length=data.max_question_length,
        )
        windows = prepared.windows
        logger.info(
            f"{split.capitalize()} data: {len(questions)} questions in {len(windows)} windows, in "
            f"the style of SQuAD {'2.0' if has_unanswerable(questions) else '1.1'}, from "
            f"{path or data.dataset}{' (windows from the cache)' if prepared.is_from_cache else ''}"
        )
        ids = windows.passages.ids
        unknown = np.count_nonzero(ids == self.model.tokenizer.unk_token_id) / max(1, len(ids))
        if unknown > _MOST_UNKNOWN:
            logger.warning(f"The tokenizer doesn't know {unknown:.0%} of these passages' tokens")
        if windows.truncated_questions:
            logger.warning(f"Questions cut to --max_question_length: {windows.truncated_questions}")
        if for_training and windows.unreachable_answers:
            logger.warning(
                f"Answers that no window holds whole, and so teach no span: "
                f"{windows.unreachable_answers}; a larger --window_overlap may help"
            )
        self._warn_of_long_answers(split, questions)
        return questions, prepared

    def _warn_of_long_answers(self, split: str, questions: Sequence[Question]) -> None:
        limit = self._settings.validation.max_answer_length
        shortest = (min((a.text for a in q.answers), key=len, default="") for q in questions)
        # A token takes a byte or more.
        texts = [text for text in shortest if len(text.encode()) >= limit]
        lengths = np.diff(TextEncoder(self.model.tokenizer).encode(texts).bounds)
        if count := np.count_nonzero(lengths > limit):
            logger.warning(
                f"{split.capitalize()} answers that are too long to be given: {count} of "
                f"{len(questions)}; --max_answer_length is {limit} tokens, and the longest has "
                f"{lengths.max()}"
            )
