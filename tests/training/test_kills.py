"""Real kills. benchmarks/kill_resume.py makes many more."""

import random
import sys

import pytest

from tests.kills import Experiment

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and SIGKILL")


@pytest.mark.parametrize(
    "task, processes, moments",
    [
        ("squad", 1, ["update", "save"]),
        ("sentiment", 1, ["save", "validation"]),
        ("pretrain", 1, ["update", "validation"]),
        ("pretrain", 2, ["save"]),
        pytest.param("finetune", 1, ["update"], marks=pytest.mark.slow),
    ],
)
def test_a_killed_run_ends_with_the_same_bits(tmp_path, task, processes, moments):
    experiment, chance = Experiment(task, tmp_path, processes), random.Random(task)
    if task == "pretrain":  # Its embeddings are tied, and its corpus is streamed past its end.
        assert experiment.expected["log"][-1]["epoch"] > 1
    for moment in moments:
        assert experiment.kill_and_resume(moment, chance) == []
