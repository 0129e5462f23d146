"""Whole commands with Graphcore's settings files and checkpoints."""

import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from ipu_lm.cli import main
from tests.runs import ROOT, flags, log_of, metrics_of, only_error, squad, weights_of

pytestmark = pytest.mark.usefixtures("in_tmp_path")
FILE = ROOT / "tests/config/graphcore_presets.yml"


class StandInWandb:
    """Keeps artifacts in folders, by `project/name:latest`."""

    run = None

    def __init__(self):
        self.folders, self.types, self.logged_in, self.mode = {}, [], True, "online"

    def setup(self):
        return SimpleNamespace(settings=self, most_recent_active_run=None)

    def login(self, prompt=True, verify=True):
        assert not prompt
        return self.logged_in

    def init(self, project, **details):
        def log_artifact(artifact):
            copy = shutil.copytree(artifact.folders[0], f"server/{artifact.name}")
            self.folders[f"{project}/{artifact.name}:latest"] = copy

        def ignore(*arguments, **keywords):
            pass

        return SimpleNamespace(id="1", step=0, log=ignore, finish=ignore, log_artifact=log_artifact)

    def Artifact(self, name, type):
        self.types.append(type)
        folders = []
        return SimpleNamespace(name=name, folders=folders, add_dir=folders.append)

    def Api(self):
        return self

    def artifact(self, name):
        if name not in self.folders:
            raise ValueError("artifact not found")
        return SimpleNamespace(download=lambda: self.folders[name])


@pytest.fixture
def wandb(monkeypatch):
    stand_in = StandInWandb()
    monkeypatch.setitem(sys.modules, "wandb", stand_in)
    monkeypatch.delenv("WANDB_PROJECT", raising=False)
    return stand_in


def assert_starts_from_first_run(source):
    """With a rate of zero, the weights stay as they were loaded."""
    assert squad(load=source, output_dir="next", maximum=0, steps=1) == 0
    torch.testing.assert_close(weights_of("next"), weights_of("run"), rtol=0, atol=0)
    shutil.rmtree("next")


def test_their_file_runs_both_tasks_with_16_replicas_on_a_cpu(capsys):
    common = flags(dataset="synthetic", wandb=False, backend="cpu", do_eval=False)
    first = flags(config=FILE, output_dir="first", save="pretrained.npz")
    assert main(["pretrain", *common, *first]) == 0
    assert "with --precision float16" in capsys.readouterr().out
    assert len(log_of("first")) == 2
    assert squad(config=f"{FILE}:small", dataset="synthetic", wandb=False, steps=1) == 0
    output = capsys.readouterr().out
    assert output.count("io_tiles") == output.count("No effect on this task: mask_tokens") == 1
    second = flags(config=FILE, output_dir="second", load="pretrained.npz", maximum=0)
    assert main(["pretrain", *common, *second]) == 0
    rounded = {name: tensor.half().float() for name, tensor in weights_of("first").items()}
    torch.testing.assert_close(weights_of("second"), rounded, rtol=0, atol=0)


def test_a_save_reads_back_identically_and_can_be_made_without_training():
    assert squad(save="saved.npz", do_eval=True) == 0
    assert_starts_from_first_run("saved.npz")
    assert squad(load="saved.npz", output_dir="scored", do_train=False, do_eval=True) == 0
    assert metrics_of("scored") == metrics_of("run")
    assert squad(load="run", save="converted", output_dir="other", do_train=False) == 0
    assert_starts_from_first_run("converted")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"save": "saved", "activation": "relu"}, "has ReLU, not GELU"),
        ({"save": "old.npz"}, "the file old.npz is in the way"),
        ({"save": "old.npz/inner"}, "the file old.npz is in the way"),
        ({"save": "wandb://a/b"}, "an artifact's name"),
        ({"load": "wandb://absent"}, "ipu-lm/absent:latest (artifact not found) or popxl-bert/"),
    ],
)
def test_refusals_come_before_training(capsys, wandb, changes, message):
    Path("old.npz").write_text("mine")
    assert squad(**changes) == 1
    assert message in only_error(capsys)
    assert not Path("run").exists()


def test_artifacts(capsys, wandb):
    assert squad(save="wandb://mine") == 0
    assert "use --load run/graphcore" in capsys.readouterr().out
    assert not wandb.folders
    assert squad(save="wandb://mine", wandb=True) == 0
    assert wandb.types == ["checkpoints"]
    assert_starts_from_first_run("wandb://mine:latest")
    wandb.folders["popxl-bert/theirs:v3"] = wandb.folders["team/b/c:latest"] = "server/mine"
    assert_starts_from_first_run("wandb://theirs:v3")
    assert_starts_from_first_run("wandb://team/b/c")
    for wandb.logged_in, wandb.mode in ((False, "online"), (True, "offline")):
        capsys.readouterr()
        assert squad(load="wandb://mine", output_dir="next") == 1
        assert "online and logged in" in only_error(capsys)
