"""A task written outside the package, with public names alone."""

import dataclasses
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from graphs import Graph, Stream
from ipu_lm import UserError, task_kit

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


QUIET = {"steps": 2, "wandb": False, "backend": "cpu"}


class Sized(Line):
    def forward(self, point, weight):
        return {**super().forward(point, weight), "size": point[:, 0].abs()}


class MeanSize:
    outputs = ("size",)

    def score(self, infer, step):
        ((_, outputs),) = infer([(index,) for index in range(8)], fill)
        return task_kit.Scores({"size": outputs["size"].mean(), "undefined": np.float32("nan")})


def test_a_monitor_may_read_other_outputs_and_score_with_numpy(in_tmp_path):
    class Watched(Fit):
        def __init__(self, settings):
            super().__init__(settings)
            outputs = dict.fromkeys(["loss", "size"], self.graph.outputs["loss"])
            self.graph = Graph({"line": Sized(1, 1, bias=False)}, self.graph.inputs, outputs)

        def monitor(self, feed):
            return task_kit.Monitor(self, 1, "error")

        def evaluation(self):
            return MeanSize()

    folder = task_kit.run_task(Watched, **QUIET).folder
    expected = {"size": pytest.approx(4 / 7), "undefined": None}
    assert json.loads((folder / "metrics.json").read_text()) == expected
    assert len((folder / "validation.jsonl").read_text().splitlines()) == 2


def test_an_export_that_failed_halfway_is_made_again(in_tmp_path):
    class Faulty(Fit):
        def export(self, folder, weights, write):
            folder.mkdir()
            raise KeyError("a mistake in the user's export")

    with pytest.raises(KeyError):
        task_kit.run_task(Faulty, output_dir="run", **QUIET)
    task_kit.run_task(Fit, output_dir="run", **QUIET)
    assert Path("run/model/slope.txt").is_file()


def test_a_missing_method_is_named_before_training(in_tmp_path):
    class Unscored(Fit):
        evaluation = task_kit.Task.evaluation

    with pytest.raises(UserError, match=r"Unscored has no evaluation\(\)"):
        task_kit.run_task(Unscored, **QUIET)
    with pytest.raises(TypeError, match="export"):
        task_kit.run_task(type("Bare", (task_kit.Task,), {"__init__": Fit.__init__}), **QUIET)


def test_any_fingerprint_resumes_and_any_path_is_written(in_tmp_path):
    class Loose(Fit):
        def feed(self):
            return task_kit.PackedFeed(np.ones(8, int), fill, ("points", 8), 1, 1, 8, 0)

    assert task_kit.run_task(Loose, **QUIET) == task_kit.run_task(Loose, **QUIET)
    task_kit.write_folder("named", {"a.txt": b"text"})
    assert Path("named/a.txt").read_text() == "text"


def settings_with(annotation):
    field = "width", annotation, task_kit.option(None, "of the line")
    section = dataclasses.make_dataclass("Chart", [field], frozen=True)
    bases = (task_kit.RunSettings,)
    return dataclasses.make_dataclass("Settings", [("chart", section)], bases=bases, frozen=True)


def test_an_option_of_an_unknown_kind_is_named():
    with pytest.raises(TypeError, match="the option width is"):
        task_kit.run_task(Fit, settings_with(Path), width="wide", **QUIET)


@pytest.mark.skipif(sys.version_info < (3, 10), reason="has no | for types")
def test_an_option_may_be_a_union_written_with_a_bar(in_tmp_path):
    result = task_kit.run_task(Fit, settings_with(int | None), width="3", **QUIET)
    assert "width: 3\n" in (result.folder / "config.yml").read_text()
