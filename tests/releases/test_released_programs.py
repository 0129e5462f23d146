"""Programs and command lines that were written for a release work unchanged."""

import dataclasses
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Literal

import numpy as np
import pytest
import torch
import yaml

import ipu_lm
from ipu_lm import task_kit
from tests.releases import user
from tests.releases.record import HERE, RECORDED, RELEASES, unpack_project

# What each page's code leaves in its variables, or prints last.
EFFECTS = {
    "api": lambda names, last: names["result"].metrics["f1"] > 30 and float(last) < 0.01,
    "checkpoints": lambda names, last: torch.equal(
        names["model"].qa_outputs.bias, names["weights"]["head.span.bias"]
    ),
    "from-graphcore": lambda names, last: np.load("new.npz")["weight"].tolist() == [1, 1],
    "sentiment": lambda names, last: last.startswith("negative"),
    "squad-data": lambda names, last: "'f1': 100" in last,
    "your-own-model": lambda names, last: (
        (names["logits"].argmax(1) == names["data"]["label"].numpy()).mean() > 0.8
    ),
}
SLOW_PAGES = ("api", "sentiment")  # They train the demos.


@pytest.mark.usefixtures("forget_registrations")
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(
            page,
            id=f"{page.parents[1].name}-{page.stem}",
            marks=pytest.mark.slow if page.stem in SLOW_PAGES else (),
        )
        for page in sorted(RECORDED.glob("*/manual/*.txt"))
    ],
)
def test_the_code_of_a_released_manual_runs(page, in_tmp_path, capsys):
    unpack_project(page.parents[1].name, in_tmp_path)
    shutil.copytree(*Path("finished/squad").iterdir(), "runs/my-run")
    np.savez("old.npz", ckpt={"weight": np.ones(2)})
    torch.manual_seed(0)
    names = {"__name__": "__main__"}
    exec(compile(page.read_text("utf-8"), page, "exec"), names)
    *_, last = ["", *capsys.readouterr().out.splitlines()]
    assert EFFECTS[page.stem](names, last)


def promises_in(path):
    """Each line of a command_line.txt as its subject, its fixed part and its set of choices."""
    text = re.sub("(?m)^#.*", "", path.read_text("utf-8"))
    return [
        (subject, *_fixed_and_extensible(line))
        for heading, body in re.findall(r"^\[(.*)\]\n([^\[]*)", text, re.M)
        for subject in heading.split()
        for line in body.splitlines()
        if line
    ]


def _fixed_and_extensible(line):
    """A setting may gain spellings and choices, and a list may gain entries."""
    if setting := re.fullmatch(r"(\w+) +(--\w+)((?: --\w+)*) ([^ ,]+)(.*)", line):
        section, flag, aliases, kinds, bounds_and_default = setting.groups()
        return (section, flag, bounds_and_default), {*aliases.split(), *kinds.split("|")}
    title, _, entries = line.partition(":")
    return title, set(entries.split())


@pytest.mark.parametrize("release", RELEASES)
def test_every_released_command_flag_choice_and_default_stays(release):
    """tests/api/test_command_line.py holds today's list to the code."""
    today = promises_in(HERE.parent / "api/command_line.txt")
    released = promises_in(RECORDED / release / "command_line.txt")
    assert len(released) > 300
    assert [
        (subject, fixed, words)
        for subject, fixed, words in released
        if not any((subject, fixed) == line[:2] and words <= line[2] for line in today)
    ] == []


def test_the_emulator_installs_from_its_documented_name():
    code = (
        "import ipu_lm.emulator; ipu_lm.emulator.install(); import popart; print(popart.__file__)"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=HERE.parents[1], text=True)
    assert printed.startswith(ipu_lm.__path__[0])


@dataclasses.dataclass(frozen=True)
class Validation:
    eval_steps: str = task_kit.option("never", "means something else to this user")
    early_stopping_patience: float = task_kit.option(0.5, "and so does this")


@dataclasses.dataclass(frozen=True)
class Factory:
    pipeline_stages: Literal["few", "many"] = task_kit.option("few", "of the user's own factory")


@pytest.mark.parametrize("section", ["validation", "checks"])
def test_a_users_sections_and_options_win_over_newer_ones_of_ours(section, in_tmp_path):
    fields = [(section, Validation), ("factory", Factory)]
    settings = dataclasses.make_dataclass("Own", fields, bases=(user.Settings,), frozen=True)
    seen = []

    class Watching(user.Fit):
        def __init__(self, settings):
            super().__init__(settings)
            seen.append((getattr(settings, section), settings.factory))

    common = {"steps": 4, "global_batch_size": 8, "backend": "cpu", "wandb": False}
    own = {"eval_steps": "daily", "early_stopping_patience": -1.5, "pipeline_stages": "many"}
    plain = task_kit.run_task(Watching, settings, **common, output_dir="plain")
    result = task_kit.run_task(Watching, settings, **common, **own, output_dir="own")

    assert seen == [(Validation(), Factory()), (Validation("daily", -1.5), Factory("many"))]
    assert len(result.losses) == 4 and result.losses == plain.losses
    assert len((result.folder / "validation.jsonl").read_text().splitlines()) == 2
    stored = yaml.safe_load((result.folder / "config.yml").read_text())
    assert stored[section] == {"eval_steps": "daily", "early_stopping_patience": -1.5}


@pytest.mark.parametrize(
    ("section", "folder"), [("validation", "own-fit-4da2a5c6"), ("checks", "own-fit-bd494b59")]
)
def test_such_options_name_the_default_folder_as_they_did(section, folder, in_tmp_path):
    """Release 035b6ea gave these names. It left a section called `validation` out of the hash."""
    fields = [(section, Validation), ("factory", Factory)]
    settings = dataclasses.make_dataclass("Own", fields, bases=(user.Settings,), frozen=True)
    own = {"eval_steps": "daily", "pipeline_stages": "many"}
    result = task_kit.run_task(user.Fit, settings, steps=1, backend="cpu", wandb=False, **own)
    assert result.folder.name == folder
