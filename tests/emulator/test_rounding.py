import random

import numpy as np
import pytest
import torch

from ipu_lm.emulator.rounding import StochasticRounding

COUNT = 600_000  # Several blocks and part of another.


@pytest.fixture
def rounded():
    rounding = StochasticRounding(random.Random(0).randrange)
    return lambda values: rounding.round_(torch.tensor(values, dtype=torch.float32)).numpy()


def test_every_result_is_one_of_the_two_neighbours_in_float16(rounded):
    halves = np.unique(np.arange(2**16, dtype=np.uint16).view(np.float16)).astype(np.float32)
    halves = halves[np.isfinite(halves)]
    generator = np.random.default_rng(0)
    values = generator.choice([-1, 1], COUNT) * 2 ** generator.uniform(-30, 15.99, COUNT)
    values = np.concatenate([values.astype(np.float32), halves])
    below = halves[np.searchsorted(halves, values, "right") - 1]
    above = halves[np.searchsorted(halves, values, "left")]
    result = rounded(values)
    assert ((result == below) | (result == above)).all()


@pytest.mark.parametrize(
    ("value", "low", "high", "share"),
    [
        (1 + 2**-12, 1, 1 + 2**-10, 1 / 4),
        (2 - 2**-13, 2 - 2**-10, 2, 7 / 8),
        (-3 - 2**-11, -3 - 2**-9, -3, 3 / 4),
        (2**-26, 0, 2**-24, 1 / 4),
        (-5.5 * 2**-24, -6 * 2**-24, -5 * 2**-24, 1 / 2),
        (65512, 65504, np.inf, 1 / 4),
        (-65512, -np.inf, -65504, 3 / 4),
    ],
)
def test_the_nearer_neighbour_is_the_likelier(rounded, value, low, high, share):
    result = rounded(np.full(COUNT, value))
    assert np.unique(result).tolist() == [low, high]
    assert (result == high).mean() == pytest.approx(share, abs=0.002)


def test_overflow_gives_infinity_and_nan_stays(rounded):
    nans = np.uint32([0x7FC00000, 0x7FFFFFFF, 0xFFFFFFFF]).view(np.float32)
    assert np.isnan(rounded(nans)).all()
    large = np.float32([65536, 1e6, 3e38, np.inf])
    assert rounded([*large, *-large]).tolist() == [np.inf] * 4 + [-np.inf] * 4


def test_choices_are_unrelated_between_calls_and_between_elements(rounded):
    first, second = (rounded(np.full(COUNT, 1 + 2**-11)) > 1 for _ in range(2))
    assert (first == second).mean() == pytest.approx(0.5, abs=0.01)
    for lag in (1, 2, 128, 2**16, 2**17, 2**18):
        assert (first[lag:] == first[:-lag]).mean() == pytest.approx(0.5, abs=0.01)


def test_one_element_is_unbiased_over_many_calls(rounded):
    ups = [rounded(1 + 2**-12) > 1 for _ in range(2000)]
    assert np.mean(ups) == pytest.approx(0.25, abs=0.03)
