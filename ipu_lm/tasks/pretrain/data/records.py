"""The forms that pre-training data takes on its way from a file to the model, and their checks."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Iterator, Literal, NamedTuple, Protocol, Sequence, Union

import numpy as np

from ipu_lm.core.errors import UserError
from ipu_lm.data.files import Line

# A token's place in its word or unit. The values are those of Senta's seg_labels.
SPECIAL, START, INSIDE = -1, 0, 1

NO_POLARITY = -1


class Sentence(NamedTuple):
    """A sentence of raw text, before tokenising."""

    text: str  # with the space before it, which byte-level tokenizers keep
    starts_document: bool


@dataclass(frozen=True)
class Unmasked:
    """An example before masking."""

    ids: np.ndarray
    types: np.ndarray
    positions: np.ndarray
    units: np.ndarray  # SPECIAL, START or INSIDE
    label: int | None = None
    strategy: str | None = None  # of masking, where its file list overrules the settings
    place: str = ""  # file and line, for errors

    def __len__(self) -> int:
        return len(self.ids)

    def words(self) -> list[range]:
        """The positions of each word or unit."""
        edges = [*np.flatnonzero(self.units != INSIDE).tolist(), len(self)]
        units = self.units.tolist()
        return [range(start, end) for start, end in zip(edges, edges[1:]) if units[start] == START]


@dataclass(frozen=True)
class Example:
    """One masked sequence, without padding. It may have nothing to predict."""

    input_ids: np.ndarray
    token_type_ids: np.ndarray
    position_ids: np.ndarray  # from 0, also for RoBERTa
    visible: np.ndarray  # bool: may be attended to. Only stored records have holes, or no True.

    masked_positions: np.ndarray
    masked_ids: np.ndarray
    masked_weights: np.ndarray  # float32; 0 on SKEP's pairs, which `pair_ids` predicts instead

    task: int = 0  # its index among the sentence tasks, if there are any
    sentence_label: int | None = None  # of a pair: 1 is random or swapped

    # SKEP alone. Both are empty otherwise, and neither is longer than `masked_positions`.
    # For each masked position: 0 negative, 1 positive, or NO_POLARITY.
    polarities: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))
    # The tokens of each masked aspect-sentiment pair, to be predicted from the first position.
    pair_ids: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))

    def __len__(self) -> int:
        return len(self.input_ids)


@dataclass(frozen=True)
class SentenceTask:
    """A pre-training task: masked LM, perhaps with a head that labels whole sequences.

    Its steps cost `lm_weight` × masked-LM loss + `loss_weight` × the head's loss.
    """

    name: str
    num_labels: int  # 0 when it has no head
    lm_weight: float = 1.0
    loss_weight: float = 1.0


class Cursor(NamedTuple):
    """The place in a shard at which a reader continues."""

    offset: int = 0  # in bytes after decompression, or in rows
    number: int = 0  # of the lines or records before `offset`
    sentences: int = 0  # already read of the line at `offset`


class Record(NamedTuple):
    """What a reader yields for one sentence, line or stored record."""

    items: Sequence[Union[Sentence, Unmasked, Example]]  # none, for a line dropped for its length
    size: int  # roughly in bytes
    after: Cursor


class Shard(Protocol):
    """A file, or a range of a data set's rows."""

    @property
    def size(self) -> int:
        """The number of bytes, as stored."""

    @property
    def layout(self) -> str:
        """Its format, as --input_format names it."""

    def sample(self) -> bytes:
        """A little of the content, to tell whether it has changed."""

    def read(self, start: Cursor) -> Iterator[Record]: ...

    def lines(self) -> Iterator[Line]:
        """All of its lines, if it is text."""


