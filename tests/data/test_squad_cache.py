import dataclasses
import os
from pathlib import Path

import pytest

from ipu_lm.data import cache
from ipu_lm.interop.tokenizer import tokenizer_from_vocabulary
from ipu_lm.tasks.squad import windows
from ipu_lm.tasks.squad.questions import Answer
from ipu_lm.tasks.squad.synthetic import generate_questions, vocabulary
from ipu_lm.tasks.squad.windows import prepare
from tests.runs import squad, weights_of
from tests.support import assert_same_tensors

pytestmark = pytest.mark.usefixtures("in_tmp_path")

QUESTIONS = generate_questions("validation")[:12]
SETTINGS = {"sequence_length": 32, "overlap": 4, "max_question_length": 6}
FOLDER = Path("cache/ipu-lm/prepared")


def plain(value):
    if dataclasses.is_dataclass(value):
        return {name: plain(part) for name, part in vars(value).items()}
    return (value.dtype, value.tolist()) if hasattr(value, "dtype") else value


def is_made_afresh(questions, tokenizer, **changes):
    """Wherever they come from, the windows must be right."""
    settings = {**SETTINGS, **changes}
    prepared = prepare(questions, tokenizer, **settings)
    assert plain(prepared.windows) == plain(windows.make_windows(questions, tokenizer, **settings))
    return not prepared.is_from_cache


def test_a_second_run_tokenises_nothing_and_learns_the_same(monkeypatch, capsys):
    assert squad(output_dir="first", steps=2) == 0
    monkeypatch.delattr(windows, "make_windows")
    assert squad(steps=2) == 0
    assert capsys.readouterr().out.count("from the cache") == 1
    assert_same_tensors(weights_of(), weights_of("first"), atol=0, rtol=0)


def test_the_cache_key_is_the_data_the_tokenizer_and_the_settings():
    tokenizer, (*others, last) = tokenizer_from_vocabulary(vocabulary()), QUESTIONS
    assert is_made_afresh(QUESTIONS, tokenizer)
    assert not is_made_afresh(QUESTIONS, tokenizer_from_vocabulary(vocabulary()))
    # The same name, class and size, but other ids.
    assert is_made_afresh(QUESTIONS, tokenizer_from_vocabulary(vocabulary()[::-1]))
    for name, value in SETTINGS.items():
        assert is_made_afresh(QUESTIONS, tokenizer, **{name: value + 1})
    changes = {"question": "Who?", "context": last.context + " ."}
    for name, value in {**changes, "answers": (Answer(last.context[:3], 0),)}.items():
        assert is_made_afresh([*others, dataclasses.replace(last, **{name: value})], tokenizer)
    tokenizer.backend_tokenizer.normalizer.lowercase = False
    assert is_made_afresh(QUESTIONS, tokenizer)


def test_a_damaged_entry_is_never_believed_and_is_replaced(word_tokenizer):
    assert is_made_afresh(QUESTIONS, word_tokenizer)
    (path,) = FOLDER.iterdir()
    whole = path.read_bytes()
    for place in range(0, len(whole), len(whole) // 20):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0xFF]) + whole[place + 1 :])
        is_made_afresh(QUESTIONS, word_tokenizer)
    path.write_bytes(whole[:-100])
    assert is_made_afresh(QUESTIONS, word_tokenizer)
    assert not is_made_afresh(QUESTIONS, word_tokenizer)


def test_a_cache_that_cannot_be_written_only_warns(word_tokenizer, caplog):
    Path("cache").write_text("a file in the way")
    assert is_made_afresh(QUESTIONS, word_tokenizer)
    assert "Going on without the cache" in caplog.text


def test_the_entry_longest_unused_makes_room(word_tokenizer, monkeypatch):
    monkeypatch.setattr(cache, "MOST_ENTRIES", 2)
    for count in 1, 2:
        assert is_made_afresh(QUESTIONS[:count], word_tokenizer)
    for path in FOLDER.iterdir():
        os.utime(path, (0, 0))
    fresh = [is_made_afresh(QUESTIONS[:count], word_tokenizer) for count in (1, 3, 1, 2)]
    assert fresh == [False, True, False, True]
