"""SQuAD training: speed, memory and useful FLOP/s, beside Transformers on the same examples.

  ours         ipu-lm as the `base` preset runs it, in one phase
  matmul       a large product by torch, oneDNN and NumPy; the best is the machine's limit
  phased       ipu-lm with a layer a phase, which recomputes
  no-compiler  ipu-lm with CC=false, so that torch's kernels stand in for its own
  sorted       Transformers, each step sorted by length
  padded       Transformers, every example padded to 384 tokens

Transformers has SDPA, fused AdamW, autocast for bfloat16 and a glibc that keeps freed memory. It
takes whichever of its micro-batch sizes proves fastest.
"""

from __future__ import annotations

import argparse
import os
from functools import partial
from typing import Any, Mapping, Sequence

from benchmarks.support import products
from benchmarks.support.arguments import BASE, TINY, Parser
from benchmarks.support.baseline import Baseline, load_model, unpack_examples
from benchmarks.support.ours import squad_job
from benchmarks.support.turns import Contender, Round, print_comparison, take_turns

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


def without_compiler(contender: Contender) -> Round:
    os.environ["CC"] = "false"
    return contender()


def make_parser(description: str | None) -> Parser:
    parser = Parser(description)
    parser.option("contenders", list(CONTENDERS), "which to run", choices=CONTENDERS)
    parser.option("model", BASE, "a checkpoint's name or folder", quick=TINY)
    parser.option("batch", 32, "examples a step", quick=4)
    parser.option("rounds", 3, "timed rounds, after one to warm up", quick=1)
    parser.option("steps", 1, "steps a round", quick=1)
    parser.option("micro_batch", 4, "ipu-lm's, in packed rows")
    parser.option("baseline_micro_batch", [1, 2, 4, 8], "sizes to try, in examples", quick=[2, 4])
    products.add_options(parser)
    parser.option("device", "cpu", "for all contenders", choices=("cpu", "cuda"))
    return parser


def compare(arguments: argparse.Namespace) -> None:
    for precision in arguments.precision:
        _compare_in(precision, arguments)


def _compare_in(precision: str, arguments: argparse.Namespace) -> None:
    model, batch = arguments.model, arguments.batch
    rounds, count = arguments.rounds, arguments.steps
    device = arguments.device
    flags = {"backend": device, "precision": precision, "micro_batch_size": arguments.micro_batch}
    job = squad_job(model, batch, **flags)
    steps = [unpack_examples(streams) for streams in job.steps((rounds + 1) * count)]

    side, repeats = arguments.matmul_side, arguments.matmul_products

    def contender(key: str) -> Contender:
        if key in ("ours", "phased"):
            ours = job if key == "ours" else squad_job(model, batch, layers_per_phase=1, **flags)
            return partial(ours.contender, rounds, count)
        if key == "no-compiler":
            return partial(without_compiler, contender("ours"))
        pad_to = job.settings.model.sequence_length if key == "padded" else None
        baseline = Baseline(
            partial(load_model, model),
            pad_to=pad_to,
            device=device,
            precision=precision,
            keeps_freed_memory=True,
        ).tuned(arguments.baseline_micro_batch, steps[0])
        return partial(baseline.contender, steps, count)

    chosen: dict[str, Contender] = {}
    for key in filter(arguments.contenders.__contains__, CONTENDERS):
        if key == "matmul":
            chosen.update(products.contenders(side, repeats, device, precision))
        else:
            chosen[CONTENDERS[key]] = contender(key)
    timings = take_turns(chosen, rounds)

    lengths = [
        [len(example["input_ids"]) for step in steps[first : first + count] for example in step]
        for first in range(count, len(steps), count)
    ]
    limits = products.take_out(timings)
    if timings:
        tokens = sum(map(sum, lengths)) / (rounds * count)
        title = f"{model}, {precision} on {device}, batch {batch} of {tokens:.0f} tokens"
        print_comparison(title, timings, "samples", [len(each) for each in lengths])
    if limits:
        encoder = job.task().stored_architecture()
        flops = [useful_flops(each, encoder) for each in lengths]
        products.print_useful_rates(timings, flops, limits, 2 * side**3 * repeats)


def main() -> None:
    compare(make_parser(__doc__).parse())


if __name__ == "__main__":
    main()
