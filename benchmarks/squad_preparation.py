"""Time and memory to prepare SQuAD's training data on one core: once, tenfold, and cached."""

from __future__ import annotations

import os
import tempfile
import time
from pathlib import Path

from benchmarks.support.arguments import BASE, Parser
from benchmarks.support.data import SQUAD, cache_variables, read_paragraphs, write_paragraphs
from benchmarks.support.processes import in_fresh_process, peak_memory, use_one_thread
from ipu_lm.interop.tokenizer import load_tokenizer
from ipu_lm.tasks.squad.questions import read_questions
from ipu_lm.tasks.squad.windows import prepare


def measure(path: str) -> str:
    tokenizer = load_tokenizer(BASE)
    before, began = peak_memory(), time.process_time()
    prepared = prepare(read_questions(path, for_training=True), tokenizer, sequence_length=384)
    return (
        f"{os.path.getsize(path) / 1e6:.0f} MB, {len(prepared.windows)} windows; "
        f"{time.process_time() - began:.1f} CPU seconds, peak memory "
        f"{(peak_memory() - before) / 1e6:.0f} MB higher; from the cache: {prepared.is_from_cache}"
    )


def main() -> None:
    quick = Parser(__doc__).parse().quick
    paragraphs = read_paragraphs(SQUAD)[: 10 if quick else None]
    use_one_thread()
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(cache_variables(folder))
        for copies in 1, 10, 10:
            # Each copy's passages differ, since equal ones would be tokenised only once.
            copied = [
                {**paragraph, "context": f"{paragraph['context']} {copy}"}
                for copy in range(copies)
                for paragraph in paragraphs
            ]
            path = write_paragraphs(Path(folder, "train.json"), copied)
            print(f"{copies:2} x: {in_fresh_process(measure, path)}", flush=True)


if __name__ == "__main__":
    main()
