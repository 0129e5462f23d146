"""The entry point: training steps and validation examples, from settings alone."""

from __future__ import annotations

from typing import Any, Iterator, Mapping

from ipu_lm.data.pretrain.example import Example, SentenceTask
from ipu_lm.data.pretrain.settings import CorpusSettings, MaskingSettings, PretrainValidation
from ipu_lm.data.pretrain.vocabulary import Vocabulary


def sentence_tasks(corpus: CorpusSettings, masking: MaskingSettings) -> list[SentenceTask]:
    """In the order of `Example.task`. Empty for masked LM alone. Reads only the task JSON."""
    raise NotImplementedError


def masked_slots(corpus: CorpusSettings, masking: MaskingSettings, length: int) -> int:
    """The most masked positions, and the most `pair_ids`, in any example."""
    raise NotImplementedError


def most_rows(corpus: CorpusSettings, length: int, batch_size: int) -> int:
    """The most examples in any step."""
    raise NotImplementedError


def is_synthetic(corpus: CorpusSettings) -> bool:
    """Whether the tokenizer is to be made from `ipu_lm.data.pretrain.synthetic.vocabulary()`."""
    raise NotImplementedError


def needs_tokenizer(
    corpus: CorpusSettings, masking: MaskingSettings, validation: PretrainValidation
) -> bool:
    """False when all data is TFRecords or Hetu's shards. Looks at the start of a few files."""
    raise NotImplementedError


class Corpus:
    """Reads nothing until asked. Problems are UserErrors; warnings go to the `ipu_lm` logger."""

    fingerprint: str  # cheap; changes when the training data does
    epoch_steps: int  # reads the whole corpus

    def __init__(
        self,
        corpus: CorpusSettings,
        masking: MaskingSettings,
        validation: PretrainValidation,
        vocabulary: Vocabulary,
        *,
        length: int,
        batch_size: int,
        seed: int,
    ) -> None:
        raise NotImplementedError

    def steps(
        self, position: Mapping[str, Any] | None = None
    ) -> Iterator[tuple[list[Example], dict[str, Any]]]:
        """Endless steps, each of one task, with the JSON from which to continue after it."""
        raise NotImplementedError

    def counts(self, position: Mapping[str, Any]) -> dict[str, int]:
        """Up to a step's position: `epoch` (from 1), `documents`, `dropped_lines`.

        Documents and label balance at the start, and dropped lines, are also logged here.
        """
        raise NotImplementedError

    def validation_examples(self) -> list[Example]:
        """The same whatever the seed: at most max_eval_steps × eval_batch_size, of all tasks."""
        raise NotImplementedError
