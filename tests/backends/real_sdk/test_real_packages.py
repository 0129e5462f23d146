"""Both IPU back ends under the SDK's own Python packages, whose compiled parts are stand-ins.

Those check arguments, shapes, types and the order of calls, and compute no values. They change
torch as they are imported, so each back end's cases share a process of their own.
"""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[3]
BUILT_IN = ("span", "span in float32", "classifier", "pretraining")
# An encoder, a decoder, an encoder-decoder, a vision model and an audio model.
FAMILIES = ("bert", "llama", "t5", "vit", "wav2vec2")
CASES = {"popxl": (*BUILT_IN, *FAMILIES), "poptorch": (*BUILT_IN, "lstm", *FAMILIES)}


@pytest.fixture(scope="module")
def failures(sdk_tables, tmp_path_factory):
    """Give a back end's traceback for each case, or None where it passed."""
    packages = sdk_tables / "real-python"
    if not packages.is_dir():
        pytest.skip(f"{packages} is absent, so the SDK's own Python packages are not run")

    @functools.lru_cache(maxsize=None)
    def run(backend):
        report = tmp_path_factory.mktemp(backend) / "failures.json"
        command = ["-m", "tests.backends.real_sdk.life_cycle", packages, backend, report]
        environment = {**os.environ, "PYTHONPATH": str(ROOT)}
        subprocess.run([sys.executable, *command, *CASES[backend]], env=environment, check=True)
        return json.loads(report.read_text())

    return run


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info < (3, 9), reason="PopART's stand-in needs Python 3.9")
@pytest.mark.parametrize("case", CASES["popxl"])
def test_a_graph_trains_evaluates_and_resumes_under_the_real_popxl(failures, case):
    assert failures("popxl")[case] is None, failures("popxl")[case]


@pytest.mark.skipif(not torch.__version__.startswith("2.0."), reason="PopTorch needs torch 2.0")
@pytest.mark.parametrize("case", CASES["poptorch"])
def test_a_graph_trains_evaluates_and_resumes_under_the_real_poptorch(failures, case):
    assert failures("poptorch")[case] is None, failures("poptorch")[case]
