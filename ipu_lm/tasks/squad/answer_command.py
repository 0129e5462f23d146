"""`ipu-lm answer`."""

# Annotations here are read at run time, also on Python 3.8, and `--help` must not import torch.
import dataclasses
import json
import os
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import List, Optional, Sequence

from ipu_lm.config.flags import parse_flags
from ipu_lm.config.keywords import settings_from
from ipu_lm.config.schema import options_of
from ipu_lm.data.squad.reader import Question, read_unanswered
from ipu_lm.errors import UserError
from ipu_lm.options import option
from ipu_lm.program.settings import ExecutionSettings

SUMMARY = "Answer questions about passages with a trained model."


@dataclass(frozen=True)
class Request:
    model: Optional[str] = option(None, "a hub name, a model's folder or a run's folder")
    question: Optional[str] = option(None, "one question, which goes with --passage")
    passage: Optional[str] = option(None, "the text that holds its answer", aliases=("context",))
    input_file: Optional[str] = option(
        None, "questions with their passages, as SQuAD JSON, JSON lines, CSV or TSV"
    )
    sequence_length: Optional[int] = option(
        None, "tokens in a window; by default 384, or the most that the model takes", minimum=8
    )
    allow_no_answer: bool = option(False, "let a SQuAD 2.0 model give an empty answer")


@dataclass(frozen=True)
class AnswerSettings:
    request: Request
    execution: ExecutionSettings


def answer(arguments: Sequence[str]) -> int:
    """Print a line of JSON for each question. All else goes to standard error."""
    flags = parse_flags("answer", SUMMARY, options_of(AnswerSettings), arguments)
    # As settings, these could not be "None".
    texts = {name: flags.pop(name, None) for name in ("question", "passage")}
    settings = settings_from(AnswerSettings, flags)
    request = dataclasses.replace(settings.request, **texts)
    if request.model is None:
        raise UserError("--model is missing: give a hub name, a model's folder or a run's folder")
    questions = _questions(request)

    from ipu_lm.backends.processes import process_index
    from ipu_lm.tasks.squad.predictor import QuestionAnswerer
    from ipu_lm.training.console import logger, set_up_console

    set_up_console(None, process_index() == 0)
    with redirect_stdout(sys.stderr):
        if os.path.isfile(request.passage or ""):
            logger.warning(
                '--passage is the text itself. For a file, write --passage "$(cat FILE)"'
            )
        found = QuestionAnswerer(
            request.model,
            sequence_length=request.sequence_length,
            allow_no_answer=request.allow_no_answer,
            **dataclasses.asdict(settings.execution),
        ).answer_all((question.question, question.context) for question in questions)
    is_unicode = "utf" in (sys.stdout.encoding or "utf").lower()
    for question, best in zip(questions, found) if process_index() == 0 else ():
        asked = {"id": question.id, "question": question.question} if request.input_file else {}
        span = {"answer": best.text, "score": round(best.score, 4), "start": best.start}
        print(json.dumps({**asked, **span, "end": best.end}, ensure_ascii=not is_unicode))
    return 0


def _questions(request: Request) -> List[Question]:
    if request.input_file and not (request.question or request.passage):
        return read_unanswered(request.input_file)
    if request.question and request.passage and not request.input_file:
        return [Question("", request.question, request.passage, ())]
    raise UserError("give either --question and --passage, or --input_file")
