"""Transformers' models, as they are, get their own gradients on emulated PopXL."""

import pytest

from tests.families import FAMILIES, assert_trains_like_the_model


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_trains_like_its_own_model(family):
    assert_trains_like_the_model(
        family, backend="popxl", emulate=True, layers_per_phase=1, data_parallel=2
    )
