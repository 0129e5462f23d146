"""Transformers' models, cut by `to_graph`, against their own loss."""

import pytest

from tests.families import FAMILIES, assert_trains_like_the_model

QUICK = ("llama", "t5", "wav2vec2")


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in FAMILIES],
)
def test_a_family_has_its_own_gradients_on_two_ipus(family):
    assert_trains_like_the_model(family, backend="poptorch", emulate=True, pipeline_stages=2)
