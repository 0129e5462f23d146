"""A task written outside the package, with public names alone."""

import dataclasses

import numpy as np
import pytest
import torch
from torch import nn

from graphs import Graph, Stream
from ipu_lm import task_kit

POINTS = np.linspace(-1, 1, 8, dtype=np.float32)[:, None]


class Line(nn.Linear):
    def forward(self, point, weight):
        return {"loss": (super().forward(point) - 2 * point).square().sum(-1) * weight}


def fill(rows):
    weights = np.full(len(rows), 1 / len(rows), np.float32)
    return {"point": POINTS[[index for (index,) in rows]], "weight": weights}


class Fit(task_kit.Task):
    outputs = ("loss",)

    def __init__(self, settings):
        number = Stream((), torch.float32)
        inputs = {"point": Stream((1,), torch.float32), "weight": number}
        with torch.device("meta"):
            self.graph = Graph({"line": Line(1, 1, bias=False)}, inputs, {"loss": number})
        self.batch_size = settings.training.global_batch_size

    def feed(self):
        return task_kit.PackedFeed(np.ones(8, int), fill, "points", 1, 1, self.batch_size, 0)

    def evaluation(self):
        return self

    def score(self, infer, step):
        ((_, outputs),) = infer([(index,) for index in range(8)], fill)
        return task_kit.Scores({"error": float(outputs["loss"].sum())})

    def initial_weights(self, source):
        return {"line.weight": torch.zeros(1, 1)}

    def export(self, folder, weights, write):
        slope = float(weights["line.weight"])
        if write:
            task_kit.write_folder(folder, {"slope.txt": str(slope).encode()})


def test_it_trains_exports_and_is_not_trained_twice(in_tmp_path):
    sgd = {"optimizer": "sgd", "weight_decay": 0, "gradient_clipping": 0, "function": "constant"}
    flags = {"steps": 3, "global_batch_size": 8, "learning_rate": 0.5, "wandb": False, **sgd}
    result = task_kit.run_task(Fit, backend="cpu", **flags)
    variance = float(np.mean(POINTS**2))
    gap = 2 * (1 - variance) ** 3  # each step closes this share of the gap to a slope of 2
    assert float((result.folder / "model/slope.txt").read_text()) == pytest.approx(2 - gap)
    assert result.metrics == {"error": pytest.approx(variance * gap**2, rel=1e-4)}
    log = (result.folder / "log.jsonl").read_text()
    assert task_kit.run_task(Fit, backend="cpu", **flags) == result
    assert (result.folder / "log.jsonl").read_text() == log


def test_it_has_settings_of_its_own_and_hears_of_idle_ones(in_tmp_path, capsys):
    @dataclasses.dataclass(frozen=True)
    class Chart:
        colour: str = task_kit.option("red", "of the line")

    @dataclasses.dataclass(frozen=True)
    class Settings(task_kit.RunSettings):
        chart: Chart

        def idle_settings(self):
            yield not self.actions.do_eval, ("colour",), "with no scores"

    flags = {"colour": "blue", "do_eval": False, "wandb": False, "backend": "cpu"}
    result = task_kit.run_task(Fit, Settings, **flags)
    assert "colour: blue" in (result.folder / "config.yml").read_text()
    assert "No effect with no scores: colour" in capsys.readouterr().out
