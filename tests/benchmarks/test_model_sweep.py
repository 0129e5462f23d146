"""The sweep gives each verdict when it is due."""

import os
import signal

import pytest
import torch

import ipu_lm
from benchmarks import model_sweep
from benchmarks.support.families import build, families, loss_and_gradients
from benchmarks.support.models_page import page


def test_one_gradient_that_is_one_percent_off_is_wrong():
    def verdict(factor):
        model, batch = build(families()["gpt2"])
        loss, gradients = loss_and_gradients(model, batch)
        gradients["transformer.h.0.ln_1.bias"] *= factor
        graph = ipu_lm.to_graph(model, batch)
        return model_sweep.compare(model, graph, batch, (loss, gradients), "cpu")

    assert verdict(1.0) == ("matches", "")
    outcome, why = verdict(1.01)
    assert outcome == "WRONG" and "h.0.ln_1.bias" in why


def test_a_gradient_that_is_not_finite_differs():
    found, expected = {"w": torch.tensor([float("nan")])}, {"w": torch.ones(1)}
    assert "gradient of w" in model_sweep.first_difference(found, expected)


@pytest.mark.parametrize("name", ["bert", "t5", "hubert"])
def test_rows_are_padded(name):
    _, batch = build(families()[name])
    assert len(set(batch["attention_mask"].sum(1).tolist())) == 5


def test_refusals_errors_and_deaths_are_told_apart_and_listed(tmp_path, monkeypatch):
    def refuse():
        raise ipu_lm.UserError("stage 'a' at /some/where.py:3: it branches. Do otherwise")

    failures = {
        "bert": refuse,
        "gpt2": lambda: 1 / 0,
        "t5": lambda: os.kill(os.getpid(), signal.SIGKILL),
    }
    sweep = model_sweep.Sweep(tmp_path / "results.jsonl", seconds=60, verbose=False)
    for name, fail in failures.items():
        monkeypatch.setattr(sweep, "_build_and_try", lambda *arguments, fail=fail: fail())
        sweep.try_family(families()[name], list(model_sweep.EXECUTIONS))

    text = page(sweep.results(), [*failures, "vit"])
    assert text.endswith("not been run on these 1:\n\n`vit`\n")
    assert "| refused | 1 | 1 | 1 |\n| crashed | 2 | 2 | 2 |" in text
    assert "| `bert` | refused | refused | refused | it branches |" in text
    assert "| `gpt2` | crashed | crashed | crashed | division by zero |" in text
