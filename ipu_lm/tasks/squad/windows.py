"""Cuts passages into overlapping windows that fit the model, labels them, and caches the result."""

from __future__ import annotations

import dataclasses
import hashlib
import inspect
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np

from ipu_lm.core.errors import UserError
from ipu_lm.data import cache
from ipu_lm.data.packing import first_positions, slot_stream, token_streams
from ipu_lm.data.tokens import PairLayout, TextEncoder, Tokens
from ipu_lm.tasks.squad.questions import Question

DEFAULT_OVERLAP = 128
DEFAULT_QUESTION_LENGTH = 64

_PARTS = {"layout": PairLayout, "questions": Tokens, "passages": Tokens}
_WINDOWS_PER_DIGEST = 1024


@dataclass(frozen=True, eq=False)
class Windows:
    """Model inputs: each a question, a stretch of its passage, and special tokens.

    Every question and distinct passage is stored once, and a window points into them.
    Positions count from the window's first token, which stands for "no answer here".
    """

    sequence_length: int
    layout: PairLayout
    questions: Tokens
    passages: Tokens
    truncated_questions: int  # Questions cut to the longest allowed
    unreachable_answers: int  # Questions whose answer no window holds whole
    # One entry a window:
    question_indices: np.ndarray
    question_lengths: np.ndarray
    passage_starts: np.ndarray  # Index into `passages.ids`
    passage_lengths: np.ndarray
    passage_positions: np.ndarray  # Where the passage begins in the window
    start_positions: np.ndarray
    end_positions: np.ndarray  # Inclusive
    lengths: np.ndarray

    def __len__(self) -> int:
        return len(self.lengths)

    def input_ids(self, window: int) -> np.ndarray:
        question = self.questions.bounds[self.question_indices[window]]
        passage = self.passage_starts[window]
        return np.concatenate(
            [
                self.layout.before,
                self.questions.ids[question : question + self.question_lengths[window]],
                self.layout.between,
                self.passages.ids[passage : passage + self.passage_lengths[window]],
                self.layout.after,
            ]
        )

    def token_types(self, window: int) -> np.ndarray:
        is_first = np.arange(self.lengths[window]) < self.passage_positions[window]
        return np.where(is_first, self.layout.first_type, self.layout.second_type)


def make_windows(
    questions: Sequence[Question],
    tokenizer: Any,
    *,
    sequence_length: int,
    overlap: int | None = None,
    max_question_length: int | None = None,
) -> Windows:
    """Cover every passage with windows that share `overlap` tokens, in the questions' order.

    A window is labelled with the question's first answer when it holds all of it.
    """
    encoder = TextEncoder(tokenizer)
    layout = encoder.pair_layout()
    if not len(layout.before):
        raise UserError("The tokenizer starts with no token like [CLS], which 'no answer' needs")
    text_length = sequence_length - layout.special_count
    overlap, max_question_length = _limits(
        sequence_length, text_length, overlap, max_question_length
    )

    numbers: dict[str, int] = {}
    passage_of = np.array([numbers.setdefault(q.context, len(numbers)) for q in questions], int)
    passages = encoder.encode(list(numbers))
    question_tokens = encoder.encode([question.question.strip() for question in questions])

    # One entry a question:
    whole_lengths = np.diff(question_tokens.bounds)
    question_lengths = np.minimum(whole_lengths, max_question_length)
    room = text_length - question_lengths
    stride = room - overlap
    begins, ends = passages.bounds[passage_of], passages.bounds[passage_of + 1]
    counts = 1 + (np.maximum(ends - begins - room, 0) + stride - 1) // stride
    answers = np.array(
        [_answer_tokens(*each, passages) for each in zip(questions, begins, ends)], np.int64
    ).reshape(-1, 2)

    # One entry a window:
    owner = np.repeat(np.arange(len(questions)), counts)
    rank = np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]
    starts = begins[owner] + rank * stride[owner]
    passage_lengths = np.minimum(room[owner], ends[owner] - starts)
    positions = len(layout.before) + question_lengths[owner] + len(layout.between)
    first, last = answers[owner].T - starts
    holds_answer = (first >= 0) & (last < passage_lengths)

    answerable = sum(bool(question.answers) for question in questions)
    return Windows(
        sequence_length=sequence_length,
        layout=layout,
        questions=question_tokens,
        passages=passages,
        truncated_questions=int(np.sum(whole_lengths > max_question_length)),
        unreachable_answers=answerable - len(np.unique(owner[holds_answer])),
        question_indices=owner,
        question_lengths=question_lengths[owner],
        passage_starts=starts,
        passage_lengths=passage_lengths,
        passage_positions=positions,
        start_positions=np.where(holds_answer, positions + first, 0),
        end_positions=np.where(holds_answer, positions + last, 0),
        lengths=positions + passage_lengths + len(layout.after),
    )


