from collections import Counter
from random import Random

import numpy as np
import pytest

from ipu_lm.tasks.pretrain.data.masking import Masker, most_predictions
from ipu_lm.tasks.pretrain.data.records import Unmasked
from ipu_lm.tasks.pretrain.settings import MaskingSettings
from tests.data.pretrain.corpora import IDS_ONLY, MASK, SEP, original

STRATEGIES = ["token", "whole_word", "ngram", "unit"]
MIXED = [-1, *[0, 0, 1, 0, 0, 1, 1] * 9, -1, *[0, 0, 1, 0, 0, 1, 1] * 9, -1]


def masked(units, count=300, **flags):
    settings, length = MaskingSettings(**flags), len(units)
    masker = Masker(settings, IDS_ONLY, most_predictions(settings, length, False), None)
    ids = np.where(np.array(units) < 0, SEP, 10 + np.arange(length) % 900)
    sequence = Unmasked(ids, np.zeros(length), np.arange(length), np.array(units))
    random = Random(0)
    examples = [masker.mask(sequence, 0, random) for _ in range(count)]
    assert all(original(example) == ids.tolist() for example in examples)
    return examples


def assert_share(count, total, expected):
    """Within four standard deviations of a binomial."""
    assert abs(count - total * expected) < 4 * (total * expected * (1 - expected)) ** 0.5


def runs(example):
    positions = example.masked_positions
    return np.split(positions, np.flatnonzero(np.diff(positions) > 1) + 1)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_rates(strategy):
    examples = masked(MIXED, masking_strategy=strategy)
    shown = np.concatenate([each.input_ids[each.masked_positions] for each in examples])
    targets = np.concatenate([each.masked_ids for each in examples])
    assert len(targets) / (300 * len(MIXED)) == pytest.approx(0.15, abs=0.008)
    assert_share((shown == MASK).sum(), len(targets), 0.8)
    assert_share((shown == targets).sum(), len(targets), 0.1)
    assert SEP not in targets and SEP not in shown and shown.max() < IDS_ONLY.size


def test_tokens_are_chosen_evenly():
    examples = masked([-1, *[0] * 18, -1], count=2000)
    counts = Counter(position for each in examples for position in each.masked_positions)
    for position in range(1, 19):
        assert_share(counts[position], 2000, 3 / 18)


@pytest.mark.parametrize("strategy", STRATEGIES[1:])
def test_words_are_masked_whole(strategy):
    for example in masked(MIXED, count=50, masking_strategy=strategy):
        for run in runs(example):
            assert MIXED[run[0]] == 0 and MIXED[run[-1] + 1] != 1


def test_long_units_are_as_likely_as_short_ones():
    examples = masked(MIXED, count=1000, masking_strategy="unit")
    counts = Counter(position for each in examples for position in each.masked_positions)
    for first in (1, 5):  # of one token, and of three
        assert_share(sum(counts[first + 7 * unit] for unit in range(9)), 9000, 0.15)


@pytest.mark.parametrize(("shorter", "elevenths"), [(True, (6, 3, 2)), (False, (2, 3, 6))])
def test_span_lengths(shorter, elevenths):
    # Sparse, so that spans seldom touch and few are shortened to fit.
    flags = {"masking_strategy": "ngram", "favor_shorter_ngram": shorter, "masked_lm_prob": 0.01}
    examples = masked([-1, *[0] * 8000, -1], count=25, **flags)
    lengths = Counter(len(run) for each in examples for run in runs(each))
    for length, expected in enumerate(elevenths, 1):
        assert_share(lengths[length], sum(lengths.values()), expected / 11)


def test_a_span_stops_at_a_separator():
    # Were it to run on, the last word would be masked with the first two times in three.
    flags = {"masking_strategy": "ngram", "masked_lm_prob": 0.02, "favor_shorter_ngram": False}
    examples = masked([-1, *[0, -1] * 50], **flags)
    assert sum(np.diff(each.masked_positions)[0] == 2 for each in examples) < 30


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("units", [[-1, 0, -1], [-1, 0, 1, 1, 1, 1, -1]])
def test_a_short_text_still_has_something_to_predict(strategy, units):
    examples = masked(units, count=20, masking_strategy=strategy, mask_tokens=2)
    assert {len(example.masked_ids) for example in examples} <= {1, 2}


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_cap_holds_and_by_default_does_not_bind_at_length_512(strategy):
    units = [-1, *[0] * 510, -1]
    capped = masked(units, count=5, masking_strategy=strategy, mask_tokens=20)
    assert {len(example.masked_ids) for example in capped} == {20}
    free = masked(units, count=40, masking_strategy=strategy)
    assert np.mean([len(example.masked_ids) for example in free]) == pytest.approx(77, abs=4)


def test_permutation_moves_a_second_disjoint_budget():
    examples = masked(MIXED, masking_strategy="ngram", do_permutation=True)
    assert {len(set(example.masked_positions)) for example in examples} == {38}
    moved = sum(
        shown != target and shown in each.masked_ids
        for each in examples
        for shown, target in zip(each.input_ids[each.masked_positions], each.masked_ids)
    )
    # A shuffle leaves one token in place on average.
    assert moved / 300 == pytest.approx(18, abs=0.4)
