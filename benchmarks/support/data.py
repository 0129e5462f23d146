"""The public data that the benchmarks read. None of it comes with the project."""

from __future__ import annotations

import gzip
import json
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

VARIABLE = "IPU_LM_TEST_DATA"


class DataFile(NamedTuple):
    name: str
    origin: str

    def path(self) -> str:
        folder = os.environ.get(VARIABLE)
        if not folder or not Path(folder, self.name).exists():
            sys.exit(f"error: {VARIABLE} must name a folder that holds {self.name}: {self.origin}")
        return str(Path(folder, self.name).resolve())


SQUAD = DataFile(
    "squad/train-v1.1-first44.json.gz",
    "SQuAD's train-v1.1.json (rajpurkar.github.io/SQuAD-explorer), with `data` cut to its first "
    "44 articles, gzipped",
)
XQUAD = DataFile(
    "squad/xquad.en.json.gz", "xquad.en.json from github.com/google-deepmind/xquad, gzipped"
)
WIKIPEDIA = DataFile(
    "text/wikiextractor",
    "English Wikipedia as `wikiextractor --json` writes it, 1 MB a file: AA/wiki_00 to wiki_07, "
    "each gzipped to NAME.gz. The manual's are those in github.com/matthewsilver/wikiextractor",
)
IMDB = DataFile(
    "imdb/aclImdb-labelled.tar.gz",
    "aclImdb_v1.tar.gz (ai.stanford.edu/~amaas/data/sentiment), renamed; its unlabelled reviews "
    "may stay or go",
)
GLOVE = DataFile(
    "imdb/glove.6B.50d.10k.txt.gz",
    "the first 10,000 lines of glove.6B.50d.txt (nlp.stanford.edu/projects/glove), gzipped",
)
LEXICON = DataFile(
    "lexicon/vader_lexicon.txt", "the file of that name in github.com/cjhutto/vaderSentiment"
)
TFRECORD = DataFile(
    "tfrecord/sample_text.tfrecord",
    "the file of that name in github.com/graphcore/examples, under nlp/bert/pytorch/data",
)
ENTITIES_DEV, ENTITIES_TEST = (
    DataFile(
        f"entities/uner-en-ewt-{split}.iob2.gz",
        f"the {split} file of github.com/UniversalNER/UNER_English-EWT, gzipped",
    )
    for split in ("dev", "test")
)
GSM8K_TRAIN, GSM8K_TEST = (
    DataFile(
        f"generation/gsm8k-{name}.jsonl.gz",
        f"{part} in github.com/openai/grade-school-math, gzipped",
    )
    for name, part in (
        ("train-first3000", "the first 3,000 lines of train.jsonl"),
        ("test", "test.jsonl"),
    )
)
E2E_DEV, E2E_TEST = (
    DataFile(
        f"generation/e2e-{name}.csv.gz", f"{file} in github.com/tuetschek/e2e-dataset, gzipped"
    )
    for name, file in (("dev", "devset.csv"), ("test", "testset_w_refs.csv"))
)
FILES = (SQUAD, XQUAD, WIKIPEDIA, TFRECORD, LEXICON, IMDB, GLOVE, ENTITIES_DEV, ENTITIES_TEST)
FILES += (GSM8K_TRAIN, GSM8K_TEST, E2E_DEV, E2E_TEST)


def wikipedia_files() -> list[Path]:
    return sorted(Path(WIKIPEDIA.path()).glob("*/*.gz"))


def imdb_flags() -> dict[str, str]:
    return {"aclimdb_path": IMDB.path(), "glove_path": GLOVE.path()}


def read_paragraphs(file: DataFile) -> list[dict[str, Any]]:
    articles = json.loads(gzip.decompress(Path(file.path()).read_bytes()))["data"]
    return [paragraph for article in articles for paragraph in article["paragraphs"]]


def write_paragraphs(path: Path, paragraphs: list[dict[str, Any]]) -> str:
    path.write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))
    return str(path)


def write_slice(file: DataFile, paragraphs: int, folder: str) -> str:
    """A SQuAD file of so many paragraphs, evenly spaced so that their lengths are typical."""
    every = read_paragraphs(file)
    chosen = every[:: max(1, len(every) // paragraphs)][:paragraphs]
    return write_paragraphs(Path(folder, Path(file.name).stem), chosen)


def cache_variables(folder: str) -> dict[str, str]:
    """The environment that keeps prepared data in `folder`, and the hub's models where they are."""
    from huggingface_hub.constants import HF_HOME

    return {"XDG_CACHE_HOME": folder, "HF_HOME": HF_HOME}
