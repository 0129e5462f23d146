"""A task written outside the package, with public names alone."""

import numpy as np
import pytest
import torch
from torch import nn

import ipu_lm
from graphs import Graph, Stream

POINTS = np.linspace(-1, 1, 8, dtype=np.float32)[:, None]


class Line(nn.Linear):
    def forward(self, point, weight):
        return {"loss": (super().forward(point) - 2 * point).square().sum(-1) * weight}


def fill(rows):
    weights = np.full(len(rows), 1 / len(rows), np.float32)
    return {"point": POINTS[[index for (index,) in rows]], "weight": weights}


class Fit(ipu_lm.Task):
    outputs = ("loss",)

    def __init__(self, settings):
        number = Stream((), torch.float32)
        inputs = {"point": Stream((1,), torch.float32), "weight": number}
        with torch.device("meta"):
            self.graph = Graph({"line": Line(1, 1, bias=False)}, inputs, {"loss": number})
        self.batch_size = settings.training.global_batch_size

    def feed(self):
        return ipu_lm.PackedFeed(np.ones(8, int), fill, "points", 1, 1, self.batch_size, 0)

    def evaluation(self):
        return self

    def score(self, session, step):
        outputs = session.run(fill([(index,) for index in range(8)]))
        return ipu_lm.Scores({"error": float(outputs["loss"].sum())})

    def initial_weights(self, source):
        return {"line.weight": torch.zeros(1, 1)}

    def export(self, folder, weights, write):
        folder.mkdir(exist_ok=True)
        np.save(folder / "slope", weights["line.weight"])


def test_it_trains_exports_and_is_not_trained_twice(in_tmp_path):
    sgd = {"optimizer": "sgd", "weight_decay": 0, "gradient_clipping": 0, "function": "constant"}
    flags = {"steps": 3, "global_batch_size": 8, "learning_rate": 0.5, "wandb": False, **sgd}
    result = ipu_lm.run_task(Fit, backend="cpu", **flags)
    variance = float(np.mean(POINTS**2))
    gap = 2 * (1 - variance) ** 3  # each step closes this share of the gap to a slope of 2
    assert np.load(result.folder / "model/slope.npy") == pytest.approx(2 - gap)
    assert result.metrics == {"error": pytest.approx(variance * gap**2, rel=1e-4)}
    log = (result.folder / "log.jsonl").read_text()
    assert ipu_lm.run_task(Fit, backend="cpu", **flags) == result
    assert (result.folder / "log.jsonl").read_text() == log
