"""Reads questions in SQuAD's layouts, from a file or from the hub."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Iterator

from ipu_lm.core.errors import UserError
from ipu_lm.data.hub import load_split
from ipu_lm.data.json_files import read_json_values
from ipu_lm.data.tables import is_separated, read_table
from ipu_lm.tasks.squad.questions import Question, checked_questions, list_field


def read_questions(path: str | Path, *, for_training: bool) -> list[Question]:
    """Read a file in the official nested layout, or of flat records (JSON lines or an array)."""
    path = Path(path).expanduser()
    return checked_questions(_file_records(path), str(path), for_training)


def read_unanswered(path: str | Path) -> list[Question]:
    """Read the same layouts, or CSV or TSV, for a model to answer. Ids are optional."""
    path = Path(path).expanduser()
    read = _table_records if is_separated(path) else _file_records
    records = ((place, _unanswered(record)) for place, record in read(path))
    # As in training, a record's place stands in for its id, and ids may repeat.
    return checked_questions(records, str(path), for_training=True)


def load_hub_questions(name: str, split: str, *, for_training: bool) -> list[Question]:
    """Read a split of a data set on the hub, in the `datasets` cache or in a local folder."""
    remedy = "To use local files, pass --train_file FILE and --validation_file FILE."
    dataset = load_split(name, split, remedy=remedy)
    records = ((f"row {number}", row) for number, row in enumerate(dataset.to_list(), 1))
    return checked_questions(records, f"{name} ({split})", for_training)


def _file_records(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield each question's place in the file, and its fields as one flat record."""
    values = list(read_json_values(path))
    for line, value in values:
        place = f"line {line}"
        if isinstance(value, dict) and "data" in value and "question" not in value:
            value = list_field(value, "data", f"{path}, {place}")
        if not isinstance(value, list):
            yield from _flatten(value, place, path)
            continue
        prefix = f"{place}, " if len(values) > 1 else ""
        for number, entry in enumerate(value, 1):
            kind = "article" if isinstance(entry, dict) and "paragraphs" in entry else "record"
            yield from _flatten(entry, f"{prefix}{kind} {number}", path)


def _table_records(path: Path) -> Iterator[tuple[str, Any]]:
    columns = [("question",), ("context", "passage")]
    try:
        rows = list(read_table(path, [*columns, ("id",)]))
    except UserError:  # It has no ids. Any other fault comes up again.
        rows = list(read_table(path, columns))
    for place, cells in rows:
        yield place.rpartition(", ")[2], dict(zip(("question", "context", "id"), cells))


def _unanswered(record: Any) -> Any:
    """Answers are ignored, and the context may have the name of its flag."""
    if not isinstance(record, dict):
        return record
    if "passage" in record:
        record = {"context": record["passage"], **record}
    is_whole = {"question", "context"} <= record.keys()
    return {**record, "answers": [], "is_impossible": None} if is_whole else record


def _flatten(entry: Any, place: str, path: Path) -> Iterator[tuple[str, Any]]:
    """Yield the flat records of an article, a paragraph or a single question."""
    if isinstance(entry, dict) and "paragraphs" in entry:
        for number, paragraph in enumerate(list_field(entry, "paragraphs", f"{path}, {place}"), 1):
            yield from _flatten_paragraph(paragraph, f"{place}, paragraph {number}", path)
    elif isinstance(entry, dict) and "qas" in entry:
        yield from _flatten_paragraph(entry, place, path)
    else:
        yield place, entry


def _flatten_paragraph(paragraph: Any, place: str, path: Path) -> Iterator[tuple[str, Any]]:
    for number, record in enumerate(list_field(paragraph, "qas", f"{path}, {place}"), 1):
        if isinstance(record, dict) and "context" in paragraph:
            record = {**record, "context": paragraph["context"]}
        yield f"{place}, question {number}", record
