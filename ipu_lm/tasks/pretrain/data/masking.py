"""Chooses the tokens of a sequence to predict, and hides them."""

from __future__ import annotations

import dataclasses
import math
from functools import cached_property
from random import Random
from typing import Callable, Sequence

import numpy as np

from ipu_lm.core.errors import UserError
from ipu_lm.tasks.pretrain.data.records import SPECIAL, Example, Unmasked, Vocabulary
from ipu_lm.tasks.pretrain.data.skep import PAIR_TOKENS, SentimentWords
from ipu_lm.tasks.pretrain.settings import MaskingSettings

_UPSTREAM_PREDICTIONS = 20  # in stored records, whatever their length
_UNIT_HEADROOM = 1.5  # Units are drawn independently, so their count varies.
_SHUFFLED_UNITS = 0.1


def masking_rate(settings: MaskingSettings) -> float:
    return settings.masked_lm_prob or (0.1 if settings.masking_strategy == "skep" else 0.15)


def most_predictions(settings: MaskingSettings, length: int, has_units: bool) -> int:
    """Return the most tokens to predict in an example, apart from those of `do_permutation`."""
    usual = masking_rate(settings) * length
    if settings.masking_strategy == "skep":
        usual += PAIR_TOKENS
    elif has_units or settings.masking_strategy == "unit":
        usual *= _UNIT_HEADROOM
    return min(length, settings.mask_tokens or max(_UPSTREAM_PREDICTIONS, math.ceil(usual)))


class Masker:
    """The masking strategy of a run, which predicts at most `most` tokens of a sequence."""

    def __init__(
        self,
        settings: MaskingSettings,
        vocabulary: Vocabulary,
        most: int,
        sentiment_words: Callable[[], SentimentWords],
    ) -> None:
        if settings.do_permutation and settings.masking_strategy == "skep":
            raise UserError("--do_permutation does not go with --masking_strategy skep")
        self._settings, self._vocabulary, self._most = settings, vocabulary, most
        self._rate = masking_rate(settings)
        self._sentiment_words = sentiment_words

    def mask(self, sequence: Unmasked, task: int, random: Random) -> Example:
        budget = min(self._most, max(1, round(self._rate * len(sequence))))
        if self._settings.masking_strategy == "skep":
            return self._mask_sentiment(sequence, task, budget, random)
        chosen = self._choose(sequence, budget, set(), random)
        ids = sequence.ids.copy()
        for position in chosen:
            draw = random.random()
            if draw < 0.8:
                ids[position] = self._mask_id
            elif draw < 0.9:
                ids[position] = self._ordinary_ids[random.randrange(len(self._ordinary_ids))]
        if self._settings.do_permutation:
            moved = self._choose(sequence, budget, set(chosen), random)
            ids[moved] = sequence.ids[random.sample(moved, len(moved))]
            chosen += moved
        return _example(sequence, ids, sorted(chosen), task)

    def _mask_sentiment(
        self, sequence: Unmasked, task: int, budget: int, random: Random
    ) -> Example:
        choice = self._sentiment_words().choose(sequence, budget, self._most, random)
        positions = sorted(choice.polarities)
        ids = sequence.ids.copy()
        ids[positions] = self._mask_id
        return dataclasses.replace(
            _example(sequence, ids, positions, task),
            masked_weights=np.array([each not in choice.paired for each in positions], np.float32),
            polarities=np.array([choice.polarities[each] for each in positions], np.int32),
            pair_ids=sequence.ids[sorted(choice.paired)],
        )

    def _choose(
        self, sequence: Unmasked, budget: int, taken: set[int], random: Random
    ) -> list[int]:
        """Choose positions to mask outside `taken`: at least one, if any text is left."""
        strategy = sequence.strategy or self._settings.masking_strategy
        chosen = []
        if strategy != "token":
            words = [word for word in sequence.words() if taken.isdisjoint(word)]
            if strategy == "unit":
                chosen = self._choose_units(words, random)
            else:
                longest = self._settings.ngram if strategy == "ngram" else 1
                chosen = self._choose_spans(words, longest, budget, random)
            budget = 1
        if not chosen:
            text = np.flatnonzero(sequence.units != SPECIAL).tolist()
            free = [position for position in text if position not in taken]
            chosen = random.sample(free, min(budget, len(free)))
        return chosen

    def _choose_units(self, units: Sequence[range], random: Random) -> list[int]:
        drawn = [unit for unit in units if random.random() < self._rate]
        random.shuffle(drawn)
        chosen: list[int] = []
        for unit in drawn or random.sample(units, min(1, len(units))):
            if len(chosen) + len(unit) <= self._most:
                chosen += unit
        return chosen

    def _choose_spans(
        self, words: Sequence[range], longest: int, budget: int, random: Random
    ) -> list[int]:
        counts = range(1, longest + 1)
        weights = [1 / count for count in counts]
        if not self._settings.favor_shorter_ngram:
            weights.reverse()
        chosen: set[int] = set()
        for first in random.sample(range(len(words)), len(words)):
            if len(chosen) == budget:
                break
            span: list[int] = []
            for word in words[first : first + random.choices(counts, weights)[0]]:
                is_across_separator = span and word.start != span[-1] + 1
                if is_across_separator or len(chosen) + len(span) + len(word) > budget:
                    break
                span += word
            if chosen.isdisjoint(span):
                chosen.update(span)
        return sorted(chosen)

    @cached_property
    def _mask_id(self) -> int:
        return self._vocabulary.special_id("mask")

    @cached_property
    def _ordinary_ids(self) -> np.ndarray:
        return self._vocabulary.ordinary_ids()


def shuffle_units(sequence: Unmasked, task: int, random: Random) -> Example:
    """Jumble some units and mask nothing, for ERNIE's tasks without a masked-LM loss."""
    ids = sequence.ids.copy()
    for unit in sequence.words():
        if random.random() < _SHUFFLED_UNITS:
            ids[unit.start : unit.stop] = sequence.ids[random.sample(unit, len(unit))]
    return _example(sequence, ids, [], task)


def _example(sequence: Unmasked, ids: np.ndarray, positions: list[int], task: int) -> Example:
    return Example(
        input_ids=ids,
        token_type_ids=sequence.types,
        position_ids=sequence.positions,
        visible=np.ones(len(ids), bool),
        masked_positions=np.array(positions, np.int32),
        masked_ids=sequence.ids[positions],
        masked_weights=np.ones(len(positions), np.float32),
        task=task,
        sentence_label=sequence.label,
    )
