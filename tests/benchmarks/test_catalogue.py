"""`python -m benchmarks`, and its agreement with the manual."""

import importlib
import re
from pathlib import Path

import pytest

from benchmarks import __main__ as command
from benchmarks.catalogue import BENCHMARKS
from benchmarks.support import data
from benchmarks.support.arguments import SKIPPED, Parser

ROOT = Path(__file__).parents[2]


def named_in(page):
    """The benchmarks of each `python -m benchmarks NAME...`, or of one run as a module or file."""
    found = re.findall(
        r"-m\s+benchmarks((?:[\s.][a-z]+_\w+)+)|benchmarks/(\w+)\.py", page.read_text("utf-8")
    )
    return {name for match in found for name in re.findall(r"\w+", " ".join(match))}


def test_every_module_is_listed():
    modules = {path.stem for path in (ROOT / "benchmarks").glob("[a-z]*.py")}
    assert modules - {"catalogue"} == set(BENCHMARKS)


def test_the_manual_names_no_other_benchmark():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        assert named_in(page) <= {*BENCHMARKS, "catalogue"}, page.name


def test_each_is_named_on_its_page():
    pages = {name: ROOT / "docs" / benchmark.page for name, benchmark in BENCHMARKS.items()}
    assert not {name: page.name for name, page in pages.items() if name not in named_in(page)}


@pytest.mark.parametrize("name", BENCHMARKS)
def test_each_imports_and_explains_itself(name, monkeypatch, capsys):
    module = importlib.import_module(f"benchmarks.{name}")
    monkeypatch.setattr("sys.argv", [name, "--help"])
    with pytest.raises(SystemExit, match=r"^0$"):
        module.main()
    assert "--quick" in capsys.readouterr().out
    assert command.main(["--list", name]) == 0
    assert module.__doc__.splitlines()[0] in capsys.readouterr().out


def test_a_failure_stops_no_other_and_sets_the_status(monkeypatch, capsys):
    statuses = {"squad_speed": 1, "cuda_speed": SKIPPED, "feed_speed": 0}
    monkeypatch.setattr(command, "run", lambda name, flags: statuses[name])
    assert command.main(list(statuses)) == 1
    printed = capsys.readouterr().out
    assert [line.split()[1] for line in printed.splitlines()[-3:]] == ["FAILED", "skipped", "done"]
    assert re.search(r"Python 3\.\d+.*, torch \d", printed)
    assert command.main(["cuda_speed", "feed_speed"]) == 0


def test_flags_reach_the_benchmarks(monkeypatch):
    calls = []
    monkeypatch.setattr(command, "run", lambda *call: calls.append(call) or 0)
    command.main(["squad_speed", "--rounds", "5"])
    command.main(["--quick"])
    assert calls == [("squad_speed", ["--rounds", "5"]), *((n, ["--quick"]) for n in BENCHMARKS)]


def test_quick_changes_only_defaults(monkeypatch):
    parser = Parser("")
    parser.option("rounds", 3, "", quick=1)
    parser.option("batch", 32, "", quick=4)
    monkeypatch.setattr("sys.argv", ["", "--batch", "32", "--quick"])
    assert vars(parser.parse()) == {"quick": True, "rounds": 1, "batch": 32}


def test_missing_data_is_named_with_its_origin(monkeypatch, tmp_path):
    monkeypatch.setenv(data.VARIABLE, str(tmp_path))
    with pytest.raises(SystemExit, match=r"squad/xquad\.en\.json\.gz: .*google-deepmind/xquad"):
        data.XQUAD.path()
    files = [value for value in vars(data).values() if isinstance(value, data.DataFile)]
    assert all(file.name in command.data_help() for file in files)
