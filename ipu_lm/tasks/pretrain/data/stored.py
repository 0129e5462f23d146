"""Reads data that is stored as token ids: TFRecords, Hetu's shards and Senta's lines."""

from __future__ import annotations

import itertools
import re
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, Iterator, Mapping

import numpy as np
from google.protobuf import descriptor_pb2, message, message_factory, text_format

from ipu_lm.core.errors import UserError
from ipu_lm.core.limits import TFRECORD_BYTES
from ipu_lm.data.files import corpus_lines, open_bytes
from ipu_lm.tasks.pretrain.data.records import (
    INSIDE,
    SPECIAL,
    START,
    Cursor,
    Example,
    Limits,
    Record,
    Unmasked,
    check_range,
)

# A record is its length, the length's checksum, the data and the data's checksum.
_LENGTH_BYTES, _CHECKSUM_BYTES = 8, 4
_CHECKSUM_OFFSET = 0xA282EAD8

# The numeric part of tf.train.Example. Protobuf passes over the rest.
_SCHEMA = """
name: "ipu_lm/example.proto" package: "ipu_lm" syntax: "proto3"
message_type { name: "Example" field { name: "features" number: 1 type_name: "Features" } }
message_type {
  name: "Features" field { name: "entries" number: 1 type_name: "Entry" label: LABEL_REPEATED }
}
message_type {
  name: "Entry"
  field { name: "name" number: 1 type: TYPE_STRING }
  field { name: "feature" number: 2 type_name: "Feature" }
}
message_type {
  name: "Feature"
  field { name: "floats" number: 2 type_name: "Floats" }
  field { name: "ints" number: 3 type_name: "Ints" }
}
message_type {
  name: "Floats" field { name: "values" number: 1 type: TYPE_FLOAT label: LABEL_REPEATED }
}
message_type {
  name: "Ints" field { name: "values" number: 1 type: TYPE_INT64 label: LABEL_REPEATED }
}
"""

_WHOLE = ("_ids", "_mask", "_positions", "_labels")  # though they may be stored as floats

Features = Mapping[str, np.ndarray]

NPY_MAGIC = b"\x93NUMPY"

_HETU_FIRST = "input_ids"
_HETU_OTHERS = ("token_type_ids", "attention_mask", "masked_lm_labels", "next_sentence_label")
_HETU_UNMASKED = -1

# Other separators match too, so that such a file is refused rather than read as prose.
SENTA_LINE = re.compile(r'([-\d "]+[;,\t]){3}.*')


def is_tfrecord(start: bytes) -> bool:
    """Whether a file starts with a record's length: a small number, so its last bytes are 0."""
    return start[4:_LENGTH_BYTES] == bytes(4)


def read_tfrecords(path: Path, start: Cursor, limits: Limits) -> Iterator[Record]:
    """Read BERT's, ALBERT's or Graphcore's packed masked examples, without TensorFlow."""
    with open_bytes(path) as file:
        file.seek(start.offset)
        for number in itertools.count(start.number + 1):
            if not file.peek(1):
                return
            place = f"{path}, record {number}"
            record = _read_record(file, place)
            features = _parse_features(record, place)
            convert = _packed_examples if "packed_input_ids" in features else _single_example
            yield Record(convert(features, limits, place), len(record), Cursor(file.tell(), number))


def _read_record(file: IO[bytes], place: str) -> bytes:
    size = int.from_bytes(_read_checked(file, _LENGTH_BYTES, place), "little")
    if size > TFRECORD_BYTES:
        raise UserError(f"{place}: larger than {TFRECORD_BYTES:,} bytes")
    return _read_checked(file, size, place)


def _parse_features(record: bytes, place: str) -> dict[str, np.ndarray]:
    try:
        entries = _example_class().FromString(record).features.entries
    except message.DecodeError:
        raise UserError(f"{place}: not a tf.train.Example") from None
    features = {
        entry.name: np.array(list(entry.feature.floats.values or entry.feature.ints.values))
        for entry in entries
    }
    for name, values in features.items():
        if name.endswith(_WHOLE) and not ((values == values.round()) & (abs(values) < 2**31)).all():
            raise UserError(f"{place}: '{name}' must hold whole numbers of 32 bits")
    return features