@dataclass(frozen=True)
class Vocabulary:
    """What the data must know of the model's embeddings.

    Raw text and SKEP need a `tokenizer`. Senta's lines need that or the two ids.
    """

    size: int  # the model's word embeddings
    token_types: int = 2  # the model's segment embeddings; with fewer than 2, all types are 0
    tokenizer: Any = None  # a Transformers fast tokenizer
    separator_id: int | None = None  # by default the tokenizer's
    mask_id: int | None = None  # by default the tokenizer's

    def special_id(self, name: Literal["sep", "mask"]) -> int:
        token_id = self.separator_id if name == "sep" else self.mask_id
        if token_id is None:
            token_id = getattr(self.tokenizer, f"{name}_token_id", None)
        if token_id is None or token_id >= self.size:
            raise UserError(f"This data needs a --tokenizer whose vocabulary has a {name} token")
        return token_id

    def ordinary_ids(self) -> np.ndarray:
        """Return the ids that may stand in for a masked token."""
        special = [self.special_id("sep"), self.special_id("mask")]
        if self.tokenizer is None:
            return np.setdiff1d(np.arange(1, self.size), special)
        known = np.arange(min(self.size, len(self.tokenizer)))
        return np.setdiff1d(known, [*special, *self.tokenizer.all_special_ids])

    def text_tokenizer(self) -> Any:
        if self.tokenizer is None:
            raise UserError("Raw text and --masking_strategy skep need a --tokenizer")
        if len(self.tokenizer) > self.size:
            raise UserError(
                f"The tokenizer has {len(self.tokenizer)} tokens, "
                f"but the model's vocabulary has only {self.size}"
            )
        return self.tokenizer


@dataclass(frozen=True)
class Limits:
    """Checks of data against what the model can take. `place` names a file and a record."""

    vocabulary: Vocabulary
    length: int
    slots: int
    num_labels: int  # of the sentence task; with 0, labels are ignored

    def ids(self, ids: np.ndarray, place: str) -> np.ndarray:
        return check_range(ids, self.vocabulary.size, f"{place}: token id", "the vocabulary")

    def types(self, types: np.ndarray, place: str) -> np.ndarray:
        count = self.vocabulary.token_types
        if count < 2:
            return np.zeros(len(types), np.int32)
        return check_range(types, count, f"{place}: segment id", "the model's segment types")

    def label(self, label: int | None, place: str) -> int | None:
        if not self.num_labels:
            return None
        if label is None:
            raise UserError(f"{place}: has no sentence label; use --sentence_task none")
        check_range(np.array([label]), self.num_labels, f"{place}: label", "the task's labels")
        return int(label)

    def stored_example(
        self,
        place: str,
        *,
        ids: np.ndarray,
        types: np.ndarray,
        visible: np.ndarray,
        masked_positions: np.ndarray,
        masked_ids: np.ndarray,
        weights: np.ndarray,
        label: int | None,
    ) -> Example:
        """An example that comes masked, without its padding and its unused label slots."""
        if not (np.isfinite(weights) & (weights >= 0)).all():
            raise UserError(f"{place}: a masked-LM weight is negative or not finite")
        used = weights > 0
        positions = check_range(
            masked_positions[used], len(ids), f"{place}: masked position", "the record"
        )
        length = 1 + max(np.flatnonzero(visible).max(initial=0), positions.max(initial=0))
        if length > self.length:
            raise UserError(f"{place}: has {length} tokens, but --sequence_length is {self.length}")
        if len(positions) > self.slots:
            raise UserError(
                f"{place}: has {len(positions)} masked tokens; --mask_tokens allows {self.slots}"
            )
        return Example(
            input_ids=self.ids(ids[:length], place),
            token_type_ids=self.types(types[:length], place),
            position_ids=np.arange(length, dtype=np.int32),
            visible=visible[:length] != 0,
            masked_positions=positions,
            masked_ids=self.ids(masked_ids[used], place),
            masked_weights=weights[used].astype(np.float32),
            sentence_label=self.label(label, place),
        )


def check_range(values: np.ndarray, count: int, subject: str, holder: str) -> np.ndarray:
    outside = values[(values < 0) | (values >= count)]
    if len(outside):
        raise UserError(f"{subject} {outside[0]} is outside {holder} (0 to {count - 1})")
    return np.array(values, np.int32)
