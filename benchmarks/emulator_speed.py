"""The `tiny` SQuAD preset on the emulated IPU back ends, beside the CPU back end.

python -m benchmarks.emulator_speed [--rounds N]
"""

from __future__ import annotations

import argparse
from functools import partial

from benchmarks.common import squad_settings, take_turns
from benchmarks.squad_speed import ours

MODEL, BATCH = "google/bert_uncased_L-2_H-128_A-2", 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    executions = {"cpu": {}}
    for backend in ("popxl", "poptorch"):
        for precision in ("float32", "float16"):
            emulated = {"emulate": True, "executable_cache_dir": None, "precision": precision}
            executions[f"{backend}, {precision}"] = {"backend": backend, **emulated}
    contenders = {
        name: partial(ours, squad_settings(MODEL, BATCH, "tiny", **flags), rounds + 1)
        for name, flags in executions.items()
    }
    results = take_turns(contenders, rounds)
    print(f"\n{'':20}{'seconds':>8}{'of the CPU':>12}")
    for name, (seconds, _) in results.items():
        print(f"{name:20}{seconds:8.2f}{seconds / results['cpu'][0]:11.1f}x")


if __name__ == "__main__":
    main()
