"""How Graphcore's own PopXL and PopTorch tests and examples fare on the emulator, by cause.

Give it checkouts of graphcore/popart and graphcore/poptorch at SDK 3.4, and run it on Python 3.8
with torch 2.0, which their tests assume. It fetches nothing, and writes nothing to the checkouts.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple, Sequence

from benchmarks.support.arguments import SKIPPED, Parser
from benchmarks.support.census import OUTCOMES

ROOT = Path(__file__).parents[1]
# These download data or models, work in several processes, or only serve another file.
LEFT_OUT = (
    *("mnist*", "bert_*", "inferenceModel.py", "pipeline_simple.py", "test_multi_instance_*"),
    *("dataloader_test.py", "*_wait_for_ipu_test.py", "leaky_relu_op.py"),
)


class Suite(NamedTuple):
    """Some files of a checkout, and the flags that pytest needs for them."""

    name: str
    checkout: str
    pattern: str
    flags: Sequence[str]


_IN_ONE_PROCESS = ["-k", "not test_distributed_compile"]
_AS_SCRIPTS = ["--census-scripts", "--noconftest"]
SUITES = (
    Suite("PopXL tests", "popart", "tests/integration/popxl/**/test_*.py", ["--device-type=Hw"]),
    Suite("PopXL examples", "popart", "docs/popxl/files/*.py", _AS_SCRIPTS),
    Suite("PopTorch tests", "poptorch", "tests/*_test.py", ["--reduced-testing", *_IN_ONE_PROCESS]),
    Suite("PopTorch examples", "poptorch", "docs/user_guide/*.py", _AS_SCRIPTS),
)


def files_of(suite: Suite, checkout: Path) -> list[Path]:
    found = sorted(checkout.glob(suite.pattern))
    if not found:
        raise SystemExit(f"{checkout} has no {suite.pattern}: is it graphcore/{suite.checkout}?")
    return [path for path in found if not any(map(path.match, LEFT_OUT))]


def run(suite: Suite, checkout: Path, files: Sequence[Path], seconds: int) -> list[list[str]]:
    """Return each case's name, outcome and reason, from a pytest process in an empty folder."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        command = [
            *(sys.executable, "-B", "-m", "pytest", "-c", os.devnull, f"--rootdir={checkout}"),
            *(
                f"--confcutdir={checkout}",
                "-p",
                "no:cacheprovider",
                "--tb=no",
                "-rN",
                "--disable-warnings",
            ),
            *("-p", "benchmarks.support.census", "--continue-on-collection-errors"),
            *(f"--census-report={report}", f"--census-seconds={seconds}", *suite.flags),
            *map(str, files),
        ]
        environment = {**os.environ, "PYTHONPATH": str(ROOT), "PYTEST_ADDOPTS": ""}
        # Its progress goes to stderr, and leaves stdout to the table.
        subprocess.call(command, cwd=folder, env=environment, stdout=sys.__stderr__)
        if not report.exists():
            raise SystemExit(f"pytest did not finish the {suite.name}")
        return json.loads(report.read_text())


def print_table(results: dict[str, list[list[str]]]) -> None:
    counts = [Counter(outcome for _, outcome, _ in cases) for cases in results.values()]
    print(f"| Outcome | {' | '.join(results)} |\n|---|{'--:|' * len(results)}")
    for outcome in OUTCOMES:
        if any(count[outcome] for count in counts):
            print(f"| {outcome} | {' | '.join(str(count[outcome]) for count in counts)} |")


def print_reasons(name: str, cases: list[list[str]]) -> None:
    """List the reasons for failing, the commonest first, each with one of its cases."""
    for outcome in OUTCOMES:
        examples = {reason: case for case, found, reason in cases if found == outcome and reason}
        counts = Counter(reason for _, found, reason in cases if found == outcome and reason)
        if counts:
            print(f"\n{name}. {outcome}")
        for reason, count in counts.most_common():
            print(f"{count:5}  {reason}  [{examples[reason]}]")


def main() -> int:
    parser = Parser(__doc__)
    parser.add_argument("--popart", type=Path, help="a checkout of graphcore/popart")
    parser.add_argument("--poptorch", type=Path, help="a checkout of graphcore/poptorch")
    parser.add_argument("--reasons", action="store_true", help="also say why cases fail")
    parser.option("seconds", 60, "after which a case is stopped")
    parser.option("files", 1000, "the most files that are run of each suite", quick=1)
    arguments = parser.parse()
    suites = [suite for suite in SUITES if getattr(arguments, suite.checkout)]
    if not suites:
        print("Skipped: it needs --popart or --poptorch.")
        return SKIPPED
    results = {}
    for suite in suites:
        checkout = getattr(arguments, suite.checkout).resolve()
        files = files_of(suite, checkout)[: arguments.files]
        results[suite.name] = run(suite, checkout, files, arguments.seconds)
    print_table(results)
    for name, cases in results.items() if arguments.reasons else ():
        print_reasons(name, cases)
    return 0


if __name__ == "__main__":
    sys.exit(main())
