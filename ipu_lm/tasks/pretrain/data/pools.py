"""Turns a window's records into a shuffled pool of sequences, and says what it holds."""

from __future__ import annotations

import dataclasses
import logging
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from random import Random
from typing import Union

from ipu_lm.core.errors import UserError
from ipu_lm.tasks.pretrain.data.documents import DocumentEncoder
from ipu_lm.tasks.pretrain.data.example import Example
from ipu_lm.tasks.pretrain.data.masking import masking_rate
from ipu_lm.tasks.pretrain.data.pairs import Cutter
from ipu_lm.tasks.pretrain.data.rearranging import DATA_FUNCTIONS, negative_samples
from ipu_lm.tasks.pretrain.data.records import Sentence, Unmasked
from ipu_lm.tasks.pretrain.data.sources import Source, Split
from ipu_lm.tasks.pretrain.data.windows import Place, Window
from ipu_lm.tasks.pretrain.settings import MaskingSettings

logger = logging.getLogger(__name__)

Item = Union[Unmasked, Example]

# Fewer examples than this are lopsided by chance.
_FEWEST_TO_JUDGE = 30


def seeded(*key: object) -> Random:
    """Randomness that depends on the key alone, so that any part of a stream can be redone."""
    return Random(repr(key))


@dataclass(frozen=True)
class Pool:
    place: Place
    items: list[Item]
    documents: int
    dropped_lines: int


@dataclass
class PoolMaker:
    source: Source
    settings: MaskingSettings
    adds_negatives: bool

    def make(self, window: Window, split: Split, epoch_key: object) -> Pool:
        limits, random = self.source.limits, seeded(epoch_key, "window", window.place.number)
        sentences: list[Sentence] = []
        lines: list[Unmasked] = []
        items: list[Item] = []
        for shard, records in window.runs.items():
            strategy = self._strategy(split, shard, epoch_key)
            for index, item in enumerate(item for record in records for item in record.items):
                if isinstance(item, Sentence):
                    sentences.append(item if index else Sentence(item.text, True))
                elif isinstance(item, Unmasked):
                    lines.append(dataclasses.replace(item, strategy=strategy))
                else:
                    items.append(item)

        if self.source.data_func:
            lines = [DATA_FUNCTIONS[self.source.data_func](line, limits, random) for line in lines]
        elif self.adds_negatives and limits.num_labels == 2:
            lines += negative_samples(lines, limits, random)
        items += lines
        documents = self._encoder.encode(sentences) if sentences else []
        if documents:
            items += Cutter(self.settings, self._encoder.layout, limits, random).cut(documents)
        random.shuffle(items)
        dropped = sum(not record.items for records in window.runs.values() for record in records)
        return Pool(window.place, items, len(documents), dropped)

    def review(self, pool: Pool) -> None:
        """Report on the first pool of a run, and refuse one that cannot serve the task."""
        name, task = self.source.train.name, self.source.task
        if pool.documents == 1 and self.settings.sentence_task == "next_sentence":
            raise UserError(
                f"{name}: next-sentence prediction needs two documents, and the text starts with "
                "just one. Put blank lines between documents, or use --input_format paragraphs "
                "if each line is one, or --sentence_task sentence_order or none"
            )
        labels = Counter(
            item.label if isinstance(item, Unmasked) else item.sentence_label for item in pool.items
        )
        unlabelled = labels.pop(None, 0)
        facts = [f"{len(pool.items)} examples"]
        facts += [f"{pool.documents} documents"] * bool(pool.documents)
        if task.num_labels == 2:
            facts.append(f"{task.name} labels 0: {labels[0]}, 1: {labels[1]}, none: {unlabelled}")
        logger.info(f"Training data from {name}, first window: {'; '.join(facts)}")

        labelled = sum(labels.values())
        if task.num_labels and unlabelled > labelled:
            logger.warning(
                f"{name}: {unlabelled} of {len(pool.items)} examples have no {task.name} label, "
                "because their documents have one sentence. Blank lines belong between "
                "documents, not between sentences"
            )
        elif labelled >= _FEWEST_TO_JUDGE and max(labels.values()) > 0.9 * labelled:
            logger.warning(f"{name}: over 90% of the {task.name} labels are the same")
        self._review_masking(pool)

    def review_validation(self, pool: Pool) -> None:
        if pool.documents == 1 and self.settings.sentence_task == "next_sentence":
            logger.warning(
                "The validation text is one document, so its next-sentence negatives are swapped "
                "halves; give a --validation_file with several"
            )

    def _review_masking(self, pool: Pool) -> None:
        lengths = [len(item) for item in pool.items if isinstance(item, Unmasked)]
        if self.settings.masking_strategy == "skep" and len(lengths) < len(pool.items):
            logger.warning(
                f"{self.source.train.name}: TFRecords and Hetu's shards come masked, so they "
                "train neither of SKEP's heads; give text or Senta's lines"
            )
        if lengths and (most := self.settings.mask_tokens):
            rate = masking_rate(self.settings)
            share = sum(min(most, rate * length) for length in lengths) / sum(lengths)
            if share < 0.9 * rate:
                logger.warning(
                    f"--mask_tokens {most} leaves {share:.1%} of the tokens to predict, not "
                    f"{rate:.1%}; --mask_tokens None lifts the limit"
                )

    def _strategy(self, split: Split, shard: int, epoch_key: object) -> str | None:
        """A file list's choice between unit and token masking, for one file in one epoch."""
        probability = split.unit_probabilities[shard] if split.unit_probabilities else None
        if probability is None or self.settings.masking_strategy not in ("token", "unit"):
            return None
        return "unit" if seeded(epoch_key, "file", shard).random() < probability else "token"

    @cached_property
    def _encoder(self) -> DocumentEncoder:
        return DocumentEncoder(self.source.limits.vocabulary.text_tokenizer())
