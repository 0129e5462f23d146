"""Answering new questions with a trained model."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Iterable, Sequence

import torch

from graphs.span import span_graph
from ipu_lm.backends import processes
from ipu_lm.backends.discovery import open_target
from ipu_lm.backends.session import Session
from ipu_lm.backends.state import State
from ipu_lm.config.keywords import execution_settings
from ipu_lm.data.lines import check_text
from ipu_lm.data.squad.decoding import AnswerDecoder, AnswerSpan
from ipu_lm.data.squad.reader import Question
from ipu_lm.data.squad.windows import make_windows
from ipu_lm.errors import UserError
from ipu_lm.pretrained.source import open_pretrained
from ipu_lm.tasks.squad.evaluation import decode_windows, slots_in_row
from ipu_lm.training.console import logger
from ipu_lm.training.inference import plan_inference

_USUAL_LENGTH = 384


class QuestionAnswerer:
    """A model for extractive question answering: a hub name, a model's folder or a run's.

    It compiles once, and holds its devices only while it answers. `allow_no_answer` suits models
    trained in the style of SQuAD 2.0. `execution` takes the command line's execution settings.
    """

    def __init__(
        self,
        model: str | Path,
        *,
        sequence_length: int | None = None,
        allow_no_answer: bool = False,
        **execution: Any,
    ) -> None:
        self._settings, self._allow_no_answer = execution_settings(execution), allow_no_answer
        source = open_pretrained(_model_in(model))
        positions = source.encoder.positions - source.encoder.position_offset
        self._length = sequence_length or min(_USUAL_LENGTH, positions)
        if self._length > positions:
            raise UserError(
                f"--sequence_length {self._length} is more than the model's {positions} positions"
            )
        with torch.device("meta"):
            self._graph = span_graph(source.encoder, self._length, slots_in_row(self._length))
        self._weights, untrained = source.weights(self._graph, seed=0)
        if untrained:
            raise UserError(
                f"{model} has not been trained to answer questions; fine-tune it first, with "
                f"ipu-lm squad --hf_model {model}"
            )
        self._tokenizer = source.tokenizer()
        self._session: Session | None = None

    def answer(self, question: str, passage: str) -> AnswerSpan:
        """The best span of a passage of any length."""
        return self.answer_all([(question, passage)])[0]

    def answer_all(self, pairs: Iterable[tuple[str, str]]) -> list[AnswerSpan]:
        """An answer for each question and passage. They are packed, so this is the quicker way."""
        questions = [_question(number, pair) for number, pair in enumerate(pairs, 1)]
        return self._decode(questions).answers() if questions else []

    def _decode(self, questions: Sequence[Question]) -> AnswerDecoder:
        windows = make_windows(questions, self._tokenizer, sequence_length=self._length)
        if windows.truncated_questions:
            logger.warning(f"Questions cut to fit the model: {windows.truncated_questions}")
        decoder = AnswerDecoder(questions, windows, allow_no_answer=self._allow_no_answer)
        with open_target(self._settings) as target:
            # Under torchrun, a session's connections end with this block.
            if self._session is None or processes.process_count() > 1:
                logger.info(f"Back end: {target}")
                outputs = ("start_logits", "end_logits")
                program = plan_inference(self._graph, target, self._settings, outputs)
                self._session = Session(self._graph, program, target, State(self._weights))
            with self._session:
                decode_windows(self._session, windows, decoder)
        return decoder


def _model_in(model: str | Path) -> str | Path:
    folder = Path(model).expanduser()
    if (folder / "config.json").is_file():
        return model
    if (folder / "model").is_dir():
        return folder / "model"
    if (folder / "config.yml").is_file():
        raise UserError(f"the run in {model} has no model yet; its command, repeated, finishes it")
    return model


def _question(number: int, pair: tuple[str, str]) -> Question:
    is_pair = isinstance(pair, (tuple, list)) and len(pair) == 2
    if not is_pair or not all(isinstance(text, str) for text in pair) or not pair[0].strip():
        raise UserError(f"question {number}: expected a question and its passage, both as text")
    for text in pair:
        check_text(text, f"question {number}")
    return Question(str(number), pair[0], pair[1], ())