def _limits(
    sequence_length: int, text_length: int, overlap: int | None, max_question_length: int | None
) -> tuple[int, int]:
    """The overlap and the question limit, such that every window moves on through its passage."""
    if text_length < 2:
        raise UserError(
            f"sequence_length {sequence_length} leaves no room for a question and a passage "
            f"beside the {sequence_length - text_length} special tokens"
        )
    if max_question_length is None:
        max_question_length = min(DEFAULT_QUESTION_LENGTH, sequence_length // 4)
    if not 0 < max_question_length < text_length:
        raise UserError(
            f"--max_question_length must be from 1 to {text_length - 1} "
            f"at sequence_length {sequence_length}, not {max_question_length}"
        )
    room = text_length - max_question_length
    if overlap is None:
        overlap = min(DEFAULT_OVERLAP, sequence_length // 3, room // 2)
    if not 0 <= overlap < room:
        raise UserError(
            f"--window_overlap must be from 0 to {room - 1}, not {overlap}: sequence_length "
            f"{sequence_length} leaves {room} passage tokens beside a question of "
            f"max_question_length {max_question_length}"
        )
    return overlap, max_question_length


def _answer_tokens(question: Question, begin: int, end: int, passages: Tokens) -> tuple[int, int]:
    """The first answer's first and last token in `passages`, or (-1, -1) when it has none."""
    if not question.answers or not question.answers[0].is_in_place(question.context):
        return -1, -1
    answer = question.answers[0]
    first_character = answer.start + len(answer.text) - len(answer.text.lstrip())
    end_character = answer.start + len(answer.text.rstrip())
    characters = passages.characters[begin:end]
    touching = np.flatnonzero(
        (characters[:, 1] > first_character) & (characters[:, 0] < end_character)
    )
    return (begin + touching[0], begin + touching[-1]) if len(touching) else (-1, -1)


def fill_rows(
    windows: Windows, rows: Sequence[Sequence[int]], *, slots: int, label_weight: float
) -> dict[str, np.ndarray]:
    """Make the streams for `rows`, each a list of window indices. An empty list is a filler row.

    The labels are `[rows, slots]`, with positions counted from the start of the row.
    """

    def in_rows(positions: np.ndarray) -> np.ndarray:
        shifted = [
            first_positions(windows.lengths[row]) + positions[row] for row in map(list, rows)
        ]
        return slot_stream(shifted, slots)

    tokens = [
        [(windows.input_ids(each), windows.token_types(each)) for each in row] for row in rows
    ]
    return {
        **token_streams(tokens, windows.sequence_length),
        "start_positions": in_rows(windows.start_positions),
        "end_positions": in_rows(windows.end_positions),
        "label_weights": slot_stream(
            [[label_weight] * len(row) for row in rows], slots, np.float32
        ),
    }


class Prepared(NamedTuple):
    """A data set's windows, with what identifies them."""

    windows: Windows
    fingerprint: str  # of the very tokens and labels that the model sees
    is_from_cache: bool


def prepare(questions: Sequence[Question], tokenizer: Any, **settings: Any) -> Prepared:
    """Return what `make_windows` makes with these `settings`, from the cache if it is there."""
    key = _key(questions, tokenizer, settings)
    if arrays := cache.read_arrays(key):
        return Prepared(_restored(Windows, arrays), arrays["fingerprint"].item(), True)
    made = make_windows(questions, tokenizer, **settings)
    fingerprint = _fingerprint(made)
    cache.write_arrays(key, {**_arrays(made), "fingerprint": np.array(fingerprint)})
    return Prepared(made, fingerprint, False)


def _key(questions: Sequence[Question], tokenizer: Any, settings: Mapping[str, Any]) -> str:
    digest = hashlib.sha256(
        json.dumps([TextEncoder(tokenizer).definition(), settings], sort_keys=True).encode()
    )
    # With the code in the key, no release can take windows that another one cut differently.
    code: list[Any] = [prepare, TextEncoder, Question, token_streams]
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
        streams = fill_rows(made, alone, slots=1, label_weight=1.0)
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
