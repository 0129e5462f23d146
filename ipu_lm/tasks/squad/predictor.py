"""Answering new questions with a trained model."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Iterable

from ipu_lm.core.console import logger
from ipu_lm.core.errors import UserError
from ipu_lm.data.files import check_text
from ipu_lm.tasks.captured_encoder import open_trained
from ipu_lm.tasks.squad.decoding import AnswerDecoder, AnswerSpan
from ipu_lm.tasks.squad.questions import Question
from ipu_lm.tasks.squad.settings import MAX_ANSWER_LENGTH, SquadSettings
from ipu_lm.tasks.squad.task import HEAD, LOGITS, SquadTask, build_graph, decode_windows
from ipu_lm.tasks.squad.windows import make_windows
from ipu_lm.tasks.trained import find_model, settings_of
from ipu_lm.training.checkpoints import Checkpoint, check_shapes
from ipu_lm.training.predictor import Predictor

_USUAL_LENGTH = 384


class QuestionAnswerer:
    """Finds answers in passages with a model: a hub name, a folder, a run or a checkpoint.

    It compiles once, and holds its devices only while it answers. `allow_no_answer` suits models
    trained in the style of SQuAD 2.0, and `max_answer_length` counts tokens. `execution` takes the
    command line's execution settings.
    """

    def __init__(
        self,
        model: str | Path,
        *,
        sequence_length: int | None = None,
        allow_no_answer: bool = False,
        max_answer_length: int = MAX_ANSWER_LENGTH,
        **execution: Any,
    ) -> None:
        if not isinstance(max_answer_length, int) or max_answer_length < 1:
            raise UserError(f"max_answer_length must be 1 or more, not {max_answer_length!r}")
        source = find_model(model)
        if isinstance(source, Checkpoint):
            encoder = SquadTask(settings_of(source, SquadSettings, "squad")).model
        else:
            encoder = open_trained(source, HEAD)
        longest = encoder.longest_sequence or _USUAL_LENGTH
        self._length = sequence_length or min(_USUAL_LENGTH, longest)
        self._graph = graph = build_graph(encoder, self._length)
        if isinstance(source, Checkpoint):
            encoder.check_checkpoint(graph, source, str(source.path))
            check_shapes(source.state, graph)
            self._weights = source.state.weights
        else:
            self._weights, untrained = encoder.read_weights(graph, None)
            if untrained:
                raise UserError(
                    f"{model} has not been trained to answer questions; fine-tune it first, with "
                    f"ipu-lm squad --hf_model {model}"
                )
        encoder.check_graph(graph)
        self._tokenizer = encoder.tokenizer
        self._allow_no_answer, self._max_answer_length = allow_no_answer, max_answer_length
        self._predictor = Predictor.of(graph, LOGITS, execution)

    def answer(self, question: str, passage: str) -> AnswerSpan:
        """Return the span that best answers the question, from a passage of any length."""
        return self.answer_all([(question, passage)])[0]

    def answer_all(self, pairs: Iterable[tuple[str, str]]) -> list[AnswerSpan]:
        """Answer each question from its passage, which is quicker than one at a time."""
        questions = [_question(number, pair) for number, pair in enumerate(pairs, 1)]
        if not questions:
            return []
        windows = make_windows(questions, self._tokenizer, sequence_length=self._length)
        if windows.truncated_questions:
            logger.warning(f"Questions cut to fit the model: {windows.truncated_questions}")
        decoder = AnswerDecoder(
            questions,
            windows,
            allow_no_answer=self._allow_no_answer,
            max_answer_length=self._max_answer_length,
        )
        with self._predictor.using(self._weights):
            decode_windows(self._predictor, self._graph, windows, decoder)
        return decoder.answers()


def _question(number: int, pair: tuple[str, str]) -> Question:
    is_pair = isinstance(pair, (tuple, list)) and len(pair) == 2
    if not is_pair or not all(isinstance(text, str) for text in pair):
        raise UserError(f"question {number}: expected a question and its passage, both as text")
    for text in pair:
        check_text(text, f"question {number}")
    return Question(str(number), pair[0], pair[1], ())
