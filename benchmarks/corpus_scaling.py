"""Memory, speed and time to the first step of the pre-training feed, as the corpus grows tenfold.

Each case runs the data path alone, in a process of its own, on copies of the Wikipedia text.
"""

from __future__ import annotations

import gzip
import itertools
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.support.arguments import BASE, Parser
from benchmarks.support.data import wikipedia_files
from benchmarks.support.processes import in_fresh_process, peak_memory
from ipu_lm.interop.tokenizer import load_tokenizer
from ipu_lm.tasks.pretrain.data.corpus import Corpus
from ipu_lm.tasks.pretrain.data.records import Vocabulary
from ipu_lm.tasks.pretrain.settings import CorpusSettings, MaskingSettings, PretrainValidation


def measure(folder: str, steps: int) -> dict[str, float]:
    tokenizer = load_tokenizer(BASE)

    def open_corpus() -> Corpus:
        settings = CorpusSettings((folder,)), MaskingSettings(), PretrainValidation()
        vocabulary = Vocabulary(len(tokenizer), tokenizer=tokenizer)
        return Corpus(*settings, vocabulary, length=128, batch_size=32, seed=0)

    loaded, began = peak_memory(), time.perf_counter()
    corpus = open_corpus()
    assert corpus.fingerprint  # A run asks for it before the first step.
    stream = corpus.steps()
    examples, position = next(stream)
    first_step = time.perf_counter() - began
    tokens = sum(map(len, examples))
    for step in itertools.islice(stream, steps - 1):
        examples, position = step
        tokens += sum(map(len, examples))
    speed, peak = tokens / (time.perf_counter() - began), peak_memory()

    began = time.perf_counter()
    next(open_corpus().steps(position))
    return {
        "first step, s": first_step,
        "resuming, s": time.perf_counter() - began,
        "thousand tokens/s": speed / 1e3,
        "peak memory, MB": peak / 1e6,
        "of it for data, MB": (peak - loaded) / 1e6,
    }


def main() -> None:
    parser = Parser(__doc__)
    parser.option("steps", 400, "of 32 examples at length 128", quick=2)
    parser.option("rounds", 3, "runs of each size, whose median counts", quick=1)
    arguments = parser.parse()
    sources = wikipedia_files()[: 1 if arguments.quick else None]

    with tempfile.TemporaryDirectory() as scratch:
        results: dict[Path, list[dict[str, float]]] = {}
        for copies in (1, 10):
            folder = Path(scratch, f"{copies} times the text")
            folder.mkdir()
            for source in sources:  # Gzip files may be joined end to end.
                (folder / source.name).write_bytes(source.read_bytes() * copies)
            results[folder] = []
        for _, folder in itertools.product(range(arguments.rounds), results):
            results[folder].append(in_fresh_process(measure, str(folder), arguments.steps))

    size = sum(len(gzip.decompress(source.read_bytes())) for source in sources)
    print(f"{'':20}{size / 1e6:9.1f} MB{size / 1e5:9.1f} MB")
    small, large = results.values()
    for name in small[0]:
        one, ten = (statistics.median(run[name] for run in runs) for runs in (small, large))
        print(f"{name:20}{one:12.2f}{ten:12.2f}")


if __name__ == "__main__":
    main()
