"""Reads questions, with their passages and answers, from files or the hub, and checks them."""

from __future__ import annotations

import reprlib
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Iterable, Iterator, Sequence

from ipu_lm.core.console import logger
from ipu_lm.core.errors import UserError
from ipu_lm.core.limits import TEXT_CHARACTERS
from ipu_lm.data.files import read_json_values
from ipu_lm.data.tables import Column, read_records, select
from ipu_lm.interop.hub import load_split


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


def read_questions(path: str | Path, *, for_training: bool) -> list[Question]:
    """Read a file in the official nested layout, or of flat records (JSON lines or an array)."""
    path = Path(path).expanduser()
    return _checked_questions(_file_records(path), str(path), for_training)


def read_unanswered(path: str | Path) -> list[Question]:
    """Read the same layouts, or CSV or TSV, for a model to answer. Ids are optional."""
    path = Path(path).expanduser()
    read = (
        _table_records
        if {".csv", ".tsv"} & set(Path(path.name.lower()).suffixes)
        else _file_records
    )
    records = ((place, _unanswered(record)) for place, record in read(path))
    # As in training, a record's place stands in for its id, and ids may repeat.
    return _checked_questions(records, str(path), for_training=True)


def load_hub_questions(name: str, split: str, *, for_training: bool) -> list[Question]:
    """Read a split of a data set on the hub, in the `datasets` cache or in a local folder."""
    remedy = "To use local files, pass --train_file FILE and --validation_file FILE."
    dataset = load_split(name, split, remedy=remedy)
    records = ((f"row {number}", row) for number, row in enumerate(dataset.to_list(), 1))
    return _checked_questions(records, f"{name} ({split})", for_training)


