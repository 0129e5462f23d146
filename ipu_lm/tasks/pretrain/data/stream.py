"""One task's examples: each window becomes a shuffled pool, which is masked a step at a time."""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from random import Random
from typing import Any, Callable, Iterable, Iterator, Mapping, TypeVar, Union

from ipu_lm.core.console import logger
from ipu_lm.core.errors import UserError
from ipu_lm.tasks.pretrain.data.masking import Masker, masking_rate, shuffle_units
from ipu_lm.tasks.pretrain.data.records import Cursor, Example, Sentence, Unmasked
from ipu_lm.tasks.pretrain.data.sequences import DATA_FUNCTIONS, Cutter, negative_samples
from ipu_lm.tasks.pretrain.data.shards import Place, Runs, Window, hold_out, read_windows
from ipu_lm.tasks.pretrain.data.sources import Source, Split
from ipu_lm.tasks.pretrain.data.text import DocumentEncoder
from ipu_lm.tasks.pretrain.settings import MaskingSettings

T = TypeVar("T")

_LEAST_LM_WEIGHT = 0.01  # Below it, ERNIE masks nothing.
_FIXED = "validation"  # takes the place of seed and epoch

Item = Union[Unmasked, Example]

# Fewer examples than this are lopsided by chance.
_FEWEST_TO_JUDGE = 30


def seeded(*key: object) -> Random:
    """Randomness that depends on the key alone, so that any part of a stream can be redone."""
    return Random(repr(key))


@dataclass(frozen=True)
class Pool:
    """The shuffled sequences of one window."""

    place: Place
    items: list[Item]
    documents: int
    dropped_lines: int


@dataclass
class PoolMaker:
    """A maker of one task's pools, which also reports on what they hold."""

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
        if pool.documents:
            facts.append(f"{pool.documents} documents")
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


@dataclass(frozen=True)
class StepSize:
    """The most examples, and perhaps tokens, in a step."""

    examples: int
    tokens: int | None

    def divide(self, entries: Iterable[T], length: Callable[[T], int]) -> Iterator[list[T]]:
        step: list[T] = []
        tokens = 0
        for entry in entries:
            if self.tokens and tokens + length(entry) > self.tokens:
                yield step
                step, tokens = [], 0
            step.append(entry)
            tokens += length(entry)
            if len(step) == self.examples:
                yield step
                step, tokens = [], 0
        if step:
            yield step


