"""SQuAD evaluation from file to score, beside a Transformers script that sorts windows by length.

Every round, each side loads the model and its tokenizer, reads a slice of XQuAD, tokenises it with
nothing cached, predicts, decodes and scores. Only Python's imports are left out. Both open the same
saved weights, so even with an untrained head they must give the same answers. In bfloat16,
Transformers' weights are converted, which is faster than autocast.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Callable

import torch

import ipu_lm
from benchmarks.squad_speed import useful_flops
from benchmarks.support import answering, products
from benchmarks.support.arguments import BASE, TINY, Parser
from benchmarks.support.baseline import Examples, call_model, collate, load_model
from benchmarks.support.data import XQUAD, cache_variables, write_slice
from benchmarks.support.runs import QUIET
from benchmarks.support.turns import Round, fastest_size, print_comparison, take_turns
from ipu_lm.backends import heap

# Rounding may turn a near tie, and an untrained head gives many.
LEAST_AGREEMENT = {"float32": 0.99, "bfloat16": 0.75}


def ours(model: str, path: str, folder: str, precision: str) -> Round:
    def run_round(number: int) -> tuple[dict[str, float], dict[str, str]]:
        os.environ.update(cache_variables(f"{folder}/cache-{precision}-{number}"))
        result = ipu_lm.squad(
            "base",
            hf_model=model,
            do_train=False,
            precision=precision,
            validation_file=path,
            output_dir=f"{folder}/run-{precision}-{number}",
            **QUIET,
        )
        return result.metrics, json.loads((result.folder / "predictions.json").read_text())

    return run_round


def transformers(model: str, path: str, batch_size: int, precision: str) -> Round:
    heap.keep_freed_memory()
    return lambda number: answering.evaluate(model, path, batch_size, precision)


def make_trial(model: str, windows: Examples, precision: str) -> Callable[[int], None]:
    heap.keep_freed_memory()
    network = load_model(model).to(getattr(torch, precision))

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
    products.add_options(parser)
    arguments = parser.parse()
    for precision in arguments.precision:
        compare(precision, arguments)


def compare(precision: str, arguments: argparse.Namespace) -> None:
    side, repeats = arguments.matmul_side, arguments.matmul_products
    with tempfile.TemporaryDirectory() as folder:
        path = write_slice(XQUAD, arguments.paragraphs, folder)
        model = save_with_head(arguments.model, f"{folder}/model")
        windows = [each.inputs for each in answering.make_windows(model, answering.read(path))]
        sizes, count = arguments.baseline_batch, len(windows)
        typical = windows[max(0, count // 2 - max(sizes)) :][: 2 * max(sizes)]
        print("tuning Transformers", flush=True)
        size = fastest_size(sizes, partial(make_trial, model, typical, precision))
        contenders = {
            "ipu-lm": partial(ours, model, path, folder, precision),
            "Transformers, sorted": partial(transformers, model, path, size, precision),
            **products.contenders(side, repeats, "cpu", precision),
        }
        timings = take_turns(contenders, arguments.rounds)
        config = json.loads(Path(model, "config.json").read_text())

    limits = products.take_out(timings)
    print_comparison(f"{arguments.model}, {precision}, {count} windows", timings, "windows", count)
    encoder = {
        "hidden_size": config["hidden_size"],
        "feed_forward_size": config["intermediate_size"],
        "layers": config["num_hidden_layers"],
    }
    forward = useful_flops([len(window["input_ids"]) for window in windows], encoder) // 3
    products.print_useful_rates(
        timings, [forward] * arguments.rounds, limits, 2 * side**3 * repeats
    )
    for name, timing in timings.items():
        scores = timing.result[0]
        print(f"{name}: exact match {scores['exact_match']:.2f}, F1 {scores['f1']:.2f}")
    first, second = (timing.result[1] for timing in timings.values())
    same = sum(answer == second[question] for question, answer in first.items())
    print(f"{same} of {len(second)} answers are the same")
    if same < LEAST_AGREEMENT[precision] * len(second):
        sys.exit("error: the two sides disagree, so their times cannot be compared")


if __name__ == "__main__":
    main()
