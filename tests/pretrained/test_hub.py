"""The hub's answers, with its one metadata call replaced and a cache of our own."""

import json
import threading
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub.errors import OfflineModeIsEnabled

from ipu_lm.core.errors import UserError
from ipu_lm.interop import hub
from ipu_lm.interop.pretrained import open_pretrained
from tests.pretrained.models import read_weights, save_small_model

NAME, COMMIT = "someone/small-bert", "a" * 40


def http_error(status):
    error = OSError(f"HTTP {status}\nand a second line")
    error.response = SimpleNamespace(status_code=status)
    return error


PROBLEMS = [
    (ConnectionError("refused"), "unreachable"),
    (OfflineModeIsEnabled(), "offline mode"),
    (http_error(401), "no such model"),
    (http_error(503), "HTTP 503"),
]


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """Where the cache would keep the model's files."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    repository = tmp_path / "models--someone--small-bert"
    (repository / "snapshots" / COMMIT).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)
    return repository / "snapshots" / COMMIT


def answer_with(monkeypatch, answer):
    def metadata(url, timeout):
        if isinstance(answer, Exception):
            raise answer
        return answer()

    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", metadata)


@pytest.mark.parametrize(("error", "message"), PROBLEMS)
def test_without_the_hub_only_a_cached_model_opens(monkeypatch, snapshot, error, message):
    answer_with(monkeypatch, error)
    with pytest.raises(UserError, match=f"{NAME}.*{message}") as raised:
        open_pretrained(NAME)
    assert "\n" not in str(raised.value)

    reference = save_small_model(snapshot)
    (snapshot / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nwho\n")
    pretrained = open_pretrained(NAME)
    assert read_weights(pretrained)[0]["head.span.weight"].equal(reference.qa_outputs.weight)
    assert pretrained.tokenizer().tokenize("Who") == ["who"]


def test_a_silent_hub_is_given_up_on(monkeypatch, snapshot):
    released = threading.Event()
    answer_with(monkeypatch, released.wait)
    monkeypatch.setattr(hub, "FIRST_ANSWER_SECONDS", 0.01)
    try:
        with pytest.raises(UserError, match="no answer in"):
            open_pretrained(NAME)
    finally:
        released.set()


def test_a_failure_halfway_is_not_taken_for_an_absent_file(monkeypatch, snapshot):
    (snapshot / "config.json").write_text(json.dumps({"model_type": "bert"}))
    answer_with(monkeypatch, lambda: SimpleNamespace(commit_hash=COMMIT))
    pretrained = open_pretrained(NAME)
    answer_with(monkeypatch, http_error(503))
    with pytest.raises(UserError, match=r"Cannot download tokenizer\.json .* HTTP 503$"):
        pretrained.tokenizer()