def _read_checked(file: IO[bytes], count: int, place: str) -> bytes:
    import google_crc32c  # Not at the top: on Python 3.8 it loads the slow pkg_resources.

    data, stored = file.read(count), file.read(_CHECKSUM_BYTES)
    if len(stored) < _CHECKSUM_BYTES:
        raise UserError(f"{place}: the file ends in the middle of this record")
    crc = google_crc32c.value(data)
    if ((crc >> 15 | crc << 17) + _CHECKSUM_OFFSET) % 2**32 != int.from_bytes(stored, "little"):
        raise UserError(f"{place}: the record is corrupt (its checksum is wrong)")
    return data


@lru_cache(maxsize=None)
def _example_class() -> Any:
    schema = text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto())
    return message_factory.GetMessages([schema])["ipu_lm.Example"]


def _single_example(features: Features, limits: Limits, place: str) -> list[Example]:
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


def _packed_examples(features: Features, limits: Limits, place: str) -> list[Example]:
    """Unpack a record. Masks number its sequences; [CLS] and labels are stored from the end."""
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


def hetu_shard_of(path: Path) -> Path:
    """Return the input_ids file that stands for a file's shard, or else the file itself."""
    for name in _HETU_OTHERS:
        if path.suffix == ".npy" and path.name.startswith(name):
            return path.with_name(_HETU_FIRST + path.name[len(name) :])
    return path


def read_hetu(path: Path, start: Cursor, limits: Limits) -> Iterator[Record]:
    """Read the masked examples of a shard: five .npy files that share a suffix."""
    if not path.name.startswith(_HETU_FIRST):
        raise UserError(f"{path}: Hetu's shards have names such as {_HETU_FIRST}_0_199.npy")
    ids = _open_npy(path)
    if ids.ndim != 2 or not ids.shape[1]:
        raise UserError(f"{path}: has shape {ids.shape}, not [examples, tokens]")
    others = []
    for name, shape in zip(_HETU_OTHERS, [ids.shape] * 3 + [ids.shape[:1]]):
        other = path.with_name(name + path.name[len(_HETU_FIRST) :])
        others.append(_open_npy(other))
        if others[-1].shape not in (shape, (*shape, 1)):
            raise UserError(f"{other}: has shape {others[-1].shape}, not {shape}")

    for row in range(start.offset, len(ids)):
        types, visible, targets, label = (np.ravel(array[row]) for array in others)
        positions = np.flatnonzero(targets != _HETU_UNMASKED)
        example = limits.stored_example(
            f"{path}, row {row + 1}",
            ids=ids[row],
            types=types,
            visible=visible,
            masked_positions=positions,
            masked_ids=targets[positions],
            weights=np.ones(len(positions)),
            label=label[0],
        )
        yield Record([example], ids[row].nbytes, Cursor(row + 1, row + 1))


def _open_npy(path: Path) -> np.ndarray:
    try:
        # Unlike np.load, this never considers a pickle.
        array = np.lib.format.open_memmap(path, mode="r")
    except OSError as error:
        raise UserError(f"{path}: cannot read the file ({error.strerror})") from None
    except Exception as error:  # A damaged header fails in NumPy's parser or in Python's.
        raise UserError(f"{path}: not a whole .npy array of numbers ({error})") from None
    if array.dtype.kind not in "iub":
        raise UserError(f"{path}: holds {array.dtype}, not integers")
    return np.asarray(array)


def read_senta(path: Path, start: Cursor, limits: Limits, has_units: bool) -> Iterator[Record]:
    """Read lines of `token_ids;sent_ids;pos_ids;seg_labels;label`."""
    for line in corpus_lines(path, start.offset, start.number):
        if line.text:
            sequence = _parse_senta(line.text, f"{path}, line {line.number}", limits, has_units)
            items = [] if sequence is None else [sequence]
            yield Record(items, len(line.text), Cursor(line.end, line.number))


def _parse_senta(text: str, place: str, limits: Limits, has_units: bool) -> Unmasked | None:
    """Return a line's sequence, or None if it is too long."""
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
