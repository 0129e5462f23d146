from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ipu_lm.data.feed import PackedFeed
from ipu_lm.data.packing import deal_epoch, pack_rows

LENGTHS = np.random.RandomState(0).gamma(6, 28, 5000).clip(20, 384).astype(int)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(1, 20), max_size=40), st.integers(1, 5))
def test_rows_hold_every_example_once_within_their_limits(lengths, slots):
    rows = pack_rows(lengths, 20, slots)
    assert sorted(index for row in rows for index in row) == list(range(len(lengths)))
    assert all(0 < len(row) <= slots and sum(lengths[i] for i in row) <= 20 for row in rows)


def test_an_example_goes_to_the_fullest_row_that_takes_it():
    assert pack_rows([1, 4, 5, 7, 3], 10, 3) == [[3, 4], [2, 1, 0]]


def test_an_example_longer_than_a_row_is_refused():
    with pytest.raises(ValueError, match="11 tokens"):
        pack_rows([3, 11], 10, 2)


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(0, 70), st.integers(1, 20), st.integers(-(2**40), 2**40))
def test_an_epoch_holds_every_example_once_and_only_its_last_step_is_short(count, batch, seed):
    steps = deal_epoch(LENGTHS[:count], batch, seed, 0)
    assert sorted(index for step in steps for index in step) == list(range(count))
    assert [len(step) for step in steps] == [min(batch, count - n) for n in range(0, count, batch)]


def test_steps_are_equally_full_and_pack_tightly():
    *steps, short = deal_epoch(LENGTHS, 96, 1, 0)
    rows = [len(pack_rows(LENGTHS[step], 384, 6)) for step in steps]
    assert max(rows) - min(rows) <= 1
    assert max(rows) <= 1.06 * 96 * LENGTHS.mean() / 384
    assert LENGTHS[short].mean() == pytest.approx(LENGTHS.mean(), rel=0.12)


def test_every_example_is_as_likely_to_fall_in_the_short_step():
    last_steps = [deal_epoch(range(10), 7, 0, epoch)[-1] for epoch in range(1000)]
    np.testing.assert_allclose(np.bincount(np.concatenate(last_steps)), 300, atol=50)


def test_the_order_is_the_same_on_every_numpy_and_changes_with_seed_and_epoch():
    def order(seed, epoch):
        return np.concatenate(deal_epoch([5, 3, 3, 9, 1, 7, 7, 2], 3, seed, epoch)).tolist()

    assert order(42, 0) == [1, 0, 6, 4, 2, 3, 7, 5]
    assert order(42, 1) != order(42, 0) != order(43, 0)


def feed_of(lengths, row_length, slots, batch_size):
    def fill(rows):
        return {"rows": rows}

    return PackedFeed(np.array(lengths), fill, "", row_length, slots, batch_size, 0)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(1, 20), min_size=1, max_size=60), st.integers(1, 6), st.integers(1, 30))
def test_the_fullest_step_is_counted_and_an_endless_run_has_room_for_it(lengths, slots, batch_size):
    feed = feed_of(lengths, 20, slots, batch_size)
    fullest = max(len(step.streams["rows"]) for step in islice(feed.steps(None), 12))
    assert fullest == feed.most_rows(12) <= feed.most_rows(10**15) <= batch_size


def test_the_room_for_an_endless_run_is_not_far_above_the_fullest_step():
    feed = feed_of(LENGTHS, 384, 16, 96)
    assert feed.most_rows(10**15) <= 1.3 * feed.most_rows(feed.epoch_steps)


def test_a_long_run_is_still_counted_on_request():
    feed = feed_of([10, 10, 9, 11] * 2, 20, 4, 8)
    fullest = len(next(feed.steps(None)).streams["rows"])
    assert fullest == feed.most_rows(10_001, exactly=True) < feed.most_rows(10_001)
