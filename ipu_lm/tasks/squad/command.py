"""The commands `ipu-lm squad` and `ipu-lm answer`."""

import logging
import os
from dataclasses import dataclass
from typing import Any, Dict, List, Mapping, Optional, Sequence

from ipu_lm.config.files import CONFIGS, Presets
from ipu_lm.core.errors import UserError
from ipu_lm.core.options import option
from ipu_lm.tasks.commands import (
    MODEL,
    Command,
    TaskSpec,
    log_to_stderr,
    print_json_lines,
    read_flags,
)
from ipu_lm.tasks.squad.questions import Question, read_unanswered
from ipu_lm.tasks.squad.settings import MAX_ANSWER_LENGTH, SquadSettings, their_squad_defaults

_SUMMARY = "Answer questions about passages with a trained model."

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    """The settings of `ipu-lm answer`."""

    model: Optional[str] = option(None, MODEL)
    question: Optional[str] = option(None, "one question, which goes with --passage")
    passage: Optional[str] = option(None, "the text that holds its answer")
    input_file: Optional[str] = option(
        None, "a file of questions with their passages, in any layout that trains"
    )
    sequence_length: Optional[int] = option(
        None, "tokens in a window; by default 384, or the most that the model takes", minimum=8
    )
    allow_no_answer: bool = option(False, "let a SQuAD 2.0 model give an empty answer")
    max_answer_length: int = option(MAX_ANSWER_LENGTH, "the most tokens in an answer", minimum=1)


def answer(arguments: Sequence[str]) -> int:
    """Print a line of JSON for each question."""
    request, execution = read_flags("answer", _SUMMARY, Request, arguments, ("question", "passage"))
    with log_to_stderr():
        questions = _questions(request)
        from ipu_lm.tasks.squad.predictor import QuestionAnswerer

        if os.path.isfile(request.passage or ""):
            logger.warning(
                '--passage is the text itself. For a file, write --passage "$(cat FILE)"'
            )
        found = QuestionAnswerer(
            str(request.model),
            sequence_length=request.sequence_length,
            allow_no_answer=request.allow_no_answer,
            max_answer_length=request.max_answer_length,
            **execution,
        ).answer_all((question.question, question.context) for question in questions)

    def line(question: Question, best: Any) -> Dict[str, Any]:
        asked = {"id": question.id, "question": question.question} if request.input_file else {}
        score = round(best.score, 4)
        return {**asked, "answer": best.text, "score": score, "start": best.start, "end": best.end}

    print_json_lines(map(line, questions, found))
    return 0


def _questions(request: Request) -> List[Question]:
    if request.input_file and not (request.question or request.passage):
        return read_unanswered(request.input_file)
    if request.question is not None and request.passage and not request.input_file:
        return [Question("", request.question, request.passage, ())]
    raise UserError("give either --question and --passage, or --input_file")


def _make_task(settings: SquadSettings) -> Any:
    from ipu_lm.tasks.squad.task import SquadTask

    return SquadTask(settings)


def _open_model(source: str, settings: SquadSettings, execution: Mapping[str, Any]) -> Any:
    from ipu_lm.tasks.squad.predictor import QuestionAnswerer

    return QuestionAnswerer(
        source,
        sequence_length=settings.model.sequence_length,
        max_answer_length=settings.validation.max_answer_length,
        **execution,
    )


SQUAD = TaskSpec(
    "squad",
    "Fine-tune BERT to answer questions.",
    SquadSettings,
    Presets(CONFIGS / "squad", "base", their_squad_defaults),
    _make_task,
    _open_model,
    {"answer": Command(_SUMMARY, answer)},
)
