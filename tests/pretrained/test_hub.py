"""Opening a model while the hub is slow, busy, closed to the user or gone."""

import shutil

import huggingface_hub
import pytest
from huggingface_hub import constants, file_download

from ipu_lm.core.errors import UserError
from ipu_lm.interop.pretrained import open_pretrained
from tests.hub import BAD_TOKEN, GATED, once, serving
from tests.pretrained.models import read_weights, save_small_model

NAME = "someone/small-bert"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    reference = save_small_model(tmp_path / "model")
    files = {path.name: path.read_bytes() for path in (tmp_path / "model").iterdir()}
    files["vocab.txt"] = b"[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nwho\n"
    with serving(files, tmp_path, monkeypatch) as server:
        server.reference = reference
        yield server


def assert_opens(hub):
    pretrained = open_pretrained(NAME)
    assert read_weights(pretrained)[0]["head.span.weight"].equal(hub.reference.qa_outputs.weight)
    assert pretrained.tokenizer().tokenize("Who") == ["who"]


@pytest.mark.parametrize("filename", ["config.json", "vocab.txt"])
@pytest.mark.parametrize("fault", [503, "silent"])
def test_one_bad_reply_does_not_stop_a_first_download(hub, monkeypatch, fault, filename):
    if fault == "silent":
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.3)
    hub.fault = once(fault, filename)
    assert_opens(hub)
    assert hub.fault(filename) is None


def test_a_cached_model_asks_the_hub_only_for_its_commit(hub):
    assert_opens(hub)
    asked = []
    hub.fault = lambda filename: asked.append(filename) or (filename != "config.json" and 502)
    assert_opens(hub)
    assert asked == ["config.json"]


@pytest.mark.parametrize(
    ("fault", "token", "message"),
    [
        (None, "", "unreachable"),
        (503, "", "HTTP 503"),
        (401, "", "no such model.*private.*HF_TOKEN"),
        (GATED, "", "gated: accept its terms.*HF_TOKEN"),
        (BAD_TOKEN, "expired", "rejected your token.*HF_TOKEN"),
    ],
)
def test_without_the_hub_only_a_cached_model_opens(
    hub, tmp_path, monkeypatch, fault, token, message
):
    assert_opens(hub)
    monkeypatch.setenv("HF_TOKEN", token)
    hub.fault = lambda filename: fault
    if fault is None:
        hub.unplug()
    assert_opens(hub)

    # A cache need not have noted which files the model lacks.
    shutil.rmtree(tmp_path / "hub" / "models--someone--small-bert" / ".no_exist")
    assert_opens(hub)

    shutil.rmtree(tmp_path / "hub")
    with pytest.raises(UserError, match=f"{NAME}.*{message}") as raised:
        open_pretrained(NAME)
    assert "\n" not in str(raised.value)


def test_a_silent_hub_is_given_up_on(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.02)
    monkeypatch.setattr(file_download, "_ETAG_RETRY_TIMEOUT", 0.02, raising=False)
    hub.fault = lambda filename: filename and "silent"
    with pytest.raises(UserError, match=r"did not answer.*HF_HUB_ETAG_TIMEOUT"):
        open_pretrained(NAME)


def test_offline_mode_is_named(hub, monkeypatch):
    # Before version 1, a session keeps the mode in which it was made.
    renew = getattr(huggingface_hub.utils, "reset_sessions", lambda: None)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    renew()
    try:
        with pytest.raises(UserError, match="offline mode"):
            open_pretrained(NAME)
    finally:
        renew()


def test_a_failure_halfway_is_not_taken_for_an_absent_file(hub):
    pretrained = open_pretrained(NAME)
    hub.fault = lambda filename: 503
    with pytest.raises(UserError, match=r"Cannot download tokenizer\.json .* HTTP 503$"):
        pretrained.tokenizer()
