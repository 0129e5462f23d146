"""A classifier's classes: reading labels, finding the classes in data, and scoring each class."""

from __future__ import annotations

import difflib
import math
import re
import unicodedata
from collections import Counter
from contextlib import suppress
from functools import lru_cache
from statistics import fmean
from typing import Any, Iterable, Sequence

from ipu_lm.core.console import logger
from ipu_lm.core.errors import UserError
from ipu_lm.data.tables import as_nested, as_text

_SYNONYMS = {"neg": "negative", "pos": "positive"}
_WHOLE_NUMBER = re.compile(r"^\+?(-?[0-9]+)([.,]0+)?$")
_DIGITS = re.compile(r"[0-9]+")
# Past both, the column more likely holds ids, texts or measurements than classes.
_MOST_CLASSES, _MOST_CLASSES_PER_TEXT = 20, 0.5
_RARE_SHARE = 0.1  # of the average class
_NEARLY_EQUAL = 0.85


class Labels:
    """The classes. A label is a class's name in any case or, if `numbered`, its number from 0."""

    def __init__(self, names: Sequence[str], numbered: bool = True) -> None:
        self.names = tuple(names)
        self._numbers = {_spelling(name): number for number, name in enumerate(names)}
        self._spellings = _spellings(self.names)
        if len(names) < 2 or len(self._numbers) < len(names):
            raise UserError(f"--labels needs two or more different names, not {' '.join(names)}")
        # With classes called 1 and 2, a 1 can only be the name.
        if numbered and not any(name.lstrip("-").isdigit() for name in self._numbers):
            self._numbers.update({str(number): number for number in range(len(names))})
        if list(self._numbers)[:3] == ["negative", "positive", "0"]:
            self._numbers.update({"false": 0, "true": 1})

    def number(self, label: Any, place: str) -> int:
        written = self._written(label, place)
        if (number := self._numbers.get(_spelling(written))) is None:
            raise UserError(
                f"{place}: the label {written[:40]!r} is not one of "
                f"{', '.join(self._numbers)[:300]}; --labels names other classes"
            )
        return number

    def accepts(self, labels: Iterable[tuple[str, Any]]) -> bool:
        """Whether each of these labels, given with its place, is one of the classes."""
        written = {self._written(label, place) for place, label in labels}
        return set(map(_spelling, written)) <= self._numbers.keys()

    def contradicts(self, names: Sequence[str]) -> bool:
        """Whether `names` has another number of classes, or numbers one of ours differently."""
        numbers = (self._numbers.get(_spelling(name), own) for own, name in enumerate(names))
        return list(numbers) != list(range(len(self.names)))

    def _written(self, label: Any, place: str) -> str:
        # A data set's own names for its numbers hold, if they are the names of our classes.
        names = getattr(label, "names", ())
        if names and 0 <= label < len(names) and _spellings(names) == self._spellings:
            return names[label]
        return _one_label(label, place)


def find_classes(labels: Sequence[tuple[str, Any]], source: str) -> Labels:
    """The classes of these labels, each with its place: in the data set's order, or sorted."""
    if stored := getattr(labels[0][1], "names", None):
        return Labels(stored)
    counts: Counter[str] = Counter()
    for place, label in labels:
        if not (written := _WHOLE_NUMBER.sub(r"\1", _one_label(label, place))):
            raise UserError(f"{place}: the label is empty")
        counts[written] += 1
    by_spelling: dict[str, str] = {}
    for written, _ in counts.most_common():
        by_spelling.setdefault(_spelling(written), written)
    names = sorted(by_spelling.values(), key=_order)
    if len(names) < 2:
        raise UserError(
            f"{source}: every label is {names[0][:40]!r}; a classifier needs two or more"
        )
    if len(names) > max(_MOST_CLASSES, _MOST_CLASSES_PER_TEXT * len(labels)):
        raise UserError(
            f"{source}: {len(labels)} texts have {len(names)} different labels, such as "
            f"{names[0][:40]!r}; check --label_column, or list the classes with --labels"
        )
    # The order is ours, so a number in another file cannot be taken to mean one of them.
    found = Labels(names, numbered=False)
    _warn_of_typos(names, Counter(found.number(label, place) for place, label in labels), source)
    return found


def class_scores(
    names: Sequence[str], right: Sequence[int], predicted: Sequence[int]
) -> dict[str, float]:
    """Accuracy, macro-F1 and the scores of each class that occurs or is predicted, from 0 to 1."""
    true, guessed = Counter(right), Counter(predicted)
    found = Counter(one for one, other in zip(right, predicted) if one == other)
    f1 = {number: 2 * found[number] / count for number, count in (true + guessed).items()}
    scores = {"accuracy": sum(found.values()) / len(right), "macro_f1": fmean(f1.values())}
    for number in sorted(f1):
        scores[f"precision/{names[number]}"] = found[number] / max(guessed[number], 1)
        scores[f"recall/{names[number]}"] = found[number] / max(true[number], 1)
        scores[f"f1/{names[number]}"] = f1[number]
    return scores


def _one_label(value: Any, place: str) -> str:
    """The label as text. Labelling tools export it as a list of one."""
    if isinstance(value, str) and value.startswith("["):
        with suppress(UserError):
            value = as_nested(value, place)
    if isinstance(value, list) and len(value) == 1:
        (value,) = value
    if isinstance(value, (list, dict)):
        raise UserError(f"{place}: expected one label for each text, not {str(value)[:60]}")
    return as_text(value, place).strip()


def _spelling(label: str) -> str:
    word = _WHOLE_NUMBER.sub(r"\1", unicodedata.normalize("NFKC", label).strip().casefold())
    return _SYNONYMS.get(word, word)


@lru_cache(maxsize=8)
def _spellings(names: tuple[str, ...]) -> frozenset[str]:
    return frozenset(map(_spelling, names))


def _order(name: str) -> tuple[float, str]:
    """Return a class's sort key: numbers come first, by value, and then other names."""
    is_number = re.fullmatch(r"-?[0-9]{1,15}(\.[0-9]+)?", name)
    return float(name) if is_number else math.inf, _spelling(name)


def _warn_of_typos(names: Sequence[str], counts: Counter[int], source: str) -> None:
    average = sum(counts.values()) / len(names)
    rare = [
        f"{name} ({counts[number]})"
        for number, name in enumerate(names)
        if counts[number] < _RARE_SHARE * average or (counts[number] == 1 and average >= 3)
    ]
    if rare:
        logger.warning(f"{source}: rare classes, which may be typos: {', '.join(rare[:20])}")
    others = [name for name in names if _order(name)[0] == math.inf]
    if 0 < len(others) < len(names):
        logger.warning(f"{source}: classes that are not numbers, as the rest are: {others[:20]}")
    # Names that differ only in their numbers are meant to.
    words = list({_DIGITS.sub("", _spelling(name)): name for name in names}.items())
    alike = [
        f"{name} and {other}"
        for index, (word, name) in enumerate(words)
        for other_word, other in words[:index]
        if abs(len(word) - len(other_word)) < 2
        and difflib.get_close_matches(word, [other_word], cutoff=_NEARLY_EQUAL)
    ]
    if alike:
        logger.warning(
            f"{source}: nearly equal classes, which may be typos: {'; '.join(alike[:20])}"
        )
