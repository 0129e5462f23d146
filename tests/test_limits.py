"""Past a limit, each reader refuses without holding the file in memory."""

import gzip
import json
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest

from ipu_lm.core import limits
from ipu_lm.core.errors import UserError
from ipu_lm.interop.configs import read_model_config
from ipu_lm.interop.tokenizer import read_sentencepieces, read_wordpieces
from ipu_lm.tasks.pretrain.data.skep import read_lexicon
from ipu_lm.tasks.pretrain.data.sources import read_task_group
from ipu_lm.tasks.sentiment.labels import Labels
from ipu_lm.tasks.sentiment.reviews import read_aclimdb
from ipu_lm.tasks.squad.questions import read_questions
from tests.runs import read_reviews

ROOT = Path(__file__).parents[1]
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
        assert tracemalloc.get_traced_memory()[1] < LIMIT // 4  # A first import counts too.
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("field", ["context", "question"])
def test_a_passage_or_question_may_reach_the_limit_but_not_pass_it(field, tmp_path):
    def read(length):
        record = {"id": "q7", "question": "?", "context": "", "answers": [], field: "🙂" * length}
        (tmp_path / "data.json").write_text(json.dumps(record))
        return read_questions(tmp_path / "data.json", for_training=True)

    assert len(read(limits.TEXT_CHARACTERS)) == 1
    with pytest.raises(UserError, match=f"line 1 .id 'q7'.: '{field}' is over 1,048,576 char"):
        read(limits.TEXT_CHARACTERS + 1)


UNDER_A_CAP = """
import resource, sys
from ipu_lm.core import limits
from ipu_lm.tasks.squad.questions import UserError, read_questions

in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**25,) * 2)
for limits.DATA_BYTES in 2**26, limits.DATA_BYTES:
    try:
        read_questions(sys.argv[1], for_training=True)
    except UserError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's cap on memory")
def test_a_gzip_bomb_and_a_huge_passage_are_refused_under_a_memory_cap(tmp_path):
    path = tmp_path / "data.json.gz"
    path.write_bytes(gzip.compress(b'\n{"context": "') + gzip.compress(b"a" * 2**20) * 64)
    command = [sys.executable, "-c", UNDER_A_CAP, str(path)]
    assert subprocess.check_output(command, cwd=ROOT, text=True).splitlines() == [
        f"{path}: it holds more than the limit of 67,108,864 bytes",
        f"{path}, line 2: a value is over 1,048,576 characters long",
    ]


def test_the_manual_gives_each_limit():
    page = (ROOT / "docs" / "limits.md").read_text("utf-8")
    for name, value in vars(limits).items():
        if name.endswith("_CHARACTERS"):
            assert f"{value:,} characters" in page
        elif name.endswith("_BYTES"):
            assert (f"{value >> 30} GiB" if value >> 30 else f"{value >> 20} MiB") in page
