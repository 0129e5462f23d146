"""Every task validates as it trains, stops early, and keeps the model that it finished with."""

import itertools
import json
import os
import shutil
from pathlib import Path

import pytest

import ipu_lm
from ipu_lm.cli import main
from ipu_lm.interop.tokenizer import tokenizer_from_vocabulary
from ipu_lm.tasks.squad import metric, synthetic
from ipu_lm.training.checkpoints import latest_checkpoint
from tests.kills import TASKS, small_command
from tests.runs import log_of, metrics_of, only_error, squad

pytestmark = pytest.mark.usefixtures("in_tmp_path")

QUESTION = "Where does the fox live?", "The fox lives near the harbour."


def exported():
    return {path.name: path.read_bytes() for path in Path("run/model").iterdir()}


def validated_steps():
    return [line["step"] for line in log_of(name="validation.jsonl")]


@pytest.fixture
def falling_f1(monkeypatch):
    """The first validation is the best, as it seldom is in so few steps."""
    scores = itertools.count(50, -1)
    monkeypatch.setattr(metric, "score", lambda *_: {"f1": next(scores)})


def test_squad_exports_and_scores_its_best_weights_by_f1():
    """The rate rises until training goes wrong."""
    rate = {"maximum": 0.3, "warmup_proportion": 1}
    assert squad(eval_steps=2, steps=9, do_eval=True, **rate) == 0
    lines = log_of(name="validation.jsonl")
    assert validated_steps() == [2, 4, 6, 8, 9]
    best = max(reversed(lines), key=lambda line: line["f1"])
    assert latest_checkpoint("run/best").state.step == best.pop("step") < 9
    assert metrics_of() == best

    assert squad(load="run/model", output_dir="scored", do_train=False, do_eval=True) == 0
    assert metrics_of("scored") == best


def test_squad_does_not_validate_unless_asked():
    assert squad(do_eval=True) == 0
    assert not {"best", "validation.jsonl"} & set(os.listdir("run"))


@pytest.mark.parametrize("again", ["as it was", "no eval_steps", "no best", "no last checkpoint"])
def test_repeating_a_finished_run_keeps_its_model(again, falling_f1):
    assert squad(eval_steps=2) == 0
    before = exported()
    if again in ("no best", "no last checkpoint"):
        shutil.rmtree("run/best" if again == "no best" else "run/checkpoints/step-5")
    assert squad(eval_steps=2 if again == "as it was" else None, do_eval=True) == 0
    assert exported() == before


def test_a_finished_run_keeps_its_model_when_remaking_a_lost_checkpoint_is_stopped(falling_f1):
    assert squad(eval_steps=2) == 0
    before = exported()
    shutil.rmtree("run/checkpoints/step-5")
    os.rename("run/best/step-2", "run/checkpoints/step-2")
    shutil.rmtree("run/checkpoints/step-4")
    assert squad(max_hours=1e-9) == squad() == 0
    assert exported() == before


def test_a_run_that_stops_validating_on_the_way_exports_its_last_weights(falling_f1):
    for _ in range(2):
        assert squad(eval_steps=1, max_hours=1e-9) == 0
    assert os.listdir("run/best") == ["step-1"]
    assert squad() == squad(output_dir="plain") == 0
    assert exported() == {path.name: path.read_bytes() for path in Path("plain/model").iterdir()}


@pytest.mark.parametrize("task", TASKS)
def test_every_task_stops_early_and_stays_finished(task, capsys):
    """At a rate of 0 the second validation is no better than the first."""
    command = small_command(task, ".", maximum=0, eval_steps=2)
    assert main([*command, "--early_stopping_patience", "1"]) == 0
    assert (len(log_of()), validated_steps()) == (4, [2, 4])
    assert Path("run/metrics.json").exists() and exported()
    assert main(command) == 0
    assert "already complete, at step 4" in capsys.readouterr().out


def test_an_unfinished_runs_checkpoint_answers_as_its_export_would(capsys):
    assert squad(steps=2, save_steps=1) == 0
    expected = ipu_lm.QuestionAnswerer("run", backend="cpu").answer(*QUESTION)
    shutil.rmtree("run/model")
    shutil.copytree("run/checkpoints/step-2", "copied")
    for folder in "run/checkpoints", "copied":
        assert ipu_lm.QuestionAnswerer(folder, backend="cpu").answer(*QUESTION) == expected

    capsys.readouterr()
    asked = ["--question", QUESTION[0], "--passage", QUESTION[1]]
    assert main(["answer", "--model", "run/checkpoints/step-1", *asked]) == 0
    assert json.loads(capsys.readouterr().out)["score"] != round(expected.score, 4)
    assert main(["classify", "--model", "copied", "--text", "fine"]) == 1
    assert "is not a checkpoint of ipu-lm sentiment" in only_error(capsys)


ENCODER = {"architecture": "encoder", "learned_words": 0, "embed_size": None, "heads": 2}


@pytest.mark.parametrize("model", [{}, ENCODER], ids=["lstm", "encoder"])
def test_the_best_checkpoint_classifies_as_the_export_does(model, capsys):
    assert main(small_command("sentiment", ".", **model)) == 0
    expected = ipu_lm.Classifier("run", backend="cpu").predict(["not bad", "a dull film"])
    for _ in "beside its model", "alone":
        found = ipu_lm.Classifier("run/best", backend="cpu").predict(["not bad", "a dull film"])
        assert found == expected
        shutil.rmtree("run/model", ignore_errors=True)
    if not model:
        Path("data.jsonl").write_text(Path("data.jsonl").read_text().replace("film", "play"))
        with pytest.raises(ipu_lm.UserError, match="training data and word vectors"):
            ipu_lm.Classifier("run/best", backend="cpu")


@pytest.mark.parametrize("task", ["squad", "sentiment"])
def test_load_notices_a_checkpoint_of_another_vocabulary(task, capsys):
    words = synthetic.vocabulary()
    tokenizer_from_vocabulary(words).save_pretrained("first")
    tokenizer_from_vocabulary(words[::-1]).save_pretrained("second")
    common = {"steps": 1, "do_eval": False, **(ENCODER if task == "sentiment" else {})}
    assert main(small_command(task, ".", tokenizer="first", **common)) == 0
    shutil.rmtree("run/model")
    for name in "first", "second":
        changes = {"tokenizer": name, "load": "run", "output_dir": f"{name} run", **common}
        assert main(small_command(task, ".", **changes)) == 0
        assert ("another vocabulary" in capsys.readouterr().out) == (name == "second")


def test_pretraining_says_why_it_cannot_gain_a_validation_file(capsys):
    assert main(small_command("pretrain", ".", validation_file=None, max_hours=1e-9)) == 0
    assert main(small_command("pretrain", ".")) == 1
    assert "--validation_file changes the training data" in only_error(capsys)


def test_scores_of_earlier_weights_go_when_training_goes_on():
    assert squad(max_hours=1e-9) == squad(do_train=False, do_eval=True) == 0
    assert {"metrics.json", "predictions.json"} <= set(os.listdir("run"))
    assert squad() == 0
    assert not {"metrics.json", "predictions.json"} & set(os.listdir("run"))
