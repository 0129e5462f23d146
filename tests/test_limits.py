"""Past a limit, each reader refuses without holding the file in memory."""

import gzip
import json
import tracemalloc
from pathlib import Path

import pytest

from ipu_lm import limits
from ipu_lm.data.pretrain.lexicon import read_lexicon
from ipu_lm.data.pretrain.task_groups import read_task_group
from ipu_lm.data.sentiment.imdb import read_aclimdb
from ipu_lm.data.sentiment.reviews import Labels, read_reviews
from ipu_lm.data.squad.reader import read_questions
from ipu_lm.errors import UserError
from ipu_lm.pretrained.model_config import read_model_config
from ipu_lm.pretrained.vocabulary_files import read_sentencepieces, read_wordpieces

LIMIT = 2**24
LABELS = Labels(["negative", "positive"])
READERS = {
    "squad.json.gz": lambda path: read_questions(path, for_training=True),
    "squad.json": lambda path: read_questions(path, for_training=True),
    "reviews.csv.gz": lambda path: read_reviews(path, LABELS),
    "reviews.jsonl.gz": lambda path: read_reviews(path, LABELS),
    "aclImdb.tar.gz": lambda path: read_aclimdb(path, "train", LABELS),
    "tasks.json.gz": read_task_group,
    "lexicon.tsv.gz": read_lexicon,
    "config.json": read_model_config,
    "vocab.txt": read_wordpieces,
    "spiece.model": read_sentencepieces,
}


@pytest.mark.parametrize("name", READERS)
def test_a_file_that_is_too_large_is_refused_in_little_memory(name, tmp_path, monkeypatch):
    for limit in "DATA_BYTES", "SIDE_FILE_BYTES":
        monkeypatch.setattr(limits, limit, LIMIT)
    with (tmp_path / name).open("wb") as file:
        if name.endswith(".gz"):
            file.write(gzip.compress(b"\n" * (LIMIT // 16)) * 64)
        else:
            file.truncate(LIMIT + 1)
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match=f"{name}: .* limit of 16,777,216 bytes"):
            READERS[name](tmp_path / name)
        assert tracemalloc.get_traced_memory()[1] < LIMIT // 8
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("field", ["context", "question"])
def test_a_passage_or_question_may_reach_the_limit_but_not_pass_it(field, tmp_path):
    def read(length):
        record = {"id": "q7", "question": "?", "context": "", "answers": [], field: "a" * length}
        (tmp_path / "data.json").write_text(json.dumps(record))
        return read_questions(tmp_path / "data.json", for_training=True)

    assert len(read(limits.TEXT_CHARACTERS)) == 1
    with pytest.raises(UserError, match=f"line 1 .id 'q7'.: '{field}' is over 1,048,576 char"):
        read(limits.TEXT_CHARACTERS + 1)


def test_the_manual_gives_each_limit():
    page = (Path(__file__).parents[1] / "docs" / "limits.md").read_text("utf-8")
    for name, value in vars(limits).items():
        if name.endswith("_CHARACTERS"):
            assert f"{value:,} characters" in page
        elif name.endswith("_BYTES"):
            assert (f"{value >> 30} GiB" if value >> 30 else f"{value >> 20} MiB") in page