def _file_records(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield each question's place in the file, and its fields as one flat record."""
    values = list(read_json_values(path))
    for line, value in values:
        place = f"line {line}"
        if isinstance(value, dict) and "data" in value and "question" not in value:
            value = _list_field(value, "data", f"{path}, {place}")
        if not isinstance(value, list):
            yield from _flatten(value, place, path)
            continue
        prefix = f"{place}, " if len(values) > 1 else ""
        for number, entry in enumerate(value, 1):
            kind = "article" if isinstance(entry, dict) and "paragraphs" in entry else "record"
            yield from _flatten(entry, f"{prefix}{kind} {number}", path)


def _flatten(entry: Any, place: str, path: Path) -> Iterator[tuple[str, Any]]:
    """Yield the flat records of an article, a paragraph or a single question."""
    if isinstance(entry, dict) and "paragraphs" in entry:
        for number, paragraph in enumerate(_list_field(entry, "paragraphs", f"{path}, {place}"), 1):
            yield from _flatten_paragraph(paragraph, f"{place}, paragraph {number}", path)
    elif isinstance(entry, dict) and "qas" in entry:
        yield from _flatten_paragraph(entry, place, path)
    else:
        yield place, entry


def _flatten_paragraph(paragraph: Any, place: str, path: Path) -> Iterator[tuple[str, Any]]:
    for number, record in enumerate(_list_field(paragraph, "qas", f"{path}, {place}"), 1):
        if isinstance(record, dict) and "context" in paragraph:
            record = {**record, "context": paragraph["context"]}
        yield f"{place}, question {number}", record


def _list_field(parent: Any, name: str, where: str) -> list[Any]:
    try:
        children = _field(parent, name)
    except _BadRecord as error:
        raise UserError(f"{where}: {error}") from None
    if not isinstance(children, list):
        raise UserError(f"{where}: '{name}' must be a list, not {reprlib.repr(children)}")
    return children


def _table_records(path: Path) -> Iterator[tuple[str, Any]]:
    columns = [Column(["question"]), Column(["context", "passage"])]
    records = read_records(path, ["question", "context", "passage", "id"])
    rows = select(records, [*columns, Column(["id"], optional=True)])
    for place, cells in rows:
        yield place.rpartition(", ")[2], dict(zip(("question", "context", "id"), cells))


def _unanswered(record: Any) -> Any:
    """Drop a record's answers, and take its `passage` as its context."""
    if not isinstance(record, dict):
        return record
    if "passage" in record:
        record = {"context": record["passage"], **record}
    is_whole = {"question", "context"} <= record.keys()
    return {**record, "answers": [], "is_impossible": None} if is_whole else record


def _checked_questions(
    records: Iterable[tuple[str, Any]], source: str, for_training: bool
) -> list[Question]:
    """Make questions of flat records, each given with its place in `source` for messages."""
    questions = []
    places: dict[str, str] = {}
    misplaced = []
    for place, record in records:
        try:
            question = _parse_question(record, place, for_training)
        except _BadRecord as error:
            has_id = isinstance(record, dict) and isinstance(record.get("id"), (str, int))
            label = f" (id {record['id']!r:.80})" if has_id else ""
            raise UserError(f"{source}, {place}{label}: {error}") from None
        # Predictions are keyed by id, so a repeat would be scored against another's answer.
        if not for_training and question.id in places:
            raise UserError(
                f"{source}: {places[question.id]} and {place} have the same id {question.id!r}; "
                "validation ids must be unique"
            )
        places[question.id] = place
        if fault := _offset_fault(question, for_training):
            misplaced.append(f"{source}, {place} (id {question.id!r}): {fault}")
        questions.append(question)

    if not questions:
        raise UserError(f"{source}: holds no questions")
    if misplaced:
        message = f"{misplaced[0]}; wrong offsets in {len(misplaced)} of {len(questions)} questions"
        if for_training:
            raise UserError(message)
        logger.warning("%s (scores use only the answers' text)", message)
    return questions


class _BadRecord(Exception):
    """A fault in a record. Whoever catches it knows where the record is."""


def _offset_fault(question: Question, for_training: bool) -> str | None:
    for answer in question.answers:
        if answer.is_in_place(question.context) or (answer.start < 0 and not for_training):
            continue
        if answer.start < 0:
            fault = f"training needs an 'answer_start' for the answer {answer.text!r}"
        else:
            found = question.context[answer.start : answer.start + len(answer.text)]
            fault = f"'answer_start' {answer.start} points at {found!r}, not at {answer.text!r}"
        first = question.context.find(answer.text)
        return f"{fault}, which " + (
            f"occurs at {first}" if first >= 0 else "is not in the context"
        )
    return None


def _parse_question(record: Any, place: str, for_training: bool) -> Question:
    question = _text(_field(record, "question"), "question").strip()
    if not question:
        raise _BadRecord("'question' is empty")
    # Offsets count the context's characters, so it stays exactly as it is. Flat files repeat it
    # for every question, and interning keeps one copy.
    context = sys.intern(_text(_field(record, "context"), "context"))
    if for_training and record.get("id") is None:
        identifier = place
    else:
        identifier = _text(_field(record, "id"), "id")
    return Question(identifier, question, context, _parse_answers(record))


def _parse_answers(record: dict[str, Any]) -> tuple[Answer, ...]:
    impossible = record.get("is_impossible")
    if record.get("answers") is None:
        if impossible is True:
            return ()
        raise _BadRecord(f'{_missing(record, "answers")}; an unanswerable one has "answers": []')

    entries = record["answers"]
    if isinstance(entries, dict):
        entries = _answers_from_columns(entries)
    if not isinstance(entries, list):
        raise _BadRecord(f"'answers' must be a list or an object, not {reprlib.repr(entries)}")
    if isinstance(impossible, bool) and impossible == bool(entries):
        state = "is not empty" if entries else "is empty"
        raise _BadRecord(f"'is_impossible' is {str(impossible).lower()}, but 'answers' {state}")
    return tuple(_parse_answer(entry) for entry in entries)


def _answers_from_columns(columns: dict[str, Any]) -> list[dict[str, Any]]:
    """The hub's {"text": [...], "answer_start": [...]} as the official list of answers."""
    texts = _field(columns, "text")
    if not isinstance(texts, list):
        return [columns]
    starts = columns.get("answer_start") or [None] * len(texts)
    if not isinstance(starts, list) or len(starts) != len(texts):
        raise _BadRecord("'text' and 'answer_start' must be lists of the same length")
    return [{"text": text, "answer_start": start} for text, start in zip(texts, starts)]


def _parse_answer(entry: Any) -> Answer:
    text = _text(_field(entry, "text"), "text")
    if not text.strip():
        raise _BadRecord('an answer\'s text is empty; an unanswerable question has "answers": []')
    start = entry.get("answer_start")
    if start is None:
        return Answer(text, -1)
    try:
        # Spreadsheets and data frames turn 12 into "12" or 12.0.
        if float(start).is_integer():
            return Answer(text, int(float(start)))
    except (TypeError, ValueError, OverflowError):
        pass
    raise _BadRecord(f"'answer_start' must be a whole number, not {reprlib.repr(start)}")


def _field(record: Any, name: str) -> Any:
    if not isinstance(record, dict):
        raise _BadRecord(f"expected an object with a '{name}' field, not {reprlib.repr(record)}")
    if record.get(name) is None:
        raise _BadRecord(_missing(record, name))
    return record[name]


def _missing(record: dict[str, Any], name: str) -> str:
    if name in record:
        return f"the '{name}' field is null"
    return f"no '{name}' field among {reprlib.repr(list(record))}"


def _text(value: Any, name: str) -> str:
    if isinstance(value, int) and not isinstance(value, bool):
        return str(value)
    if not isinstance(value, str):
        raise _BadRecord(f"'{name}' must be text, not {reprlib.repr(value)}")
    if len(value) > TEXT_CHARACTERS:
        raise _BadRecord(f"'{name}' is over {TEXT_CHARACTERS:,} characters long")
    try:
        value.encode("utf-8")
    except UnicodeEncodeError as error:  # JSON can escape half an emoji; tokenizers fail on it.
        raise _BadRecord(f"'{name}' has half a surrogate pair at character {error.start}") from None
    return value
