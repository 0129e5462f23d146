"""A Transformers classifier through `to_graph`, beside the same model in plain Transformers.

Both train on SQuAD's paragraphs, with made-up classes. Transformers sorts each step by length, and
has all that `squad_speed` gives it.
"""

from __future__ import annotations

import gzip
import json
import queue
import random
import threading
from functools import partial
from pathlib import Path
from typing import Any, Sequence

import ipu_lm
from benchmarks.support import products
from benchmarks.support.arguments import TINY, Parser
from benchmarks.support.baseline import Baseline, Examples
from benchmarks.support.data import SQUAD
from benchmarks.support.ours import RATE
from benchmarks.support.turns import Round, print_comparison, take_turns
from ipu_lm.backends import heap

_ARENA_MAX = -8  # from malloc.h


def load_classifier(name: str) -> Any:
    from transformers import AutoModelForSequenceClassification, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    return AutoModelForSequenceClassification.from_pretrained(name)


def paragraphs(model: str, count: int) -> Examples:
    from transformers import AutoTokenizer

    articles = json.loads(gzip.decompress(Path(SQUAD.path()).read_bytes()))["data"]
    texts = [paragraph["context"] for article in articles for paragraph in article["paragraphs"]]
    chosen = random.Random(0).sample(texts, count)
    rows = AutoTokenizer.from_pretrained(model)(chosen, truncation=True, max_length=384)
    return [{"input_ids": ids, "labels": len(ids) % 2} for ids in rows["input_ids"]]


def ours(model: str, steps: Sequence[Examples], **settings: Any) -> Round:
    """`train` runs in a thread, and waits in `on_step` for its next turn."""
    # Users train in the main thread, whose arena alone keeps freed memory. So share that one.
    heap.configure({_ARENA_MAX: 1})
    examples = [example for step in steps for example in step]
    graph = ipu_lm.to_graph(load_classifier(model), examples)
    done: queue.Queue[BaseException | None] = queue.Queue()
    turn = threading.Semaphore(0)

    def on_step(update: ipu_lm.Update) -> None:
        done.put(None)
        if update.step < len(steps):
            turn.acquire()

    def train() -> None:
        turn.acquire()
        try:
            ipu_lm.train(
                graph,
                examples,
                learning_rate=RATE,
                on_step=on_step,
                shuffle=False,
                global_batch_size=len(steps[0]),
                epochs=1,
                log_level="warning",
                **settings,
            )
        except BaseException as error:
            done.put(error)

    threading.Thread(target=train).start()

    def run_round(number: int) -> None:
        turn.release()
        if error := done.get():
            raise error

    return run_round


def main() -> None:
    parser = Parser(__doc__)
    parser.option("model", "answerdotai/ModernBERT-base", "a checkpoint's name", quick=TINY)
    parser.option("batch", 16, "examples a step", quick=4)
    parser.option("rounds", 9, "timed rounds, after one to warm up", quick=1)
    parser.option("micro_batch", 4, "ipu-lm's, in examples")
    parser.option("baseline_micro_batch", [2, 4, 8], "sizes to try, in examples", quick=[2])
    products.add_precisions(parser)
    arguments = parser.parse()

    model, batch = arguments.model, arguments.batch
    examples = paragraphs(model, batch * (arguments.rounds + 1))
    steps = [examples[start : start + batch] for start in range(0, len(examples), batch)]
    for precision in arguments.precision:
        baseline = Baseline(
            partial(load_classifier, model), precision=precision, keeps_freed_memory=True
        ).tuned(arguments.baseline_micro_batch, steps[0])
        settings = {"backend": "cpu", "micro_batch_size": arguments.micro_batch}
        contenders = {
            "ipu-lm": partial(ours, model, steps, precision=precision, **settings),
            "Transformers, sorted": partial(baseline.contender, steps),
        }
        timings = take_turns(contenders, arguments.rounds)
        print_comparison(f"{model}, {precision}, batch {batch}", timings, "samples", batch)


if __name__ == "__main__":
    main()
