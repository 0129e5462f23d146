"""Turns the layouts in which questions are published into one flat record for each question.

They are SQuAD's nested one, MRQA's, Label Studio's export, and tables that are flat already.
"""

from __future__ import annotations

import reprlib
from typing import Any, Iterable, Iterator

from ipu_lm.core.errors import UserError
from ipu_lm.data.tables import Column, Record, find_column

ANSWER_NAMES = ("answers", "answer_text", "answer")
NAMES = (
    *("id", "question", "context", "passage", *ANSWER_NAMES, "answer_start", "is_impossible"),
    *("paragraphs", "qas"),
)
_NEEDED_COLUMNS = Column(["question"]), Column(["context", "passage"])


def flat_records(records: Iterable[Record]) -> Iterator[tuple[str, Any]]:
    """Yield each question's position in its file, and its fields."""
    for number, record in enumerate(records):
        if record.header and not number:
            for column in _NEEDED_COLUMNS:
                find_column(record, column)
        if record.fields.keys() != {"header"}:  # MRQA's first line
            position = record.position
            if "paragraphs" in record.fields:
                position = position.replace("record", "article")
            for inner_position, fields in _flatten(record.fields, position, record.source):
                yield inner_position, _with_usual_names(fields)


def lower_keys(value: Any) -> Any:
    return {str(k).lower(): v for k, v in value.items()} if isinstance(value, dict) else value


def missing(record: dict[str, Any], name: str) -> str:
    """Say that a record has no value for a field."""
    if name in record:
        return f"the '{name}' field is null"
    return f"no '{name}' field among {reprlib.repr(list(record))}"


def _flatten(entry: Any, position: str, source: str) -> Iterator[tuple[str, Any]]:
    """Yield the questions of a whole file, an article, a paragraph or a single record."""

    def children(name: str, kind: str) -> Iterator[tuple[str, Any]]:
        if not isinstance(entry[name], list):
            problem = f"'{name}' must be a list, not {reprlib.repr(entry[name])}"
            raise UserError(f"{source}, {position}: {problem}")
        for number, child in enumerate(entry[name], 1):
            yield f"{position}, {kind} {number}", lower_keys(child)

    if not isinstance(entry, dict) or entry.get("question") is not None:
        yield position, entry
    elif "paragraphs" in entry:
        for place, paragraph in children("paragraphs", "paragraph"):
            if isinstance(paragraph, dict) and "qas" not in paragraph:
                raise UserError(f"{source}, {place}: {missing(paragraph, 'qas')}")
            yield from _flatten(paragraph, place, source)
    elif "qas" in entry:
        passage = {name: entry[name] for name in ("context", "passage") if name in entry}
        for place, question in children("qas", "question"):
            yield place, {**question, **passage} if isinstance(question, dict) else question
    elif isinstance(entry.get("data"), list):
        for place, article in children("data", "article"):
            yield from _flatten(article, place, source)
    elif isinstance(entry.get("data"), dict):
        yield position, _from_label_studio(entry)
    else:
        yield position, entry


def _with_usual_names(record: Any) -> Any:
    if not isinstance(record, dict):
        return record
    for usual, other in ("context", "passage"), ("id", "qid"):
        if usual not in record and other in record:
            record = {**record, usual: record[other]}
    return {**record, "answers": _from_mrqa(record)} if "detected_answers" in record else record


def _from_mrqa(record: dict[str, Any]) -> Any:
    """Return an MRQA record's answers: its spans, and then the other accepted texts.

    MRQA's spans include their last character.
    """
    try:
        placed = []
        for answer in record["detected_answers"]:
            for first, last in answer["char_spans"][:1]:
                spanned = record["context"][int(first) : last + 1].strip()
                stated = answer.get("text", spanned)
                # A span that misses its text is then repaired or reported, as any wrong offset is.
                text = spanned if _letters(spanned) == _letters(stated) else stated
                placed.append({"text": text, "answer_start": first})
        texts = [each["text"] for each in placed]
        return placed + [text for text in record.get("answers") or () if text not in texts]
    except (KeyError, TypeError, ValueError, AttributeError):
        return record.get("answers")  # They are then found by their text.


def _letters(text: str) -> str:
    """A text without the case, blanks and punctuation in which MRQA's spans may differ from it."""
    return "".join(filter(str.isalnum, text.casefold()))


def _from_label_studio(task: dict[str, Any]) -> dict[str, Any]:
    """Convert a Label Studio task into a flat record.

    An annotation with no span means "unanswerable". With no annotation, `answers` is missing.
    """
    data = lower_keys(task["data"])
    record = {"id": task.get("id"), "context": data.get("passage", data.get("text")), **data}
    try:
        done = [each["result"] for each in task["annotations"] if not each.get("was_cancelled")]
        spans = [result["value"] for results in done for result in results]
        answers = [{"text": s["text"], "answer_start": s["start"]} for s in spans if "start" in s]
    except (KeyError, TypeError, AttributeError):
        return record
    is_typed = spans and not answers  # into a text box, and not marked in the passage
    return {**record, "answers": answers} if done and not is_typed else record
