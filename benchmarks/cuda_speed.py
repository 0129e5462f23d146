"""The `squad_speed` comparison on a GPU, in bfloat16.

Transformers runs under autocast, with SDPA and fused AdamW. Each round is timed until the GPU has
finished it, and memory is what torch allocated on the GPU. `--device cpu` runs the same code.
"""

from __future__ import annotations

import torch

from benchmarks import squad_speed
from benchmarks.support.arguments import SKIPPED


def main() -> int:
    parser = squad_speed.make_parser(__doc__)
    parser.set_defaults(
        contenders=[key for key in squad_speed.CONTENDERS if key != "no-compiler"],
        device="cuda",
        precision=["bfloat16"],
        steps=20,  # One is over too soon to time.
        rounds=5,
        micro_batch=16,
        baseline_micro_batch=[8, 16, 32],
        matmul_side=8192,
        matmul_products=200,
    )
    arguments = parser.parse()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        print(f"Skipped: torch {torch.__version__} finds no GPU")
        return SKIPPED
    squad_speed.compare(arguments)
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
