"""The census of Graphcore's tests, on an invented checkout with a case for each outcome."""

import pytest

from benchmarks import emulator_census
from benchmarks.support import census
from benchmarks.support.arguments import SKIPPED

CONFTEST = """
def pytest_addoption(parser):
    parser.addoption("--reduced-testing", action="store_true")
"""
TESTS = """
import signal, subprocess, sys
import poptorch, pytest, torch

def relu(x):
    return poptorch.inferenceModel(torch.nn.ReLU())(x)

def test_passes():
    assert relu(torch.tensor([-1.0])).item() == 0

def test_other_wording():
    with pytest.raises(poptorch.Error, match="the SDK's words"):
        relu(torch.ones(0))

def test_reads_the_message():
    with pytest.raises(poptorch.Error) as error:
        relu(torch.ones(0))
    assert str(error.value) == "the SDK's words"

def test_skips():
    pytest.skip()

def test_lacks_a_name():
    poptorch.for_loop

def test_expects_another_error_than_not_emulated():
    with pytest.raises(Exception):
        poptorch.for_loop

def test_is_refused():
    relu(torch.ones(0))

def test_is_not_refused():
    with pytest.raises(poptorch.Error):
        relu(torch.ones(1))

def test_differs():
    torch.testing.assert_close(relu(torch.ones(1)), torch.zeros(1))

def test_starts_a_program():
    subprocess.call([sys.executable, "-c", ""])

def test_is_stopped():
    signal.raise_signal(signal.SIGALRM)

def test_fails_otherwise():
    raise KeyError
"""
FILES = {
    "tests/conftest.py": CONFTEST,
    "tests/all_test.py": TESTS,
    "tests/broken_test.py": "from poptorch import for_loop",
    "docs/user_guide/runs.py": "import poptorch",
    "docs/user_guide/stops.py": "import poptorch\nif __name__ == '__main__': poptorch.for_loop",
    "docs/user_guide/mnist.py": "raise KeyError('this one is left out')",
}


@pytest.mark.slow
@pytest.mark.full_size
def test_each_case_is_counted_under_its_cause(tmp_path, monkeypatch, capfd):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    before = set(tmp_path.rglob("*"))
    monkeypatch.setattr("sys.argv", ["emulator_census", "--poptorch", str(tmp_path), "--reasons"])
    assert emulator_census.main() == 0

    printed = capfd.readouterr().out
    counts = dict.fromkeys(census.OUTCOMES, "1 | 0")
    counts.update({census.PASSED: "1 | 1", census.NOT_EMULATED: "2 | 1"})
    rows = [f"| {outcome} | {count} |" for outcome, count in counts.items()]
    assert printed.splitlines()[2 : 2 + len(rows)] == rows
    assert "    2  NotEmulatedError: poptorch.for_loop is not emulated." in printed
    assert set(tmp_path.rglob("*")) == before


def test_it_needs_a_checkout_of_the_right_repository(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["emulator_census"])
    assert emulator_census.main() == SKIPPED
    monkeypatch.setattr("sys.argv", ["emulator_census", "--popart", str(tmp_path)])
    with pytest.raises(SystemExit, match="is it graphcore/popart"):
        emulator_census.main()
