"""Reads questions, with their passages and answers, from files or the hub, and checks them."""

from __future__ import annotations

import reprlib
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Iterable, Literal, Sequence

from ipu_lm.core.console import logger
from ipu_lm.core.errors import UserError
from ipu_lm.core.limits import TEXT_CHARACTERS
from ipu_lm.data.tables import Record, as_nested, dataset_records, is_missing, read_records
from ipu_lm.interop.hub import load_split
from ipu_lm.tasks.squad.layouts import ANSWER_NAMES, NAMES, flat_records, lower_keys, missing

# Offsets that count bytes, or lost blanks and line ends, miss by up to about this many characters.
_NEAR = 50
_Use = Literal["training", "scoring", "answering"]


@dataclass(frozen=True)
class Answer:
    """A span of a passage that answers a question."""

    text: str
    start: int  # In characters of the context; -1 when validation data gives none.

    def is_in_place(self, context: str) -> bool:
        """Whether the offset points at the text."""
        return self.start >= 0 and context.startswith(self.text, self.start)


@dataclass(frozen=True)
class Question:
    """A question about a passage, with the answers that count as right."""

    id: str
    question: str
    context: str
    answers: tuple[Answer, ...]  # Empty when the context holds no answer.


def has_unanswerable(questions: Sequence[Question]) -> bool:
    """Whether these are SQuAD 2.0 questions rather than 1.1."""
    return any(not question.answers for question in questions)


def read_questions(
    path: str | Path, *, for_training: bool, skip_bad_records: bool = False
) -> list[Question]:
    """Read a file of questions with their answers, in any of the layouts."""
    use: _Use = "training" if for_training else "scoring"
    return _checked_questions(read_records(path, NAMES), str(path), use, skip_bad_records)


def read_unanswered(path: str | Path) -> list[Question]:
    """Read the same layouts for a model to answer, with no regard to any answers in them."""
    return _checked_questions(read_records(path, NAMES), str(path), "answering", False)


def load_hub_questions(
    name: str, split: str, *, for_training: bool, skip_bad_records: bool = False
) -> list[Question]:
    """Read a split of a data set on the hub, in the `datasets` cache or in a local folder."""
    remedy = "To use local files, pass --train_file FILE and --validation_file FILE."
    source = f"{name} ({split})"
    records = dataset_records(load_split(name, split, remedy=remedy), source)
    use: _Use = "training" if for_training else "scoring"
    return _checked_questions(records, source, use, skip_bad_records)


class _BadRecord(Exception):
    """A fault in a record. Whoever catches it knows where the record is."""


def _checked_questions(
    records: Iterable[Record], source: str, use: _Use, skip_bad_records: bool
) -> list[Question]:
    questions: list[Question] = []
    positions: dict[str, str] = {}
    bad: list[str] = []
    notes: dict[str, list[str]] = {}  # for each kind of warning, the records that earn it
    has_ids = False
    for position, record in flat_records(records):
        own_id = record.get("id") if isinstance(record, dict) else None
        has_id = not is_missing(own_id) and own_id != ""
        has_ids = has_ids or has_id
        place = f"{position} (id {own_id!r:.80})" if has_id else position
        try:
            if has_ids and not has_id and use == "scoring":
                raise _BadRecord(missing(_object(record, "id"), "id"))
            question, note = _parse_question(record, own_id if has_id else position, use)
            # Predictions are keyed by id, so a repeat would be scored against another's answer.
            if use == "scoring" and question.id in positions:
                raise _BadRecord(
                    f"{positions[question.id]} and {position} have the same id {question.id!r}; "
                    "validation ids must be unique"
                )
        except _BadRecord as error:
            bad.append(f"{place}: {error}")
            continue
        positions[question.id] = position
        questions.append(question)
        if note:
            notes.setdefault(note, []).append(place)

    count = f"{len(bad)} of {len(bad) + len(questions)}"
    if bad and not (skip_bad_records and questions):
        remedy = "; --skip_bad_records True leaves them out" if questions else ""
        raise UserError(f"{source}, {bad[0]}. Bad records: {count}{remedy * (use != 'answering')}")
    if not questions:
        raise UserError(f"{source}: holds no questions")
    if bad:
        listed = "".join(f"\n  {each}" for each in bad[:10]) + ("\n  ..." if bad[10:] else "")
        logger.warning(f"{source}: bad records left out: {count}{listed}")
    for note, places in notes.items():
        logger.warning(f"{source}: {note}: {len(places)}, first at {places[0]}")
    return questions


def _parse_question(record: Any, identifier: Any, use: _Use) -> tuple[Question, str | None]:
    """The question, and what to warn of."""
    if "question" not in _object(record, "question"):
        raise _BadRecord(missing(record, "question"))
    question = "" if is_missing(record["question"]) else _text(record["question"], "question")
    if not question.strip() and use == "training":
        raise _BadRecord("'question' is empty")
    # Offsets count the context's characters, so it stays exactly as it is. Flat files repeat it
    # for every question, and interning keeps one copy.
    context = sys.intern(_text(_field(record, "context"), "context"))
    given = [] if use == "answering" else _parse_answers(record)
    placed = [_placed(answer, context) for answer in given]
    note = None
    if use == "training":
        answers = tuple(filter(None, placed))
        if given and not answers:
            raise _BadRecord(_offset_fault(given[0], context))
        if answers and answers[0] != given[0]:
            note = "answers whose offset was repaired"
    else:
        answers = tuple(found or answer for found, answer in zip(placed, given))
        if not question.strip():
            note = "empty questions, which get an empty answer"
        elif given and not any(answer.text.strip() in context for answer in given):
            note = "questions whose answers are not in their passage"
    return Question(_text(identifier, "id"), question.strip(), context, answers), note