@dataclass
class TaskStream:
    """One task's data: endless resumable steps to train on, and fixed examples to validate."""

    index: int
    source: Source
    maker: PoolMaker
    masker: Masker
    step_size: StepSize
    seed: int

    def steps(
        self, position: Mapping[str, Any] | None
    ) -> Iterator[tuple[list[Example], dict[str, Any]]]:
        by_epoch = itertools.groupby(self._items(position), lambda entry: entry[1]["epoch"])
        for _, entries in by_epoch:
            for step in self.step_size.divide(entries, lambda entry: len(entry[0])):
                examples = [
                    self._mask(item, self._key(at["epoch"]), at["window"][0], at["taken"])
                    for item, at in step
                ]
                yield examples, step[-1][1]

    def epoch_steps(self) -> int:
        items = (item for pool in self._pools(self._key(0), Place()) for item in pool.items)
        count = sum(1 for _ in self.step_size.divide(items, len))
        if not count:
            raise self._nothing_to_train_on()
        return count

    def validation_examples(self, most: int) -> list[Example]:
        examples: list[Example] = []
        split = self.source.validation or self.source.train
        dropped = 0
        for pool in self._validation_pools():
            if not examples:
                self.maker.review_validation(pool)
            dropped += pool.dropped_lines
            for item in pool.items[: most - len(examples)]:
                examples.append(self._mask(item, _FIXED, len(examples)))
            if len(examples) == most:
                break
        self._report_dropped(split, dropped, "for validation")
        if not examples:
            raise UserError(f"Nothing to validate on in {split.name}")
        return examples

    def sample(self, windows: int) -> Iterator[Item]:
        """The start of the data, whatever the seed."""
        has_training = bool(self.source.train.shards)
        pools = self._pools(_FIXED, Place()) if has_training else self._validation_pools()
        return (item for pool in itertools.islice(pools, windows) for item in pool.items)

    def _items(self, position: Mapping[str, Any] | None) -> Iterator[tuple[Item, dict[str, Any]]]:
        """Each sequence to train on, with the position after it."""
        epoch, place = (position["epoch"], Place(*position["window"])) if position else (0, Place())
        taken = position["taken"] if position else 0
        counts = Counter(position["counts"] if position else {})
        for number, (now, pool) in enumerate(_ahead(self._endless_pools(epoch, place))):
            # A position's counts include its own window.
            if now == 0 and not taken:
                if number == 0:
                    self.maker.review(pool)
                if not counts["dropped_lines"]:
                    self._report_dropped(self.source.train, pool.dropped_lines, "so far")
                counts.update(documents=pool.documents, dropped_lines=pool.dropped_lines)
            if (epoch, now) == (0, 1):
                self._report_dropped(self.source.train, counts["dropped_lines"], "in each epoch")
            epoch = now
            at = {"epoch": epoch, "window": list(pool.place), "counts": dict(counts)}
            for index in range(taken, len(pool.items)):
                yield pool.items[index], {**at, "taken": index + 1}
            taken = 0

    def _endless_pools(self, first_epoch: int, place: Place) -> Iterator[tuple[int, Pool]]:
        for epoch in itertools.count(first_epoch):
            is_empty = True
            for pool in self._pools(self._key(epoch), place):
                is_empty = is_empty and not pool.items
                yield epoch, pool
            if is_empty:
                raise self._nothing_to_train_on()
            place = Place()

    def _pools(self, key: object, place: Place) -> Iterator[Pool]:
        starts = {shard: records[-1].after for shard, records in self._held_out.items()}
        return self._read(self.source.train, starts, key, place)

    def _validation_pools(self) -> Iterable[Pool]:
        if self.source.validation:
            return self._read(self.source.validation, {}, _FIXED, Place())
        return [self.maker.make(Window(Place(), self._held_out), self.source.train, _FIXED)]

    def _read(
        self, split: Split, starts: Mapping[int, Cursor], key: object, place: Place
    ) -> Iterator[Pool]:
        windows = read_windows(split.shards, starts, seeded(key, "order"), place)
        return (self.maker.make(window, split, key) for window in windows)

    @cached_property
    def _held_out(self) -> Runs:
        return {} if self.source.validation else hold_out(self.source.train.shards)

    def _key(self, epoch: int) -> object:
        return self.seed, self.index, epoch

    def _mask(self, item: Item, *key: object) -> Example:
        if isinstance(item, Example):
            return item
        if self.source.task.lm_weight < _LEAST_LM_WEIGHT:
            return shuffle_units(item, self.index, seeded(*key))
        return self.masker.mask(item, self.index, seeded(*key))

    def _report_dropped(self, split: Split, count: int, when: str) -> None:
        if count:
            logger.warning(
                f"{split.name}: lines dropped {when} for being longer than "
                f"--sequence_length {self.source.limits.length}: {count}"
            )

    def _nothing_to_train_on(self) -> UserError:
        has_slice = any(record.items for run in self._held_out.values() for record in run)
        beside = " beside the held-out slice; add data or validation files" if has_slice else ""
        return UserError(f"Nothing to train on in {self.source.train.name}{beside}")


def _ahead(endless: Iterator[T]) -> Iterator[T]:
    """Make each value while the one before is in use, so that no step waits for a whole window."""
    worker = ThreadPoolExecutor(1, "corpus")
    try:
        value = next(endless)
        while True:
            upcoming = worker.submit(next, endless)
            yield value
            value = upcoming.result()
    finally:
        worker.shutdown(wait=False)
