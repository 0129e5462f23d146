"""Reads the masked examples in Hetu's shards: five .npy files that share a suffix."""

from __future__ import annotations

from pathlib import Path
from typing import Iterator

import numpy as np

from ipu_lm.core.errors import UserError
from ipu_lm.tasks.pretrain.data.records import Cursor, Limits, Record

NPY_MAGIC = b"\x93NUMPY"

_FIRST = "input_ids"
_OTHERS = ("token_type_ids", "attention_mask", "masked_lm_labels", "next_sentence_label")
_UNMASKED = -1


def shard_of(path: Path) -> Path:
    """The input_ids file stands for its shard. Any other file stands for itself."""
    for name in _OTHERS:
        if path.suffix == ".npy" and path.name.startswith(name):
            return path.with_name(_FIRST + path.name[len(name) :])
    return path


def read_shard(path: Path, start: Cursor, limits: Limits) -> Iterator[Record]:
    if not path.name.startswith(_FIRST):
        raise UserError(f"{path}: Hetu's shards have names such as {_FIRST}_0_199.npy")
    ids = _load(path)
    if ids.ndim != 2 or not ids.shape[1]:
        raise UserError(f"{path}: has shape {ids.shape}, not [examples, tokens]")
    others = []
    for name, shape in zip(_OTHERS, [ids.shape] * 3 + [ids.shape[:1]]):
        other = path.with_name(name + path.name[len(_FIRST) :])
        others.append(_load(other))
        if others[-1].shape not in (shape, (*shape, 1)):
            raise UserError(f"{other}: has shape {others[-1].shape}, not {shape}")

    for row in range(start.offset, len(ids)):
        types, visible, targets, label = (np.ravel(array[row]) for array in others)
        positions = np.flatnonzero(targets != _UNMASKED)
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


def _load(path: Path) -> np.ndarray:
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
