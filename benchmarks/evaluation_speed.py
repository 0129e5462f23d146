"""SQuAD evaluation from file to score, beside a Transformers script that sorts windows by length.

Every round, each side loads the model and its tokenizer, reads a slice of XQuAD, tokenises it with
nothing cached, predicts, decodes and scores. Only Python's imports are left out. Both open the same
saved weights, so even with an untrained head they must give the same answers.
"""

from __future__ import annotations

import json
import os
import sys
import tempfile
from functools import partial
from typing import Callable

import torch

import ipu_lm
from benchmarks.support import answering
from benchmarks.support.arguments import BASE, TINY, Parser
from benchmarks.support.baseline import Examples, call_model, collate, load_model
from benchmarks.support.data import XQUAD, cache_variables, write_slice
from benchmarks.support.runs import QUIET
from benchmarks.support.turns import Round, fastest_size, print_comparison, take_turns

LEAST_AGREEMENT = 0.99  # Rounding may turn a near tie.


def ours(model: str, path: str, folder: str) -> Round:
    def run_round(number: int) -> tuple[dict[str, float], dict[str, str]]:
        os.environ.update(cache_variables(f"{folder}/cache-{number}"))
        result = ipu_lm.squad(
            "base",
            hf_model=model,
            do_train=False,
            validation_file=path,
            output_dir=f"{folder}/run-{number}",
            **QUIET,
        )
        return result.metrics, json.loads((result.folder / "predictions.json").read_text())

    return run_round


def transformers(model: str, path: str, batch_size: int) -> Round:
    return lambda number: answering.evaluate(model, path, batch_size)


def make_trial(model: str, windows: Examples) -> Callable[[int], None]:
    network = load_model(model)

    @torch.inference_mode()
    def trial(size: int) -> None:
        for start in range(0, len(windows), size):
            call_model(network, collate(windows[start : start + size]))

    return trial


def save_with_head(model: str, folder: str) -> str:
    from transformers import AutoTokenizer

    torch.manual_seed(0)
    load_model(model).save_pretrained(folder)
    AutoTokenizer.from_pretrained(model).save_pretrained(folder)
    return folder


def main() -> None:
    parser = Parser(__doc__)
    parser.option("model", BASE, "a checkpoint's name or folder", quick=TINY)
    parser.option("paragraphs", 40, "of XQuAD's 240, about five questions each", quick=4)
    parser.option("rounds", 3, "timed rounds, after one to warm up", quick=1)
    parser.option("baseline_batch", [2, 4, 8, 16], "sizes to try, in windows", quick=[2, 4])
    arguments = parser.parse()

    with tempfile.TemporaryDirectory() as folder:
        path = write_slice(XQUAD, arguments.paragraphs, folder)
        model = save_with_head(arguments.model, f"{folder}/model")
        windows = [each.inputs for each in answering.make_windows(model, answering.read(path))]
        sizes, count = arguments.baseline_batch, len(windows)
        typical = windows[max(0, count // 2 - max(sizes)) :][: 2 * max(sizes)]
        print("tuning Transformers", flush=True)
        size = fastest_size(sizes, partial(make_trial, model, typical))
        contenders = {
            "ipu-lm": partial(ours, model, path, folder),
            "Transformers, sorted": partial(transformers, model, path, size),
        }
        timings = take_turns(contenders, arguments.rounds)

    print_comparison(f"{arguments.model}, {count} windows", timings, "windows", count)
    for name, timing in timings.items():
        scores = timing.result[0]
        print(f"{name}: exact match {scores['exact_match']:.2f}, F1 {scores['f1']:.2f}")
    first, second = (timing.result[1] for timing in timings.values())
    same = sum(answer == second[question] for question, answer in first.items())
    print(f"{same} of {len(second)} answers are the same")
    if same < LEAST_AGREEMENT * len(second):
        sys.exit("error: the two sides disagree, so their times cannot be compared")


if __name__ == "__main__":
    main()
