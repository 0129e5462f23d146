import base64
import logging
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import ipu_lm
from ipu_lm.backends.session import open_target
from ipu_lm.cli import main
from ipu_lm.tasks.catalogue import find_task
from ipu_lm.training.start import report_idle_settings
from tests.api.models import Head, Middle, Stem, graph_of
from tests.runs import flags, log_of, metrics_of, write_questions

pytestmark = pytest.mark.usefixtures("in_tmp_path")

SMALL = {"config": "demo", "steps": 2, "backend": "cpu"}


def test_a_task_function_does_what_its_command_does():
    write_questions("questions.jsonl")
    files = {"train_file": Path("questions.jsonl"), "validation_file": "questions.jsonl"}
    settings = {**SMALL, **files, "hidden_size": 16, "heads": 2, "global_batch_size": 8}
    assert main(["squad", *flags(**settings, output_dir="command")]) == 0
    result = ipu_lm.squad(**settings, output_dir="function")
    assert result.folder == Path("function").resolve()
    assert result.metrics == metrics_of("command")
    assert result.losses == [line["loss"] for line in log_of("command")]
    assert result.model.answer("Who?", "the fox").text in ("the", "fox", "the fox")


def test_sentiment_returns_a_classifier():
    result = ipu_lm.sentiment(**SMALL)
    assert 0 <= result.metrics["accuracy"] <= 1
    assert result.model.predict("a good film")[0].label in ("negative", "positive")


def test_pretrain_returns_a_model_that_fills_masks():
    result = ipu_lm.pretrain(**SMALL, do_eval=False)
    assert len(result.losses) == 2
    guesses = result.model(f"the {result.model.tokenizer.mask_token}")
    assert 0 < guesses[0]["score"] < 1


def test_an_unknown_setting_suggests_the_nearest():
    with pytest.raises(ipu_lm.UserError, match="did you mean global_batch_size"):
        ipu_lm.squad("demo", global_batch=3)


def test_a_tasks_plan_is_the_one_that_the_command_prints(capsys):
    settings = {"config": "demo", "backend": "poptorch", "target": "pod4"}
    plan = ipu_lm.plan("squad", **settings)
    assert not Path("runs").exists()
    assert main(["squad", "--plan", *flags(**settings)]) == 0
    assert str(plan) in capsys.readouterr().out


def test_a_plan_shows_itself_with_stage_names_as_text():
    name = "<b>$x$ & y</b>"
    graph = graph_of(**{"stem": Stem(), name: Middle(), "head": Head()})
    plan = ipu_lm.plan(graph, backend="popxl", target="pod4", global_batch_size=8)
    page = plan._repr_html_()
    assert name in str(plan)
    assert "<b>" not in page
    assert "&lt;b&gt;$x$ &amp; y&lt;/b&gt;</td>" in page
    assert base64.b64decode(re.search('base64,([^"]+)', page)[1]).startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("task", "flag"),
    [
        ("squad", "train_file"),
        ("squad", "validation_file"),
        ("sentiment", "aclimdb_path"),
        ("pretrain", "train_file"),
        ("pretrain", "validation_file"),
    ],
)
def test_a_mistyped_data_file_is_named_before_the_model_is_opened(task, flag):
    Path("model").mkdir()  # whose lack of a config.json would be the error
    with pytest.raises(ipu_lm.UserError, match=r"trian\.json: .*no such file"):
        getattr(ipu_lm, task)(**SMALL, hf_model="model", **{flag: "trian.json"})


@pytest.mark.parametrize(
    ("task", "idle", "beside"),
    [
        ("squad", {"dataset": "other"}, {"train_file": "a", "do_eval": False}),
        ("sentiment", {"dataset": "other"}, {"train_file": "a"}),
        ("sentiment", {"aclimdb_path": "a"}, {"train_file": "a", "validation_file": "a"}),
        ("sentiment", {"validation_file": "a"}, {"do_eval": False}),
        ("sentiment", {"label_column": "stars"}, {"aclimdb_path": "a"}),
        ("sentiment", {"learned_words": 9}, {"load": "a"}),
        ("sentiment", {"glove_words": 9}, {"glove_path": None}),
        ("pretrain", {"positive_words": "fine"}, {"masking_strategy": "skep", "lexicon": "a"}),
        ("pretrain", {"short_seq_prob": 0}, {"task_group_path": "a"}),
        ("pretrain", {"hack_old_data": True}, {"dataset": "other"}),
    ],
)
def test_a_setting_that_the_task_would_not_read_gets_a_warning(task, idle, beside, caplog):
    settings = find_task(task).settings(None, {**idle, **beside, "backend": "cpu"})
    with open_target(settings.execution) as target:
        report_idle_settings(settings, target)
    assert [message.rpartition(": ")[2] for message in caplog.messages] == list(idle)


def test_threads_share_a_predictor_which_names_its_back_end(capsys, monkeypatch):
    folder = ipu_lm.sentiment(**SMALL, do_eval=False).folder
    monkeypatch.setattr(logging.getLogger("ipu_lm"), "handlers", [])  # as in a new process
    capsys.readouterr()
    model, texts = ipu_lm.Classifier(folder, backend="cpu"), ["a good film", "dull"] * 10
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(model.predict, texts)) == list(map(model.predict, texts))
    assert capsys.readouterr().out.count("Back end: cpu") == 1
