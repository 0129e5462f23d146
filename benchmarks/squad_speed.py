"""SQuAD training: speed, memory and useful FLOP/s, beside Transformers on the same examples.

  ours         ipu-lm as the `base` preset runs it, in one phase
  matmul       torch's product of two large square matrices, as the machine's limit
  phased       ipu-lm with a layer a phase, which recomputes
  no-compiler  ipu-lm with CC=false, so that torch's kernels stand in for its own
  sorted       Transformers, each step sorted by length
  padded       Transformers, every example padded to 384 tokens

Transformers has SDPA and fused AdamW, and takes whichever of its micro-batch sizes proves fastest.
"""

from __future__ import annotations

import argparse
import os
from functools import partial
from statistics import median
from typing import Any, Mapping, Sequence

import torch

from benchmarks.support.arguments import BASE, TINY, Parser
from benchmarks.support.baseline import Baseline, load_model, unpack_examples
from benchmarks.support.ours import squad_job
from benchmarks.support.turns import Contender, Round, Timing, print_comparison, take_turns

CONTENDERS = {
    "ours": "ipu-lm",
    "matmul": "matmul",
    "phased": "ipu-lm, a layer a phase",
    "no-compiler": "ipu-lm, no C compiler",
    "sorted": "Transformers, sorted",
    "padded": "Transformers, padded",
}


def useful_flops(lengths: Sequence[int], encoder: Mapping[str, Any]) -> int:
    """Of the layers' matrix products on real tokens, forward and backward, done once.

    A weight takes a multiply and an add for each token. Attention has two products, each with a
    multiply and an add for every feature of every pair of tokens. Backward costs twice as much.
    """
    width = encoder["hidden_size"]
    weights = 4 * width * width + 2 * width * encoder["feed_forward_size"]
    forward = sum(2 * weights * length + 4 * width * length**2 for length in lengths)
    return 3 * encoder["layers"] * forward


def matmul(side: int, products: int, device: str, precision: str) -> Round:
    left, right, out = torch.randn(3, side, side, device=device, dtype=getattr(torch, precision))

    def run_round(number: int) -> None:
        for _ in range(products):
            torch.mm(left, right, out=out)

    return run_round


def without_compiler(contender: Contender) -> Round:
    os.environ["CC"] = "false"
    return contender()


def print_useful_rates(
    timings: Mapping[str, Timing], flops: Sequence[int], limit: Timing, limit_flops: int
) -> None:
    print(f"\n{'':32}{'useful GFLOP/s':>15}{'of matmul':>11}{'(range)':>13}")
    print(f"{'matmul':32}{limit.rate(limit_flops) / 1e9:15.0f}")
    for name, timing in timings.items():
        shares = [work / limit_flops / ratio for work, ratio in zip(flops, timing.ratios(limit))]
        spread = f"({min(shares):.0%}-{max(shares):.0%})"
        print(f"{name:32}{timing.rate(flops) / 1e9:15.0f}{median(shares):11.1%}{spread:>13}")


def make_parser(description: str | None) -> Parser:
    parser = Parser(description)
    parser.option("contenders", list(CONTENDERS), "which to run", choices=CONTENDERS)
    parser.option("model", BASE, "a checkpoint's name or folder", quick=TINY)
    parser.option("batch", 32, "examples a step", quick=4)
    parser.option("rounds", 3, "timed rounds, after one to warm up", quick=1)
    parser.option("steps", 1, "steps a round", quick=1)
    parser.option("micro_batch", 4, "ipu-lm's, in packed rows")
    parser.option("baseline_micro_batch", [1, 2, 4, 8], "sizes to try, in examples", quick=[2, 4])
    parser.option("matmul_side", 4096, "of its square matrices", quick=256)
    parser.option("matmul_products", 10, "in a round", quick=2)
    parser.option("device", "cpu", "for all contenders", choices=("cpu", "cuda"))
    parser.option("precision", "float32", "for all contenders", choices=("float32", "bfloat16"))
    return parser


def compare(arguments: argparse.Namespace) -> None:
    model, batch = arguments.model, arguments.batch
    rounds, count = arguments.rounds, arguments.steps
    device, precision = arguments.device, arguments.precision
    flags = {"backend": device, "precision": precision, "micro_batch_size": arguments.micro_batch}
    job = squad_job(model, batch, **flags)
    steps = [unpack_examples(streams) for streams in job.steps((rounds + 1) * count)]

    side, products = arguments.matmul_side, arguments.matmul_products

    def contender(key: str) -> Contender:
        if key == "matmul":
            return partial(matmul, side, products, device, precision)
        if key in ("ours", "phased"):
            ours = job if key == "ours" else squad_job(model, batch, layers_per_phase=1, **flags)
            return partial(ours.contender, rounds, count)
        if key == "no-compiler":
            return partial(without_compiler, contender("ours"))
        pad_to = job.settings.model.sequence_length if key == "padded" else None
        baseline = Baseline(
            partial(load_model, model), pad_to=pad_to, device=device, precision=precision
        ).tuned(arguments.baseline_micro_batch, steps[0])
        return partial(baseline.contender, steps, count)

    chosen = {
        name: contender(key) for key, name in CONTENDERS.items() if key in arguments.contenders
    }
    timings = take_turns(chosen, rounds)

    lengths = [
        [len(example["input_ids"]) for step in steps[first : first + count] for example in step]
        for first in range(count, len(steps), count)
    ]
    limit = timings.pop("matmul", None)
    if timings:
        tokens = sum(map(sum, lengths)) / (rounds * count)
        title = f"{model}, {precision} on {device}, batch {batch} of {tokens:.0f} tokens"
        print_comparison(title, timings, "samples", [len(each) for each in lengths])
    if limit:
        encoder = job.task().stored_architecture()
        flops = [useful_flops(each, encoder) for each in lengths]
        print_useful_rates(timings, flops, limit, 2 * side**3 * products)


def main() -> None:
    compare(make_parser(__doc__).parse())


if __name__ == "__main__":
    main()
