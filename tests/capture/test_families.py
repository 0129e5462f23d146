"""Shrunken Transformers models with padded rows: every gradient against the model's own loss."""

import pytest

from tests.families import FAMILIES, assert_trains_like_the_model

SCHEDULES = {
    "phased": {"schedule": "phased", "layers_per_phase": 1},
    "pipelined": {"pipeline_stages": 2},
}


@pytest.mark.parametrize("schedule", ["phased", pytest.param("pipelined", marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_trains_like_the_model_on_the_cpu(family, schedule):
    assert_trains_like_the_model(family, backend="cpu", **SCHEDULES[schedule])
