"""The back end as a user of the command line meets it."""

from pathlib import Path

import pytest

from tests.runs import log_of, metrics_of, only_error, squad, weights_of
from tests.support import assert_same_tensors

pytestmark = pytest.mark.usefixtures("in_tmp_path")
POPTORCH = {"backend": "poptorch", "emulate": True, "layers_per_ipu": (1, 1), "data_parallel": 1}


def test_a_run_trains_and_scores_as_on_the_cpu():
    common = {"do_eval": True, "precision": "float32", "epsilon": 1e-3}
    assert squad(output_dir="cpu", **common) == 0
    assert squad(**POPTORCH, **common) == 0
    losses = [[line["loss"] for line in log_of(folder)] for folder in ("run", "cpu")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    assert_same_tensors(weights_of("run"), weights_of("cpu"))
    assert metrics_of("run") == pytest.approx(metrics_of("cpu"))


def test_compile_only_fills_the_cache_for_training_and_evaluation():
    assert squad(**POPTORCH, do_eval=True, compile_only=True) == 0
    assert len(list(Path("executables").iterdir())) == 2
    assert not Path("run/log.jsonl").exists()


def test_device_iterations_are_refused_before_compiling(capsys):
    assert squad(**POPTORCH, device_iterations=2, steps=4) == 1
    assert "rate varies" in only_error(capsys)
    assert not Path("executables").exists()
