"""Reads Senta's lines of token ids: `token_ids;sent_ids;pos_ids;seg_labels;label`."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Iterator

import numpy as np

from ipu_lm.core.errors import UserError
from ipu_lm.data.lines import corpus_lines
from ipu_lm.tasks.pretrain.data.records import (
    INSIDE,
    SPECIAL,
    START,
    Cursor,
    Limits,
    Record,
    Unmasked,
    check_range,
)

# Other separators match too, so that such a file is refused rather than read as prose.
SENTA_LINE = re.compile(r'([-\d "]+[;,\t]){3}.*')


def read_senta(path: Path, start: Cursor, limits: Limits, has_units: bool) -> Iterator[Record]:
    for line in corpus_lines(path, start.offset, start.number):
        if line.text:
            sequence = _parse(line.text, f"{path}, line {line.number}", limits, has_units)
            items = [] if sequence is None else [sequence]
            yield Record(items, len(line.text), Cursor(line.end, line.number))


def _parse(text: str, place: str, limits: Limits, has_units: bool) -> Unmasked | None:
    """None for a line that is too long."""
    fields = text.split(";")
    if len(fields) not in ((5, 7) if has_units else (4,)):
        expected = "5 or 7 (4 with --hack_old_data)" if has_units else "4 with --hack_old_data"
        raise UserError(f"{place}: has {len(fields)} fields between semicolons, not {expected}")
    try:
        columns = [np.array(field.split(), np.int64) for field in fields[: 3 + has_units]]
        label = int(fields[-1])
    except (ValueError, OverflowError) as error:
        raise UserError(f"{place}: expected whole numbers ({str(error)[:80]})") from None
    lengths = [len(column) for column in columns]
    if len(set(lengths)) > 1 or not lengths[0]:
        raise UserError(
            f"{place}: each field needs a number for each token, but they have {lengths}"
        )
    if lengths[0] > limits.length:
        return None

    ids, types, positions = columns[:3]
    units = columns[3] if has_units else np.full(len(ids), START)
    if units.min() < SPECIAL or units.max() > INSIDE:
        raise UserError(f"{place}: seg_labels must be -1, 0 or 1")
    units[0] = units[ids == limits.vocabulary.special_id("sep")] = SPECIAL
    units[1:][(units[:-1] == SPECIAL) & (units[1:] == INSIDE)] = START
    # RoBERTa's positions may be stored from 2. The model adds that offset itself.
    positions = positions - positions[0]
    return Unmasked(
        limits.ids(ids, place),
        limits.types(types, place),
        check_range(positions, limits.length, f"{place}: position", "--sequence_length"),
        units.astype(np.int8),
        limits.label(label, place),
        place=place,
    )
