"""Time and memory to refuse gzipped input that is past a limit, in 512 MiB of address space."""

from __future__ import annotations

import gzip
import os
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.support.arguments import SKIPPED, Parser
from benchmarks.support.processes import in_fresh_process, peak_memory
from ipu_lm import UserError
from ipu_lm.data.files import corpus_lines
from ipu_lm.tasks.sentiment.reviews import Columns, read_labelled
from ipu_lm.tasks.squad.questions import read_questions

MIB = 2**20
READERS = {
    "json": lambda path: read_questions(path, for_training=True),
    "csv": lambda path: read_labelled(path, Columns()),
    "txt": lambda path: list(corpus_lines(path)),
}
# The reader, how the file starts, the byte that then repeats, and for how many MiB.
CASES = {
    "json": ("json", b"[", b" ", 10 * 1024),
    "passage": ("json", b'{"context": "', b"a", 512),
    "csv-line": ("csv", b"text,label\n", b"a", 512),
    "corpus-line": ("txt", b"", b"a", 10 * 1024),
}


def refuse(reader: str, path: Path) -> str:
    import resource

    resource.setrlimit(resource.RLIMIT_AS, (512 * MIB, 512 * MIB))
    began = time.perf_counter()
    try:
        READERS[reader](path)
    except UserError as error:
        return (
            f"refused in {time.perf_counter() - began:.1f} s, peak memory "
            f"{peak_memory() / 1e6:.0f} MB: {str(error).replace(str(path), path.name)}"
        )
    raise AssertionError(f"{path.name} was not refused")


def main() -> int:
    parser = Parser(__doc__)
    parser.option("cases", list(CASES), "which to try", quick=["passage"], choices=CASES)
    cases = parser.parse().cases
    if sys.platform != "linux":
        print("Skipped: it needs Linux's cap on memory")
        return SKIPPED
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Each of NumPy's threads takes address space.
    with tempfile.TemporaryDirectory() as folder:
        for name in cases:
            reader, start, byte, size = CASES[name]
            path = Path(folder, f"data.{reader}.gz")  # Gzip files may be joined end to end.
            path.write_bytes(gzip.compress(start) + gzip.compress(byte * MIB) * size)
            print(f"{name}, {size:,} MiB: {in_fresh_process(refuse, reader, path)}", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
