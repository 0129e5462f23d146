"""Questions made into windows once, and taken from the cache after that."""

from __future__ import annotations

import dataclasses
import hashlib
import inspect
import json
from pathlib import Path
from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np

from ipu_lm.data import cache
from ipu_lm.data.tokens import PairLayout, TextEncoder, Tokens
from ipu_lm.tasks.squad import rows, windows
from ipu_lm.tasks.squad.questions import Question
from ipu_lm.tasks.squad.windows import Windows

_PARTS = {"layout": PairLayout, "questions": Tokens, "passages": Tokens}
_WINDOWS_PER_DIGEST = 1024


class Prepared(NamedTuple):
    windows: Windows
    fingerprint: str  # of the very tokens and labels that the model sees
    is_from_cache: bool


def prepare(questions: Sequence[Question], tokenizer: Any, **settings: Any) -> Prepared:
    """`settings` are those of `make_windows`."""
    key = _key(questions, tokenizer, settings)
    if arrays := cache.read_arrays(key):
        return Prepared(_restored(Windows, arrays), arrays["fingerprint"].item(), True)
    made = windows.make_windows(questions, tokenizer, **settings)
    fingerprint = _fingerprint(made)
    cache.write_arrays(key, {**_arrays(made), "fingerprint": np.array(fingerprint)})
    return Prepared(made, fingerprint, False)


def _key(questions: Sequence[Question], tokenizer: Any, settings: Mapping[str, Any]) -> str:
    digest = hashlib.sha256(
        json.dumps([TextEncoder(tokenizer).definition(), settings], sort_keys=True).encode()
    )
    # With the code in the key, no release can take windows that another one cut differently.
    code: list[Any] = [prepare, TextEncoder, Question, rows, windows]
    for source in map(inspect.getfile, code):
        digest.update(Path(source).read_bytes())
    passage = None
    for question in questions:
        answers = [(answer.text, answer.start) for answer in question.answers[:1]]
        new_passage = None if question.context == passage else question.context
        digest.update(json.dumps([question.question, answers, new_passage]).encode())
        passage = question.context
    return f"squad-{digest.hexdigest()}"


def _fingerprint(made: Windows) -> str:
    digest = hashlib.sha256()
    for first in range(0, len(made), _WINDOWS_PER_DIGEST):
        alone = [[window] for window in range(len(made))[first : first + _WINDOWS_PER_DIGEST]]
        streams = rows.fill_rows(made, alone, slots=1, label_weight=1.0)
        for name in ("input_ids", "start_positions", "end_positions"):
            digest.update(streams[name].astype("<i4").tobytes())
    return digest.hexdigest()


def _arrays(record: Any, prefix: str = "") -> dict[str, np.ndarray]:
    arrays = {}
    for name, value in vars(record).items():
        if name in _PARTS:
            arrays.update(_arrays(value, f"{name}."))
        else:
            arrays[prefix + name] = np.asarray(value)
    return arrays


def _restored(kind: Any, arrays: Mapping[str, np.ndarray], prefix: str = "") -> Any:
    def value(name: str) -> Any:
        if name in _PARTS:
            return _restored(_PARTS[name], arrays, f"{name}.")
        array = arrays[prefix + name]
        return array if array.ndim else array.item()

    return kind(*(value(field.name) for field in dataclasses.fields(kind)))