def _placed(answer: Answer, context: str) -> Answer | None:
    """Repair an answer's offset from a nearby or unique match of its text, or return None."""
    if answer.is_in_place(context):
        return answer
    text, start = answer.text.strip(), answer.start
    for distance in range(_NEAR + 1 if start >= 0 else 0):
        for near in start - distance, start + distance:
            if Answer(text, near).is_in_place(context):
                return Answer(text, near)
    first = context.find(text)
    return Answer(text, first) if 0 <= first == context.rfind(text) else None


def _offset_fault(answer: Answer, context: str) -> str:
    text, count = f"{answer.text!r:.80}", context.count(answer.text.strip())
    if not count:
        return f"the answer {text} is not in the context"
    if answer.start < 0:
        return f"training needs an 'answer_start' for the answer {text}, which occurs repeatedly"
    found = context[answer.start : answer.start + len(answer.text)]
    return f"'answer_start' {answer.start} points at {found!r:.80}, far from any {text}"


def _parse_answers(record: dict[str, Any]) -> list[Answer]:
    impossible = {"true": True, "false": False}.get(str(record.get("is_impossible")).lower())
    entries = _answer_entries(record)
    if entries is None:
        if impossible:
            return []
        raise _BadRecord(f'{missing(record, "answers")}; an unanswerable one has "answers": []')
    answers, faults = [], []
    for entry in entries:
        try:
            answers.append(_parse_answer(entry))
        except _BadRecord as error:
            faults.append(error)
    if faults and not (answers or impossible):
        raise faults[0]
    if impossible == bool(answers):
        state = "is not empty" if answers else "is empty"
        raise _BadRecord(f"'is_impossible' is {str(impossible).lower()}, but 'answers' {state}")
    return answers


def _answer_entries(record: dict[str, Any]) -> list[Any] | None:
    """A record's answers as the official list, or None if it doesn't give them."""
    name = next((name for name in ANSWER_NAMES if name in record), None)
    if name is None or (name == "answers" and record[name] is None):
        return None
    value = record[name]
    if name == "answers":
        try:
            value = as_nested(value, f"'{name}'")
        except UserError as error:
            raise _BadRecord(error) from None
    if is_missing(value) or (isinstance(value, str) and not value.strip()):
        return []
    if isinstance(value, list) and not isinstance(record.get("answer_start"), list):
        return value
    if not isinstance(value, dict):
        value = {"text": value, "answer_start": record.get("answer_start")}
    # The hub's layout is {"text": [...], "answer_start": [...]}.
    value = lower_keys(value)
    texts = _field(value, "text")
    if not isinstance(texts, list):
        return [value]
    starts = value.get("answer_start") or [None] * len(texts)
    if not isinstance(starts, list) or len(starts) != len(texts):
        raise _BadRecord("'text' and 'answer_start' must be lists of the same length")
    return [{"text": text, "answer_start": start} for text, start in zip(texts, starts)]


def _parse_answer(entry: Any) -> Answer:
    entry = {"text": entry} if isinstance(entry, str) else lower_keys(entry)
    text = _text(_field(entry, "text"), "text")
    if not text.strip():
        raise _BadRecord('an answer\'s text is empty; an unanswerable question has "answers": []')
    start = entry.get("answer_start")
    if is_missing(start) or start == "":
        return Answer(text, -1)
    try:
        # Spreadsheets and data frames turn 12 into "12" or 12.0.
        if float(start).is_integer():
            return Answer(text, int(float(start)))
    except (TypeError, ValueError, OverflowError):
        pass
    raise _BadRecord(f"'answer_start' must be a whole number, not {reprlib.repr(start)}")


def _object(record: Any, name: str) -> dict[str, Any]:
    if not isinstance(record, dict):
        raise _BadRecord(f"expected an object with a '{name}' field, not {reprlib.repr(record)}")
    return record


def _field(record: Any, name: str) -> Any:
    if _object(record, name).get(name) is None:
        raise _BadRecord(missing(record, name))
    return record[name]


def _text(value: Any, name: str) -> str:
    if isinstance(value, int) and not isinstance(value, bool):
        return str(value)
    if isinstance(value, float) and value.is_integer():  # as data frames hold a column with gaps
        return str(int(value))
    if not isinstance(value, str):
        raise _BadRecord(f"'{name}' must be text, not {reprlib.repr(value)}")
    if len(value) > TEXT_CHARACTERS:
        raise _BadRecord(f"'{name}' is over {TEXT_CHARACTERS:,} characters long")
    try:
        value.encode("utf-8")
    except UnicodeEncodeError as error:  # JSON can escape half an emoji; tokenizers fail on it.
        raise _BadRecord(f"'{name}' has half a surrogate pair at character {error.start}") from None
    return value
