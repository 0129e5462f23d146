"""TensorFlow's record files, read without TensorFlow: checksummed `tf.train.Example` messages."""

from __future__ import annotations

from functools import lru_cache
from typing import IO, Any

import numpy as np
from google.protobuf import descriptor_pb2, message, message_factory, text_format

from ipu_lm.core.errors import UserError
from ipu_lm.core.limits import TFRECORD_BYTES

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


def is_tfrecord(start: bytes) -> bool:
    """Whether a file starts with a record's length: a small number, so its last bytes are 0."""
    return start[4:_LENGTH_BYTES] == bytes(4)


def read_record(file: IO[bytes], place: str) -> bytes:
    size = int.from_bytes(_read_checked(file, _LENGTH_BYTES, place), "little")
    if size > TFRECORD_BYTES:
        raise UserError(f"{place}: larger than {TFRECORD_BYTES:,} bytes")
    return _read_checked(file, size, place)


def parse_features(record: bytes, place: str) -> dict[str, np.ndarray]:
    try:
        entries = _example_class().FromString(record).features.entries
    except message.DecodeError:
        raise UserError(f"{place}: not a tf.train.Example") from None
    return {
        entry.name: np.array(list(entry.feature.floats.values or entry.feature.ints.values))
        for entry in entries
    }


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
