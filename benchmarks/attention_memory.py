"""The memory that a CPU's attention takes, forward and backward, as a row grows."""

from __future__ import annotations

import psutil
import torch
from torch import nn

from benchmarks.support.arguments import Parser
from benchmarks.support.processes import in_fresh_process, peak_memory
from graphs import packed_attention
from ipu_lm.backends.torch.kernels import best_cpu_kernels

HEADS, SIZE = 12, 64  # BERT-base's


def attend(length: int) -> None:
    query, key, value = (torch.randn(1, HEADS, length, SIZE, requires_grad=True) for _ in range(3))
    ids = torch.ones(1, length, dtype=torch.int32)
    with best_cpu_kernels().running():
        packed_attention(query, key, value, ids, dropout=nn.Dropout(0.1)).sum().backward()


def added_memory(length: int) -> int:
    attend(8)
    before = psutil.Process().memory_info().rss
    attend(length)
    return peak_memory() - before


def main() -> None:
    parser = Parser(__doc__)
    parser.option("lengths", [2048, 8192], "of the row, in tokens", quick=[256, 1024])
    lengths = parser.parse().lengths
    peaks = [in_fresh_process(added_memory, length) for length in lengths]
    for length, peak in zip(lengths, peaks):
        print(f"{length:,} tokens: {peak / 2**20:.1f} MiB, {peak / peaks[0]:.2f}x")


if __name__ == "__main__":
    main()
