"""Builds a run's training steps and validation examples from its settings."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
from functools import cached_property
from pathlib import Path
from typing import Any, Iterator, Mapping

from ipu_lm.core.console import logger
from ipu_lm.core.errors import UserError
from ipu_lm.tasks.pretrain.data.masking import Masker, most_predictions
from ipu_lm.tasks.pretrain.data.records import Example, Limits, SentenceTask, Unmasked, Vocabulary
from ipu_lm.tasks.pretrain.data.shards import MASKED_FORMATS, detect_format, find_files
from ipu_lm.tasks.pretrain.data.skep import SentimentWords, Speller, mine_lexicon, read_lexicon
from ipu_lm.tasks.pretrain.data.sources import (
    Source,
    grouped_sources,
    plain_source,
    read_task_group,
)
from ipu_lm.tasks.pretrain.data.stream import PoolMaker, StepSize, TaskStream, seeded
from ipu_lm.tasks.pretrain.settings import CorpusSettings, MaskingSettings, PretrainValidation

_SAMPLED_SHARDS = 32
_MINED_WINDOWS = 2


def sentence_tasks(corpus: CorpusSettings, masking: MaskingSettings) -> list[SentenceTask]:
    """List the tasks in the order of `Example.task`, or none for masked LM alone."""
    if corpus.task_group_path:
        return [member.task for member in read_task_group(Path(corpus.task_group_path))]
    return [] if masking.sentence_task == "none" else [SentenceTask(masking.sentence_task, 2)]


def masked_slots(corpus: CorpusSettings, masking: MaskingSettings, length: int) -> int:
    """The most masked positions, and the most `pair_ids`, in any example."""
    most = most_predictions(masking, length, bool(corpus.task_group_path))
    return min(length, 2 * most) if masking.do_permutation else most


def most_rows(corpus: CorpusSettings, length: int, batch_size: int) -> int:
    """The most examples in any step. Those of half the length can always fill a token budget."""
    return max(batch_size, 2 * (corpus.tokens_per_step or 0) // length)


def is_synthetic(corpus: CorpusSettings) -> bool:
    """Whether the tokenizer is to be made from `synthetic.vocabulary()`."""
    return corpus.dataset == "synthetic" and not (corpus.input_files or corpus.task_group_path)


def needs_tokenizer(
    corpus: CorpusSettings, masking: MaskingSettings, validation: PretrainValidation
) -> bool:
    """Tell from the start of a few files whether any data is still to be masked."""
    if corpus.task_group_path or (corpus.dataset and not corpus.input_files):
        return True
    if corpus.input_format != "auto":
        return corpus.input_format not in MASKED_FORMATS
    given = filter(None, (corpus.input_files, validation.validation_file))
    paths = [path for patterns in given for path in find_files(patterns)[:_SAMPLED_SHARDS]]
    return not paths or any(detect_format(path) not in MASKED_FORMATS for path in paths)


class Corpus:
    """A run's training steps and validation examples. Nothing is read until they are asked for."""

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
        maker: type[PoolMaker] = PoolMaker,
    ) -> None:
        if corpus.tokens_per_step and corpus.tokens_per_step < length:
            raise UserError(f"--tokens_per_step must be at least --sequence_length, {length}")
        self._corpus, self._masking, self._validation = corpus, masking, validation
        self._vocabulary, self._length, self._seed = vocabulary, length, seed
        self._maker = maker
        self._step_size = StepSize(most_rows(corpus, length, batch_size), corpus.tokens_per_step)

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the files' sizes and first bytes, not paths, and of how they are read."""
        digest = hashlib.sha256()
        # Runs resume only if this is unchanged, and it holds the repr of the dataclasses below.
        facts: list[Any] = [dataclasses.replace(self._masking, lexicon=None), self._length]
        if self._vocabulary.tokenizer is not None:
            facts.append(sorted(self._vocabulary.tokenizer.get_vocab().items()))
        if self._masking.lexicon and self._masking.masking_strategy == "skep":
            facts.append(sorted(self._sentiment_words.lexicon.items()))
        for stream in self._streams:
            source, shards = stream.source, stream.source.train.shards
            facts += [source.task, source.share, source.data_func, source.validation is None]
            facts += [source.train.unit_probabilities, [shard.size for shard in shards]]
            for shard in shards[:: len(shards) // _SAMPLED_SHARDS + 1]:
                digest.update(shard.sample())
        digest.update(repr(facts).encode())
        return digest.hexdigest()

    def was_misread(self) -> bool:
        """Whether the training text has a <unk> that version 1 of the readers took as text."""
        shards = (shard for stream in self._streams for shard in stream.source.train.shards)
        texts = [each for each in shards if each.layout in ("sentences", "paragraphs", "jsonl")]
        if texts:
            logger.info("Searching the corpus for <unk>, which this checkpoint's run read as text")
        return any("<unk>" in line.text for shard in texts for line in shard.lines())

    @cached_property
    def epoch_steps(self) -> int:
        """The steps of the first epoch, counted by reading it. Later ones may differ a little."""
        logger.info("Reading the corpus through to count an epoch's updates; --steps avoids this")
        return sum(stream.epoch_steps() for stream in self._streams if stream.source.share)

    def steps(
        self, position: Mapping[str, Any] | None = None
    ) -> Iterator[tuple[list[Example], dict[str, Any]]]:
        """Endless steps, each of one task, with the JSON from which to continue after it."""
        places = list(position["tasks"]) if position else [None] * len(self._streams)
        feeds = [stream.steps(place) for stream, place in zip(self._streams, places)]
        shares = [stream.source.share for stream in self._streams]
        for step in itertools.count(position["step"] if position else 0):
            (task,) = seeded(self._seed, "task", step).choices(range(len(feeds)), shares)
            examples, places[task] = next(feeds[task])
            yield examples, {"step": step + 1, "tasks": list(places)}

    def counts(self, position: Mapping[str, Any]) -> dict[str, int]:
        """Return a position's `epoch`, and the `documents` and `dropped_lines` met in the first.

        Epochs count from 1. With several tasks, it is that of the one furthest behind.
        """
        places = [place for place in position["tasks"] if place]
        totals = {
            name: sum(place["counts"][name] for place in places)
            for name in ("documents", "dropped_lines")
        }
        return {"epoch": 1 + min(place["epoch"] for place in places), **totals}

    def validation_examples(self) -> list[Example]:
        """Return up to max_eval_steps × eval_batch_size examples, the same for any seed."""
        streams = [each for each in self._streams if each.source.share or each.source.validation]
        most = self._validation.max_eval_steps * self._validation.eval_batch_size
        share = max(1, most // len(streams))
        return [example for stream in streams for example in stream.validation_examples(share)]

    @cached_property
    def _streams(self) -> list[TaskStream]:
        corpus, masking = self._corpus, self._masking
        most = most_predictions(masking, self._length, bool(corpus.task_group_path))
        masker = Masker(masking, self._vocabulary, most, lambda: self._sentiment_words)
        streams = []
        for index, source in enumerate(self._sources()):
            maker = self._maker(source, masking, corpus.generate_neg_sample)
            streams.append(TaskStream(index, source, maker, masker, self._step_size, self._seed))
        return streams

    def _sources(self) -> list[Source]:
        corpus, files = self._corpus, self._validation.validation_file
        slots = masked_slots(corpus, self._masking, self._length)

        def limits_of(task: SentenceTask) -> Limits:
            return Limits(self._vocabulary, self._length, slots, task.num_labels)

        if corpus.task_group_path:
            return grouped_sources(corpus, files, limits_of)
        (task,) = sentence_tasks(corpus, self._masking) or [SentenceTask("masked_lm", 0)]
        return [plain_source(corpus, files, task, limits_of(task))]

    @cached_property
    def _sentiment_words(self) -> SentimentWords:
        masking, spell = self._masking, Speller(self._vocabulary.text_tokenizer())
        if masking.lexicon:
            entries = read_lexicon(Path(masking.lexicon)).items()
            lexicon = {spell.respell(word): polarity for word, polarity in entries}
        else:
            items = (item for stream in self._streams for item in stream.sample(_MINED_WINDOWS))
            passages = (spell(item, item.words()) for item in items if isinstance(item, Unmasked))
            positives, negatives = (
                [spell.respell(word) for word in " ".join(given).replace(",", " ").split()]
                for given in (masking.positive_words, masking.negative_words)
            )
            lexicon = mine_lexicon(passages, positives, negatives)
        positive = sum(lexicon.values())
        logger.info(
            f"Lexicon {f'from {masking.lexicon}' if masking.lexicon else 'mined from the text'}: "
            f"{positive} positive and {len(lexicon) - positive} negative words"
        )
        return SentimentWords(lexicon, spell)
