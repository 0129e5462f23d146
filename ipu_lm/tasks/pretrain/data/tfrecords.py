"""Reads the masked examples in BERT's and ALBERT's TFRecords, and in Graphcore's packed ones."""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import Iterator, Mapping

import numpy as np

from ipu_lm.core.errors import UserError
from ipu_lm.data.files import open_bytes
from ipu_lm.tasks.pretrain.data.example import Example
from ipu_lm.tasks.pretrain.data.records import Cursor, Limits, Record
from ipu_lm.tasks.pretrain.data.tfrecord_format import parse_features, read_record

_WHOLE = ("_ids", "_mask", "_positions", "_labels")  # though they may be stored as floats

Features = Mapping[str, np.ndarray]


def read_tfrecords(path: Path, start: Cursor, limits: Limits) -> Iterator[Record]:
    with open_bytes(path) as file:
        file.seek(start.offset)
        for number in itertools.count(start.number + 1):
            if not file.peek(1):
                return
            place = f"{path}, record {number}"
            record = read_record(file, place)
            features = parse_features(record, place)
            _check_whole(features, place)
            convert = _unpack if "packed_input_ids" in features else _convert
            yield Record(convert(features, limits, place), len(record), Cursor(file.tell(), number))


def _check_whole(features: Features, place: str) -> None:
    for name, values in features.items():
        if name.endswith(_WHOLE) and not ((values == values.round()) & (abs(values) < 2**31)).all():
            raise UserError(f"{place}: '{name}' must hold whole numbers of 32 bits")


def _convert(features: Features, limits: Limits, place: str) -> list[Example]:
    ids, visible, types = _columns(features, place, "", "input_ids", "input_mask", "segment_ids")
    positions, masked_ids, weights = _columns(
        features, place, "masked_lm_", "positions", "ids", "weights"
    )
    example = limits.stored_example(
        place,
        ids=ids,
        types=types,
        visible=visible,
        masked_positions=positions,
        masked_ids=masked_ids,
        weights=weights,
        label=next(iter(features.get("next_sentence_labels", ())), None),
    )
    return [example]


def _unpack(features: Features, limits: Limits, place: str) -> list[Example]:
    """The masks hold each token's sequence, from 1. [CLS] and labels are stored from the end."""
    ids, owners, types, order = _columns(
        features, place, "packed_", "input_ids", "input_mask", "segment_ids", "position_ids"
    )
    positions, masked_ids, masked_owners = _columns(
        features, place, "packed_masked_lm_", "positions", "ids", "mask"
    )
    labels = features.get("packed_next_sentence_labels", np.zeros(0))
    examples = []
    for sequence in np.unique(owners[owners > 0]).astype(int):
        tokens = np.flatnonzero(owners == sequence)
        tokens = tokens[np.argsort(order[tokens], kind="stable")]
        masked = masked_owners == sequence
        is_at = positions[masked, None] == tokens
        if not is_at.any(axis=1).all():
            raise UserError(f"{place}: a masked position of sequence {sequence} lies outside it")
        example = limits.stored_example(
            f"{place}, sequence {sequence}",
            ids=ids[tokens],
            types=types[tokens],
            visible=np.ones(len(tokens), bool),
            masked_positions=is_at.argmax(axis=1),
            masked_ids=masked_ids[masked],
            weights=np.ones(len(is_at)),
            label=labels[-sequence] if sequence <= len(labels) else None,
        )
        examples.append(example)
    if not examples:
        raise UserError(f"{place}: packed_input_mask marks no sequence")
    return examples


def _columns(features: Features, place: str, prefix: str, *names: str) -> list[np.ndarray]:
    """Features that must be equally long."""
    names = tuple(prefix + name for name in names)
    for name in names:
        if not len(features.get(name, ())):
            raise UserError(f"{place}: no numbers called '{name}' among {sorted(features)}")
    if len({len(features[name]) for name in names}) > 1:
        raise UserError(f"{place}: {', '.join(names)} differ in length")
    return [features[name] for name in names]
