"""Reads the aclImdb reviews from their folder, or from its tar archive without extracting it."""

from __future__ import annotations

import re
import tarfile
from pathlib import Path
from typing import IO, Iterator

from ipu_lm.core import limits
from ipu_lm.core.errors import UserError
from ipu_lm.data.files import check_file_size, reading, reading_archive
from ipu_lm.data.lines import decode_lines
from ipu_lm.tasks.sentiment.reviews import Labels, Review

# Names that start with a dot are macOS's notes on the real files.
_REVIEW = re.compile(r"(?:^|/)(train|test)/(pos|neg)/([^./][^/]*\.txt)$", re.IGNORECASE)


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
