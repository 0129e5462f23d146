"""Which precision a run takes on a CPU."""

import json
import re
from pathlib import Path

import pytest

from ipu_lm.backends.session import open_target
from ipu_lm.backends.torch import device
from ipu_lm.core.cpu import Cpu
from ipu_lm.program.settings import ExecutionSettings
from ipu_lm.training import trainer
from tests.runs import ROOT, squad

pytestmark = pytest.mark.usefixtures("in_tmp_path")


@pytest.fixture
def cpu_with(monkeypatch):
    return lambda *features: monkeypatch.setattr(
        device, "this_cpu", lambda: Cpu("", "", frozenset(features))
    )


@pytest.mark.parametrize(
    "feature, settings, expected",
    [
        ("avx512_bf16", {"precision": "auto"}, "float32"),
        ("avx512_bf16", {"precision": "fastest"}, "bfloat16"),
        ("avx2", {"precision": "fastest"}, "float32"),
        ("avx512_bf16", {"precision": "fastest", "backend": "popxl", "emulate": True}, "float16"),
    ],
)
def test_fastest_is_bfloat16_on_a_cpu_that_has_it(feature, settings, expected, cpu_with):
    cpu_with(feature)
    with open_target(ExecutionSettings(**{"backend": "cpu", **settings})) as target:
        assert target.precision == expected


def test_the_presets_of_real_models_are_the_fastest():
    for path in (ROOT / "configs").glob("*/*.yml"):
        is_real = not re.search("demo|tiny|lstm", path.stem)
        assert ("precision: fastest" in path.read_text()) == is_real, path


def precision_of_run(capsys, **flags):
    assert squad(steps=1, **flags) == 0
    printed = "".join(capsys.readouterr())
    assert "Matrix products: " in printed
    return re.search(r"Back end: .*, (\w+)", printed)[1]


@pytest.mark.parametrize("first, then", [("avx2", "avx512_bf16"), ("avx512_bf16", "avx2")])
def test_fastest_keeps_a_runs_precision_on_another_cpu(first, then, cpu_with, capsys):
    cpu_with(first)
    began = precision_of_run(capsys, precision="fastest")
    cpu_with(then)
    assert precision_of_run(capsys, precision="fastest") == began
    assert precision_of_run(capsys, precision="fastest", output_dir="new") != began


@pytest.mark.parametrize("asked, kept", [("auto", "float32"), ("bfloat16", "bfloat16")])
def test_also_if_its_checkpoint_names_no_precision(asked, kept, cpu_with, capsys, monkeypatch):
    whole = trainer.Trainer._metadata
    monkeypatch.setattr(
        trainer.Trainer,
        "_metadata",
        lambda *given: {k: v for k, v in whole(*given).items() if k != "precision"},
    )
    precision_of_run(capsys, precision=asked)
    cpu_with("avx512_bf16" if kept == "float32" else "avx2")
    for number, place in enumerate(("run", *Path("run/checkpoints").glob("step-*"))):
        continued = {"resume_from": place, "output_dir": f"next{number}"}
        assert precision_of_run(capsys, precision="fastest", **continued) == kept
    assert precision_of_run(capsys, precision="fastest") == kept


def test_bfloat16_learns_as_float32_does():
    losses = {}
    for precision in "float32", "bfloat16":
        assert squad(precision=precision, output_dir=precision, dropout_prob=0.1) == 0
        lines = Path(precision, "log.jsonl").read_text().splitlines()
        losses[precision] = [json.loads(line)["loss"] for line in lines]
    assert losses["bfloat16"] == pytest.approx(losses["float32"], rel=0.01)
    assert losses["bfloat16"] != losses["float32"]
