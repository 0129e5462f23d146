"""Time and memory to prepare SQuAD's training data: once, ten times over, and from the cache.

python -m benchmarks.squad_preparation
"""

from __future__ import annotations

import gzip
import json
import multiprocessing
import os
import tempfile
import time
from pathlib import Path
from typing import Any, Callable

from benchmarks.common import data_file, peak_memory
from ipu_lm.data.squad.preparation import prepare
from ipu_lm.data.squad.reader import read_questions
from ipu_lm.pretrained.tokenizer import load_tokenizer

MODEL = "google-bert/bert-base-uncased"


def write_copies(path: Path, copies: int) -> None:
    """Each copy's passages differ, since equal ones would be tokenised only once."""
    with gzip.open(data_file("squad/train-v1.1-first44.json.gz")) as file:
        paragraphs = [each for article in json.load(file)["data"] for each in article["paragraphs"]]
    articles = [
        {"paragraphs": [{**each, "context": f"{each['context']} {copy}"} for each in paragraphs]}
        for copy in range(copies)
    ]
    path.write_text(json.dumps({"data": articles}))


def measure(label: str, path: Path, tokenizer: Any) -> None:
    before, began = peak_memory(), time.process_time()
    questions = read_questions(path, for_training=True)
    prepared = prepare(questions, tokenizer, sequence_length=384)
    print(
        f"{label}: {path.stat().st_size / 1e6:.0f} MB, {len(prepared.windows)} windows; "
        f"{time.process_time() - began:.1f} CPU seconds, peak memory "
        f"{(peak_memory() - before) / 1e6:.0f} MB higher; from the cache: {prepared.is_from_cache}"
    )


def run(function: Callable[..., None], *arguments: Any) -> None:
    """In a process of its own, so that the peak memory is its own."""
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    process.start()
    process.join()


def main() -> None:
    tokenizer = load_tokenizer(MODEL)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        for label, copies in ("once", 1), ("ten times", 10), ("ten times, cached", 10):
            path = Path(folder, f"{copies}.json")
            if not path.exists():
                run(write_copies, path, copies)
            run(measure, label, path, tokenizer)


if __name__ == "__main__":
    main()
