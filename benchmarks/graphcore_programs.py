"""Whether Graphcore's PopXL BERT and tutorials run unchanged under `ipu-lm emulate`.

It needs a checkout of graphcore/examples, and the packages that docs/emulator-addons.md lists.
The tutorials read synthetic digits from a temporary home folder, in place of MNIST.
"""

from __future__ import annotations

import os
import re
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.support.arguments import SKIPPED, Parser

EMULATE = [sys.executable, "-m", "ipu_lm", "emulate"]
SMALL_SQUAD = "squad_training.py --config tiny --sequence_length 32 --vocab_size 512"
BERT_COMMANDS = {
    "-m pytest -p no:cacheprovider tests/unit/layer tests/integration/layer": r"\d+ passed",
    SMALL_SQUAD: "throughput",
    f"{SMALL_SQUAD} --device_iterations 2": "throughput",
    "pretraining.py --config tiny --sequence_length 32 --vocab_size 512": "throughput",
}
# Its result depends on the order that the SDK's scheduler picks, so the emulator refuses it.
REFUSED, REASON = ("2_custom_optimiser", "mnist.py"), "nothing orders them"
SIDE = 28


def write_digits(home: Path, count: int) -> None:
    """Write MNIST's four files. A digit is one of ten random patterns, under noise."""
    folder = home / ".torch" / "datasets" / "MNIST" / "raw"
    folder.mkdir(parents=True)
    random = np.random.default_rng(0)
    patterns = random.random((10, SIDE, SIDE)) < 0.2
    for split, size in ("train", count), ("t10k", 400):
        labels = random.integers(0, 10, size, np.uint8)
        pixels = patterns[labels] ^ (random.random((size, SIDE, SIDE)) < 0.1)
        images = np.where(pixels, 255, 0).astype(np.uint8)
        for name, array in ("images-idx3", images), ("labels-idx1", labels):
            header = struct.pack(f">{1 + array.ndim}i", 0x800 + array.ndim, *array.shape)
            (folder / f"{split}-{name}-ubyte").write_bytes(header + array.tobytes())


def outcome_of(folder: Path, command: str, result: str, home: str) -> str:
    """Run a command, and print its last match of the pattern `result`, or why it failed."""
    done = subprocess.run(
        [*EMULATE, *command.split()],
        cwd=folder,
        env={**os.environ, "HOME": home},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    found = re.findall(result, done.stdout)
    if found and done.returncode == 0:
        outcome, detail = "runs", found[-1]
    elif (folder.name, command) == REFUSED and REASON in done.stdout:
        outcome, detail = "is refused", done.stdout.splitlines()[-1]
    else:
        outcome, detail = "FAILS", done.stdout[-2000:]
    print(f"{folder.name}: {command}: {outcome}: {detail}", flush=True)
    return outcome


def main() -> int:
    parser = Parser(__doc__)
    parser.add_argument("--examples", type=Path, help="the checkout of graphcore/examples")
    parser.option("digits", 2560, "how many the tutorials train on", 256)
    parser.option("only", "", "run only the programs whose folder's name holds this")
    flags = parser.parse()
    if flags.examples is None:
        print("Skipped: give a checkout of graphcore/examples as --examples.")
        return SKIPPED
    programs = [(flags.examples / "nlp/bert/popxl", *each) for each in BERT_COMMANDS.items()]
    for script in sorted(flags.examples.glob("tutorials/tutorials/popxl/*/mnist*.py")):
        programs.append((script.parent, script.name, r"Accuracy on test set: \S+"))
    with tempfile.TemporaryDirectory() as home:
        write_digits(Path(home), flags.digits)
        outcomes = [outcome_of(*each, home) for each in programs if flags.only in each[0].name]
    print(f"{outcomes.count('runs')} of {len(outcomes)} run unchanged")
    return int("FAILS" in outcomes)


if __name__ == "__main__":
    sys.exit(main())
