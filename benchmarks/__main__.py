"""Reproduce the manual's measured figures. Run it in a clone, on an otherwise idle machine.

python -m benchmarks                          all of them, which takes hours
python -m benchmarks --quick                  all at tiny sizes, to see that they work
python -m benchmarks squad_speed feed_speed   some
python -m benchmarks squad_speed --rounds 5   one, with flags of its own
python -m benchmarks squad_speed --help       what it measures, and those flags
"""

from __future__ import annotations

import argparse
import os
import platform
import re
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Sequence

from benchmarks.catalogue import BENCHMARKS, summary
from benchmarks.support import data
from benchmarks.support.arguments import SKIPPED


def data_help() -> str:
    files = (
        f"  {file.name}\n{textwrap.indent(textwrap.fill(file.origin, 90), ' ' * 6)}"
        for file in data.FILES
    )
    heading = (
        "Models come from the Hugging Face hub. The data is public, but you must fetch it:\n"
        f"put these files in a folder, and set {data.VARIABLE} to that folder.\n"
    )
    return "\n".join([heading, *files])


def describe_machine() -> str:
    import psutil
    import torch

    from ipu_lm.backends.torch.kernels import library

    processor = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):
        processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    packages = (f"{name} {version(name)}" for name in ("torch", "numpy", "transformers"))
    return (
        f"{processor}; {os.cpu_count()} logical cores, of which torch uses "
        f"{torch.get_num_threads()}; {psutil.virtual_memory().total / 2**30:.0f} GiB; {gpu}\n"
        f"{platform.platform()}; Python {platform.python_version()}, {', '.join(packages)}\n"
        f"ipu-lm's C kernels: {'loaded' if library.load() else 'not built, so torch stands in'}"
    )


def run(name: str, flags: Sequence[str]) -> int:
    """In a process of its own, so that none inherits another's memory or threads."""
    return subprocess.call([sys.executable, "-m", f"benchmarks.{name}", *flags])


def run_all(names: Sequence[str], flags: Sequence[str]) -> int:
    print(describe_machine(), flush=True)
    outcomes = {}
    for name in names:
        print(f"\n== {name}, for docs/{BENCHMARKS[name].page}", flush=True)
        began = time.perf_counter()
        outcome = {0: "done", SKIPPED: "skipped"}.get(run(name, flags), "FAILED")
        outcomes[name] = outcome, time.perf_counter() - began
    print()
    for name, (outcome, seconds) in outcomes.items():
        print(f"{name:20}{outcome:8}{seconds:6.0f} s")
    if "--quick" in flags:
        print("With --quick, the figures mean nothing.")
    return int(any(outcome == "FAILED" for outcome, _ in outcomes.values()))


def main(words: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog=data_help(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help="which to run; by default, all")
    parser.add_argument("--list", action="store_true", help="each one's page and rough duration")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that each works")

    if len(words) > 1 and words[0] in BENCHMARKS and words[1].startswith("-"):
        name, *flags = words
        return run(name, flags) if {"-h", "--help"} & set(flags) else run_all([name], flags)
    arguments = parser.parse_args(words)
    for name in arguments.names:
        if name not in BENCHMARKS:
            parser.error(f"{name} is not one of {', '.join(BENCHMARKS)}")
    names = arguments.names or list(BENCHMARKS)
    if not arguments.list:
        return run_all(names, ["--quick"] if arguments.quick else [])
    for name in names:
        page, minutes = BENCHMARKS[name]
        print(f"{name:20}docs/{page:22}about {minutes} min\n    {summary(name)}")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
