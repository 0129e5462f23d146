"""Reads labelled texts from a table, the hub or the aclImdb archive, and holds some of them out."""

from __future__ import annotations

import hashlib
import re
import tarfile
from pathlib import Path
from typing import IO, Any, Iterable, Iterator, NamedTuple, Sequence

from ipu_lm.core import limits
from ipu_lm.core.errors import UserError
from ipu_lm.data.files import (
    check_file_size,
    decode_lines,
    reading,
    reading_archive,
)
from ipu_lm.data.tables import Column, as_text, dataset_records, read_records, select
from ipu_lm.interop.hub import load_split

_TEXT_NAMES = ("text", "review", "sentence", "text_a")
_LABEL_NAMES = ("label", "sentiment", "polarity", "class", "target")
_SYNONYMS = {"neg": "negative", "pos": "positive"}

# Names that start with a dot are macOS's notes on the real files.
_REVIEW = re.compile(r"(?:^|/)(train|test)/(pos|neg)/([^./][^/]*\.txt)$", re.IGNORECASE)


class Review(NamedTuple):
    """A text and the number of its class."""

    text: str
    label: int


class Labels:
    """The classes. A label is a class's name in any case, or its number from 0."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = tuple(names)
        self._numbers = {_spelling(name): number for number, name in enumerate(names)}
        if len(names) < 2 or len(self._numbers) < len(names):
            raise UserError(f"--labels needs two or more different names, not {' '.join(names)}")
        # With classes called 1 and 2, a 1 can only be the name.
        if not any(name.lstrip("-").isdigit() for name in self._numbers):
            self._numbers.update({str(number): number for number in range(len(names))})
        if list(self._numbers)[:3] == ["negative", "positive", "0"]:
            self._numbers.update({"false": 0, "true": 1})

    def number(self, label: Any, place: str) -> int:
        # A data set's own names for its numbers hold, if they are the names of our classes.
        names = getattr(label, "names", ())
        if set(map(_spelling, names)) == set(map(_spelling, self.names)) and label >= 0:
            label = names[label]
        spelling = _spelling(str(label))
        if spelling not in self._numbers:
            raise UserError(
                f"{place}: the label {str(label)[:40]!r} is not one of {', '.join(self._numbers)}; "
                "--labels names other classes"
            )
        return self._numbers[spelling]

    def contradicts(self, names: Sequence[str]) -> bool:
        """Whether these are more or fewer classes, or give one of ours another number."""
        numbers = (self._numbers.get(_spelling(name), own) for own, name in enumerate(names))
        return list(numbers) != list(range(len(self.names)))


def read_reviews(
    path: str | Path,
    labels: Labels,
    text_column: str | None = None,
    label_column: str | None = None,
) -> list[Review]:
    columns = _columns(text_column, label_column)
    records = read_records(path, [name for column in columns for name in column.names])
    return _reviews(select(records, columns), labels, str(path))


def load_hub_reviews(
    name: str,
    split: str,
    labels: Labels,
    text_column: str | None = None,
    label_column: str | None = None,
) -> list[Review]:
    remedy = "Give --aclimdb_path, or --train_file and --validation_file, or try --config demo."
    data = load_split(name, split, remedy=remedy)
    records = select(dataset_records(data, f"{name}, {split}"), _columns(text_column, label_column))
    return _reviews(records, labels, f"{name}, {split}")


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
        raise UserError(f"{path}: there are no reviews in {split}/{kind}/*.txt")
    return [review for _, _, review in sorted(found)]


def read_texts(path: str | Path, text_column: str | None = None) -> list[str]:
    """The text column of a table, or each line of any other file that isn't blank."""
    columns = _columns(text_column, None)
    names = [name for column in columns for name in column.names]
    records = select(read_records(path, names, None if text_column else "text"), columns[:1])
    return [checked_text(text, place) for place, (text,) in records]


def hold_out(reviews: Sequence[Review], share: float) -> tuple[list[Review], list[Review]]:
    """The reviews to train on, and the rest. A text's hash decides, so copies stay together."""
    texts = sorted({r.text for r in reviews}, key=lambda t: hashlib.sha256(t.encode()).digest())
    held = set(texts[: max(1, round(share * len(texts)))] if share else ())
    if len(held) == len(texts):
        raise UserError(
            f"--held_out {share} leaves none of the {len(reviews)} reviews to train on; lower it"
        )
    return [r for r in reviews if r.text not in held], [r for r in reviews if r.text in held]


def checked_text(value: Any, place: str) -> str:
    return as_text(value, place).strip()


def _columns(text: str | None, label: str | None) -> list[Column]:
    return [
        Column([text] if text else _TEXT_NAMES, "--text_column names the right one"),
        Column([label] if label else _LABEL_NAMES, "--label_column names the right one"),
    ]


def _reviews(records: Iterable[tuple[str, list[Any]]], labels: Labels, name: str) -> list[Review]:
    reviews = [
        Review(checked_text(text, place), labels.number(label, place))
        for place, (text, label) in records
    ]
    if not any(review.text for review in reviews):
        raise UserError(f"{name}: there are no reviews in it, or only empty ones")
    return reviews


def _spelling(label: str) -> str:
    word = re.sub(r"^\+?(-?[0-9]+)([.,]0+)?$", r"\1", label.strip().casefold())
    return _SYNONYMS.get(word, word)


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
