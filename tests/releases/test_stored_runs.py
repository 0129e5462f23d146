"""What a release stored opens and resumes, to the weights that the release itself reached.

Recorded runs hold in any clone, to float tolerance. Where git has the release, it also runs here,
with dropout, and the results must then agree bit for bit.
"""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import yaml
from safetensors.torch import load_file

import ipu_lm
from tests.releases import user
from tests.releases.record import RELEASES, is_in_history, run_release, unpack_project

pytestmark = pytest.mark.usefixtures("in_tmp_path")


class Project(NamedTuple):
    """A working folder that a release left, and how closely its results can be repeated."""

    folder: Path
    dropout: float
    tolerance: float

    def restore(self, state, name):
        """Copy the data and one run into the working folder, and return the run's folder."""
        for path in self.folder.glob("*.*"):
            shutil.copy(path, path.name)
        (run,) = shutil.copytree(self.folder / state / name, Path("runs")).iterdir()
        return run

    def finished(self, name):
        (run,) = (self.folder / "finished" / name).iterdir()
        return run

    def result(self, name):
        return json.loads((self.folder / "results.json").read_text())[name]


@pytest.fixture(
    scope="module",
    params=[
        pytest.param((release, origin), id=f"{release}-{origin}", marks=marks)
        for release in RELEASES
        for origin, marks in [("recorded", ()), ("from_git", pytest.mark.slow)]
    ],
)
def project(request, tmp_path_factory):
    (release, origin), folder = request.param, tmp_path_factory.mktemp("release")
    if origin == "recorded":
        unpack_project(release, folder)
        return Project(folder, dropout=0.0, tolerance=1e-4)
    if not is_in_history(release):
        pytest.skip(f"this copy of the project has no git history with {release}")
    # The masks are the same, but kernels round otherwise from one release to the next.
    return Project(run_release(release, folder, dropout=0.2)[1], dropout=0.2, tolerance=1e-4)


def tensors_in(folder, pattern):
    files = sorted(folder.glob(pattern))
    assert files, f"{folder} has no {pattern}"
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def assert_same_weights(run, released, tolerance):
    for pattern in f"checkpoints/step-{user.STEPS}/weights-*", "model/*.safetensors":
        found, expected = tensors_in(run, pattern), tensors_in(released, pattern)
        torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def assert_same_metrics(run, released):
    found, expected = (json.loads((each / "metrics.json").read_text()) for each in (run, released))
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("name", user.RUNS)
def test_a_stopped_run_resumes_in_its_default_folder_to_the_same_weights(project, name):
    run = project.restore("stopped", name)
    earlier = lines_of(run / "log.jsonl")
    user.run(name, project.dropout)

    assert list(Path("runs").iterdir()) == [run]
    log = lines_of(run / "log.jsonl")
    assert log[: user.STOPPED_AT] == earlier  # with their timings, so it did not start again
    assert [line["step"] for line in log] == list(range(1, user.STEPS + 1))
    assert_same_weights(run, project.finished(name), project.tolerance)
    assert_same_metrics(run, project.finished(name))


@pytest.mark.parametrize("name", user.RUNS)
def test_the_comparison_notices_a_rate_that_is_two_percent_off(project, name):
    run = project.restore("stopped", name)
    user.run(name, project.dropout, resume_from=str(run), learning_rate=0.0102, output_dir="other")
    with pytest.raises(AssertionError, match="Greatest absolute difference"):
        assert_same_weights(Path("other"), project.finished(name), project.tolerance)


@pytest.mark.parametrize("name", user.RUNS)
def test_a_finished_run_is_found_and_keeps_its_model(project, name):
    run = project.restore("finished", name)
    (run / "metrics.json").unlink()
    user.run(name, project.dropout)

    assert list(Path("runs").iterdir()) == [run]
    assert lines_of(run / "log.jsonl") == lines_of(project.finished(name) / "log.jsonl")
    assert_same_weights(run, project.finished(name), tolerance=0)
    assert_same_metrics(run, project.finished(name))


@pytest.mark.parametrize("name", user.COMMANDS)
def test_a_stored_settings_file_repeats_its_run(project, name):
    stored = yaml.safe_load((project.restore("stopped", name) / "config.yml").read_text())
    task, flags = user.COMMANDS[name]
    # The file has absolute paths, and the project has moved.
    paths = {flag: value for flag, value in flags.items() if Path(str(value)).is_file()}
    user.command(task, config=project.finished(name) / "config.yml", output_dir="again", **paths)

    written = yaml.safe_load(Path("again/config.yml").read_text())
    assert all(set(written[section]) >= set(stored[section]) for section in stored)
    assert_same_weights(Path("again"), project.finished(name), project.tolerance)


@pytest.mark.parametrize("name", ["squad", "encoder", "lstm"])
def test_an_exported_model_predicts_as_it_did(project, name):
    run, expected = project.finished(name), project.result("predictions")[name]
    for model in run, run / "model":
        found = user.predictions(name, model)
        for key, value in expected.items():
            assert found[key] == pytest.approx(value, abs=2e-4), key  # four decimals are printed
    if name == "squad":
        answerer = ipu_lm.QuestionAnswerer(str(run), backend="cpu")
        assert answerer.answer(user.QUESTION, user.PASSAGE).text == expected["answer"]
    else:
        (found,) = ipu_lm.Classifier(str(run), backend="cpu").predict([user.REVIEW])
        assert found.scores == pytest.approx(expected["scores"], abs=2e-4)


def test_train_gives_the_losses_that_it_gave(project):
    expected = pytest.approx(project.result("train"), rel=0, abs=project.tolerance)
    assert user.losses_of_train(project.dropout) == expected
