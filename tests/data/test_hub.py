"""The hub path, against data set folders and a loopback server."""

import io
import json
from pathlib import Path

import datasets
import pyarrow
import pyarrow.parquet
import pytest
from huggingface_hub import constants

from ipu_lm.core.errors import UserError
from ipu_lm.tasks.squad.questions import Answer, Question, load_hub_questions
from tests.hub import BAD_TOKEN, GATED, once, serving

NAME, SHARD = "rajpurkar/squad", "plain_text/train-00000-of-00001.parquet"
EXPECTED = [Question("a", "Who?", " The fox.", (Answer("fox", 5),))]
ANSWERS = {"text": ["fox"], "answer_start": [5]}
RECORD = {"id": "a", "question": "Who?", "context": " The fox.", "answers": ANSWERS}
CARD = """---
configs:
- config_name: plain_text
  data_files:
  - {split: train, path: plain_text/train-*}
---
"""


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([RECORD]), table := io.BytesIO())
    files = {"README.md": CARD.encode(), SHARD: table.getvalue()}
    with serving(files, tmp_path, monkeypatch) as server:
        yield server


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "squad").mkdir()
    (tmp_path / "squad" / "train.jsonl").write_text(json.dumps(RECORD))
    return str(tmp_path / "squad")


def test_a_data_set_folder_opens_and_a_missing_split_is_named(folder):
    assert load_hub_questions(folder, "train", for_training=True) == EXPECTED
    with pytest.raises(UserError, match="validation"):
        load_hub_questions(folder, "validation", for_training=False)


def test_a_data_sets_script_is_not_run_even_if_the_user_would_agree(folder, monkeypatch):
    Path(folder, "squad.py").write_text("raise SystemExit('it ran')")
    monkeypatch.setattr("builtins.input", lambda prompt: "y")
    with pytest.raises(UserError, match=r"script|custom code"):
        load_hub_questions(folder, "train", for_training=True)


@pytest.mark.parametrize("has_splits", [False, True])
def test_a_save_to_disk_folder_opens(tmp_path, has_splits):
    data, saved = datasets.Dataset.from_list([RECORD]), str(tmp_path / "saved")
    (datasets.DatasetDict(train=data) if has_splits else data).save_to_disk(saved)
    assert load_hub_questions(saved, "train", for_training=True) == EXPECTED
    with pytest.raises(UserError, match=r"split.* validation.*--validation_file"):
        load_hub_questions(saved, "validation", for_training=False)


@pytest.mark.parametrize(
    "fault, cause",
    [
        (403, "HTTP 403"),
        (404, "HTTP 404"),
        (401, "no such data set.*private.*HF_TOKEN"),
        (503, "HTTP 503"),
        (GATED, "gated: accept its terms"),
        (BAD_TOKEN, "rejected your token"),
        (None, "unreach"),
    ],
)
def test_a_broken_hub_is_reported_with_the_flags_for_local_files(hub, monkeypatch, fault, cause):
    monkeypatch.setenv("HF_TOKEN", "expired" if fault is BAD_TOKEN else "")
    hub.fault = lambda filename: fault
    if fault is None:
        hub.unplug()
    with pytest.raises(UserError, match=f"rajpurkar/squad.*{cause}.*--train_file.*--validation_f"):
        load_hub_questions(NAME, "train", for_training=True)
    assert not datasets.config.HF_HUB_OFFLINE


@pytest.mark.parametrize("fault", [503, "silent"])
def test_one_bad_reply_does_not_stop_a_first_download(hub, monkeypatch, fault):
    if fault == "silent":
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.3)
    hub.fault = once(fault, "README.md")
    assert load_hub_questions(NAME, "train", for_training=True) == EXPECTED
    assert ("GET", SHARD) in hub.served and hub.fault("README.md") is None


@pytest.mark.parametrize("fault", [404, 503, "silent", None])
def test_a_cached_data_set_opens_without_the_hub(hub, monkeypatch, fault):
    assert load_hub_questions(NAME, "train", for_training=True) == EXPECTED
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.1)
    hub.fault = lambda filename: fault
    if fault is None:
        hub.unplug()
    assert load_hub_questions(NAME, "train", for_training=True) == EXPECTED
    assert not hub.pauses
