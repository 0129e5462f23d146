import pytest

from ipu_lm.interop.tokenizer import tokenizer_from_vocabulary
from ipu_lm.tasks.pretrain.data import shards, synthetic


@pytest.fixture(scope="session")
def tokenizer():
    numbered = [f"{letter}{number}" for letter in "ds" for number in range(400)]
    words = ["plot", "was", "acting", "very", "and", "unk", "sep", "##ly", "##ish"]
    return tokenizer_from_vocabulary([*synthetic.vocabulary(), *numbered, *words, *"[]<>,-"])


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr(shards, "WINDOW_BYTES", 1000)
