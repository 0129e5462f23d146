"""The machine's limit: the fastest large matrix product of torch, oneDNN or NumPy."""

from __future__ import annotations

from functools import partial
from statistics import median
from typing import Mapping, Sequence

import numpy as np
import torch

from benchmarks.support.arguments import Parser
from benchmarks.support.turns import Contender, Round, Timing
from ipu_lm.core.cpu import this_cpu

_PREFIX = "product by "


def add_precisions(parser: Parser) -> None:
    usual = ["float32", "bfloat16"] if this_cpu().has_bfloat16 else ["float32"]
    choices = ("float32", "bfloat16")
    parser.option("precision", usual, "a comparison for each", quick=["float32"], choices=choices)


def add_options(parser: Parser) -> None:
    add_precisions(parser)
    parser.option("matmul_side", 3072, "of the square matrices of the limit", quick=256)
    parser.option("matmul_products", 6, "in a round", quick=2)


def contenders(side: int, count: int, device: str, precision: str) -> dict[str, Contender]:
    """In bfloat16 torch's product is oneDNN's, and NumPy has none."""
    libraries = ["torch"]
    if (device, precision) == ("cpu", "float32"):
        libraries += ["NumPy", *(["oneDNN"] if torch.backends.mkldnn.is_available() else [])]
    options = side, count, device, precision
    return {_PREFIX + name: partial(_multiplying, name, *options) for name in libraries}


def _multiplying(library: str, side: int, count: int, device: str, precision: str) -> Round:
    left, right, out = torch.randn(3, side, side, device=device, dtype=getattr(torch, precision))
    if library == "NumPy":
        multiply = partial(np.matmul, left.numpy(), right.numpy(), out=out.numpy())
    elif library == "oneDNN":
        multiply = partial(torch.nn.functional.linear, left.to_mkldnn(), right.to_mkldnn())
    else:
        multiply = partial(torch.mm, left, right, out=out)

    def run_round(number: int) -> None:
        for _ in range(count):
            multiply()

    return run_round


def take_out(timings: dict[str, Timing]) -> dict[str, Timing]:
    return {name: timings.pop(name) for name in list(timings) if name.startswith(_PREFIX)}


def print_useful_rates(
    timings: Mapping[str, Timing],
    flops: Sequence[int],
    limits: Mapping[str, Timing],
    limit_flops: int,
) -> None:
    """Each contender's useful work, as a share of the best product in the same round."""
    best = Timing([min(each) for each in zip(*(limit.seconds for limit in limits.values()))])
    print(f"\n{'':32}{'useful GFLOP/s':>15}{'of the best':>13}{'(range)':>13}")
    for name, limit in limits.items():
        print(f"{name:32}{limit.rate(limit_flops) / 1e9:15.0f}")
    for name, timing in timings.items():
        shares = [work / limit_flops / ratio for work, ratio in zip(flops, timing.ratios(best))]
        spread = f"({min(shares):.0%}-{max(shares):.0%})"
        print(f"{name:32}{timing.rate(flops) / 1e9:15.0f}{median(shares):13.1%}{spread:>13}")
