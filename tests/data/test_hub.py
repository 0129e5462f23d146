"""The hub path, against data set folders and a loopback server."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import datasets
import pytest

from ipu_lm.core.errors import UserError
from ipu_lm.interop import hub
from ipu_lm.tasks.squad.questions import Answer, Question, load_hub_questions

EXPECTED = [Question("a", "Who?", " The fox.", (Answer("fox", 5),))]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)


@pytest.fixture
def folder(tmp_path):
    answers = {"text": ["fox"], "answer_start": [5]}
    record = {"id": "a", "question": "Who?", "context": " The fox.", "answers": answers}
    (tmp_path / "squad").mkdir()
    (tmp_path / "squad" / "train.jsonl").write_text(json.dumps(record))
    return str(tmp_path / "squad")


@pytest.fixture
def broken_hub(request, monkeypatch):
    """A hub that answers with an HTTP status, is "silent", or has "refused" connections."""
    finished = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if request.param == "silent":
                finished.wait()
            else:
                self.send_error(request.param)

    if request.param == "silent":
        monkeypatch.setattr(hub, "FIRST_ANSWER_SECONDS", 0.3)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        port = deaf.getsockname()[1] if request.param == "refused" else server.server_port
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", f"http://127.0.0.1:{port}")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield
        finished.set()
        server.shutdown()


def test_a_data_set_folder_opens_and_a_missing_split_is_named(folder):
    assert load_hub_questions(folder, "train", for_training=True) == EXPECTED
    with pytest.raises(UserError, match="validation"):
        load_hub_questions(folder, "validation", for_training=False)


def test_a_data_sets_script_is_not_run_even_if_the_user_would_agree(folder, monkeypatch):
    Path(folder, "squad.py").write_text("raise SystemExit('it ran')")
    monkeypatch.setattr("builtins.input", lambda prompt: "y")
    with pytest.raises(UserError, match=r"script|custom code"):
        load_hub_questions(folder, "train", for_training=True)


@pytest.mark.parametrize(
    "broken_hub, cause",
    [(403, "HTTP 403"), (404, "HTTP 404"), ("silent", "did not answer"), ("refused", "unreach")],
    indirect=["broken_hub"],
)
def test_a_broken_hub_is_reported_with_the_flags_for_local_files(broken_hub, cause):
    with pytest.raises(UserError, match=f"rajpurkar/squad.*{cause}.*--train_file.*--validation_f"):
        load_hub_questions("rajpurkar/squad", "train", for_training=True)
    assert not datasets.config.HF_HUB_OFFLINE


@pytest.mark.parametrize("broken_hub", [404, "silent"], indirect=True)
def test_a_cached_data_set_opens_without_the_hub(broken_hub, folder, tmp_path):
    datasets.load_dataset(folder)
    (tmp_path / "cache" / "squad").rename(tmp_path / "cache" / "rajpurkar___squad")
    assert load_hub_questions("rajpurkar/squad", "train", for_training=True) == EXPECTED
