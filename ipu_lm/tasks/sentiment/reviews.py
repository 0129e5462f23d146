"""Reads labelled texts from a table, the hub or the aclImdb archive, and holds some of them out."""

from __future__ import annotations

import hashlib
import re
import tarfile
from pathlib import Path
from typing import IO, Any, Iterable, Iterator, NamedTuple, Sequence, Tuple, Union

from ipu_lm.core import limits
from ipu_lm.core.console import logger
from ipu_lm.core.errors import UserError
from ipu_lm.data.files import (
    check_file_size,
    decode_lines,
    reading,
    reading_archive,
)
from ipu_lm.data.separated import plain
from ipu_lm.data.tables import (
    Column,
    Record,
    as_text,
    check_distinct,
    dataset_records,
    find_column,
    read_records,
)
from ipu_lm.interop.hub import load_split
from ipu_lm.tasks.sentiment.labels import Labels

Text = Union[str, Tuple[str, str]]  # one text, or a pair

_TEXT_NAMES = ("text", "review", "sentence", "text_a")
_LABEL_NAMES = ("label", "sentiment", "polarity", "class", "target")
_PAIR_NAMES = (
    ("text", "text_pair"),
    ("text_a", "text_b"),
    ("text1", "text2"),
    ("sentence1", "sentence2"),
    ("sentence_a", "sentence_b"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
)
_BY_NUMBER = (
    "In a file with no header, give the columns' numbers, as in --text_column 1 --label_column 2"
)

# Names that start with a dot are macOS's notes on the real files.
_REVIEW = re.compile(r"(?:^|/)(train|test)/(pos|neg)/([^./][^/]*\.txt)$", re.IGNORECASE)


class Review(NamedTuple):
    """A text or a pair of texts, and the number of its class."""

    text: Text
    label: int


class Columns(NamedTuple):
    """The columns that the user has named. Any others are found by their usual names."""

    text: str | None = None
    label: str | None = None
    text_pair: str | None = None


class Table(NamedTuple):
    """Texts, and the place and value of each one's label, before the classes are known."""

    source: str
    texts: list[Text]
    labels: list[tuple[str, Any]]

    def reviews(self, classes: Labels) -> list[Review]:
        numbers = (classes.number(label, place) for place, label in self.labels)
        return list(map(Review, self.texts, numbers))


def read_labelled(path: str | Path, columns: Columns) -> Table:
    return _labelled(read_records(path, _names(columns)), columns, str(path))


def load_hub_labelled(name: str, split: str, columns: Columns) -> Table:
    remedy = "Give --aclimdb_path, or --train_file and --validation_file, or try --config demo."
    source = f"{name}, {split}"
    return _labelled(
        dataset_records(load_split(name, split, remedy=remedy), source), columns, source
    )


def read_aclimdb(path: str | Path, split: str, labels: Labels) -> list[Review]:
    """The reviews of `train` or `test`, in the same order from a folder as from an archive."""
    path, found = Path(path), []
    with reading_archive(path):
        for match, file in (_in_folder if path.is_dir() else _in_archive)(path, split):
            place = f"{path}: {match.string}"
            lines = decode_lines(file, place, most_bytes=limits.TEXT_CHARACTERS)
            text = "\n".join(line.text for line in lines).strip()
            found.append((match[2].lower(), match[3], Review(text, labels.number(match[2], place))))
    for kind in sorted({"pos", "neg"} - {kind for kind, _, _ in found}):
        raise UserError(f"{path}: there are no texts in {split}/{kind}/*.txt")
    return [review for _, _, review in sorted(found)]


def read_texts(path: str | Path, columns: Columns = Columns()) -> list[Text]:  # noqa: B008
    """The texts of a table, or each line of any other file that isn't blank."""
    unread = set(_LABEL_NAMES) - {plain(name) for name in columns if name}
    records = read_records(path, _names(columns), None if columns.text else "text", unread)
    texts = _table(records, columns, str(path), has_labels=False).texts
    if texts and not columns.text and all(isinstance(t, str) and "\t" in t for t in texts):
        logger.warning(f"{path}: every text holds a tab. If it divides columns, give --text_column")
    return texts


def hold_out(reviews: Sequence[Review], share: float) -> tuple[list[Review], list[Review]]:
    """The reviews to train on, and the rest. A text's hash decides, so copies stay together."""
    texts = sorted(
        {r.text for r in reviews},
        key=lambda t: hashlib.sha256("\0".join(parts(t)).encode()).digest(),
    )
    held = set(texts[: max(1, round(share * len(texts)))] if share else ())
    if len(held) == len(texts):
        raise UserError(
            f"--held_out {share} leaves none of the {len(reviews)} texts to train on; lower it"
        )
    return [r for r in reviews if r.text not in held], [r for r in reviews if r.text in held]


def checked_text(value: Any, place: str) -> Text:
    """A text, or a tuple of two, as a caller gave it."""
    if isinstance(value, tuple) and len(value) == 2:
        return as_text(value[0], place).strip(), as_text(value[1], place).strip()
    return as_text(value, place).strip()


def parts(text: Text) -> tuple[str, ...]:
    return (text,) if isinstance(text, str) else text


def fit_to_model(texts: Sequence[Text], pairs: bool | None, source: str) -> Sequence[Text]:
    """Refuse single texts for a model of pairs, and drop second texts for a model of singles."""
    given = {not isinstance(text, str) for text in texts}
    if pairs and False in given:
        raise UserError(
            f"{source}: the model is for pairs of texts, but the second text is missing"
        )
    if pairs is False and True in given:
        logger.warning(f"{source}: the model is for single texts, so each second text is left out")
        return [parts(text)[0] for text in texts]
    return texts


def _names(columns: Columns) -> list[str]:
    usual = *_TEXT_NAMES, *_LABEL_NAMES, *(name for pair in _PAIR_NAMES for name in pair)
    return [*usual, *filter(None, columns)]


def _labelled(records: Iterable[Record], columns: Columns, source: str) -> Table:
    table = _table(records, columns, source, has_labels=True)
    if not any(any(parts(text)) for text in table.texts):
        raise UserError(f"{source}: there are no texts in it, or only empty ones")
    return table


def _table(records: Iterable[Record], columns: Columns, source: str, has_labels: bool) -> Table:
    firsts, seconds, labels, present = [], [], [], None
    unused: set[str] = set()
    for record in records:
        if tuple(record.fields) != present:
            present = tuple(record.fields)
            first, second, label = _keys(record, columns, has_labels)
            paired = (b for a, b in _PAIR_NAMES if b in present and (a in present or b != first))
            unused.update(name for name in paired if not second and name != label)
        place, fields = record.place, record.fields
        firsts.append(as_text(fields[first], place).strip())
        seconds.append(as_text(fields[second], place).strip() if second else "")
        labels.append((place, fields[label] if label else None))
    if unused:
        logger.warning(
            f"{source}: each text is classified alone. For pairs, as with {min(unused)}, give "
            "--text_column and --text_pair_column"
        )
    return Table(source, [*zip(firsts, seconds)] if any(seconds) else [*firsts], labels)


def _keys(record: Record, columns: Columns, has_labels: bool) -> tuple[str, str | None, str | None]:
    """Find the column keys of the text, of any second text, and of the label."""

    def find(name: str | None, usual: Sequence[str], flag: str) -> str:
        remedy = f"--{flag}_column names the right one"
        if record.header:
            remedy += f". {_BY_NUMBER if has_labels else _BY_NUMBER.rpartition(' --')[0]}"
        return str(find_column(record, Column([name] if name else usual, remedy)))

    first, second = columns.text, columns.text_pair
    if not (first or second):
        pairs = _PAIR_NAMES[:1] if "text" in record.fields else _PAIR_NAMES
        first, second = next((p for p in pairs if set(p) <= record.fields.keys()), (None, None))
    first, second = find(first, _TEXT_NAMES, "text"), second and find(second, (), "text_pair")
    label = find(columns.label, _LABEL_NAMES, "label") if has_labels else None
    flags = {"--text_column": first, "--text_pair_column": second, "--label_column": label}
    check_distinct(record, flags)
    return first, second, label


def _match(name: str, split: str) -> re.Match[str] | None:
    match = _REVIEW.search(name)
    return match if match and match[1].lower() == split else None


def _in_folder(folder: Path, split: str) -> Iterator[tuple[re.Match[str], IO[bytes]]]:
    root = folder / "aclImdb" if (folder / "aclImdb").is_dir() else folder
    for path in root.glob("*/*/*"):
        if match := _match(path.relative_to(folder).as_posix(), split):
            with reading(path), path.open("rb") as file:
                yield match, file


def _in_archive(path: Path, split: str) -> Iterator[tuple[re.Match[str], IO[bytes]]]:
    check_file_size(path, limits.DATA_BYTES)
    if not tarfile.is_tarfile(path):
        raise UserError(f"{path}: expected the aclImdb folder, or a tar.gz of it")
    with tarfile.open(path) as archive:
        for member in archive:
            limits.check_size(member.offset_data + member.size, path, limits.DATA_BYTES)
            match = _match(member.name, split)
            if match and member.isfile() and (file := archive.extractfile(member)):
                yield match, file
