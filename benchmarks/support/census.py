"""A pytest plugin that runs Graphcore's tests on the emulator, and notes each one's outcome.

Their comparisons with the SDK's log and with the wording of its errors are turned off, so that
the rest of such a test still runs. Nothing else in them is changed.
"""

from __future__ import annotations

import contextlib
import gc
import json
import os
import re
import runpy
import signal
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, Callable, ContextManager, Iterator
from unittest import mock

import pytest

from ipu_lm import emulator
from ipu_lm.emulator.unsupported import missing_names, not_emulated

PASSED = "Passed"
PASSED_BUT_FOR_WORDING = "Passed, without comparing the SDK's log or an error's wording"
SKIPPED = "Skipped by the test itself"
NOT_EMULATED = "Failed: uses something not emulated"
REFUSED = "Failed: the emulator raised an error"
NOT_REFUSED = "Failed: expects an error that the emulator doesn't raise"
WORDING = "Failed: reads the SDK's log or an error's wording in a way of its own"
VALUE_DIFFERS = "Failed: a value differs"
NEEDS_MORE = "Failed: needs another package or program"
TOO_SLOW = "Failed: stopped for time"
OTHER = "Failed: another cause"
NOT_IMPORTED = "Files that do not import"
OUTCOMES = (
    *(PASSED, PASSED_BUT_FOR_WORDING, SKIPPED, NOT_EMULATED, REFUSED, NOT_REFUSED),
    *(WORDING, VALUE_DIFFERS, NEEDS_MORE, TOO_SLOW, OTHER, NOT_IMPORTED),
)

_COMPARISONS = re.compile(r"not close|not equal|not almost equal|allclose|array_equal", re.I)
_READS_TEXT = re.compile(r"\.value\b|\blog|log\.text|capfd|re\.match")
_WAYS_OUT = ("socket.connect", "socket.getaddrinfo", "subprocess.Popen", "os.system")


class OutOfTime(Exception):
    """A case has used up its time."""


class NotAllowed(Exception):
    """A case tried to reach the network, or to start a program that might."""


def cause_of(failure: pytest.ExceptionInfo[BaseException]) -> str:
    text = str(failure.value)
    if failure.errisinstance(OutOfTime):
        return TOO_SLOW
    if "not emulated" in text:
        return NOT_EMULATED
    if failure.errisinstance((ModuleNotFoundError, NotAllowed)):
        return NEEDS_MORE
    if "DID NOT RAISE" in text:
        return NOT_REFUSED
    if Path(emulator.__file__).parent in Path(failure.traceback[-1].path).parents:
        return REFUSED
    if _COMPARISONS.search(text):
        return VALUE_DIFFERS
    return WORDING if _READS_TEXT.search(str(failure.traceback[-1].statement)) else OTHER


def reason_for(text: str) -> str:
    """Return an error's first line without its place, so that like errors can be counted."""
    return re.sub(r"^E +| \(at \S+\)|\S+\.py:\d+: ", "", text.strip().partition("\n")[0])[:120]


class _AnyLog(mock.MagicMock):
    """A stand-in for Graphcore's log checker, whose every assertion holds."""

    def __getattr__(self, name: str) -> Any:
        return mock.MagicMock() if name.startswith("assert") else super().__getattr__(name)


class _Reusable:
    """A context manager that is made anew for each `with`, as a test may use one twice."""

    def __init__(self, make: Callable[[], ContextManager[Any]]) -> None:
        self._make = make

    def __enter__(self) -> Any:
        self._current = self._make()
        return self._current.__enter__()

    def __exit__(self, *failure: Any) -> bool | None:
        return self._current.__exit__(*failure)


class Script(pytest.Item):
    """An example, which passes if it runs to its end."""

    def runtest(self) -> None:
        with mock.patch.multiple(sys, argv=[self.name], path=[str(self.path.parent), *sys.path]):
            runpy.run_path(str(self.path), run_name="__main__")


class ScriptFile(pytest.File):
    """A file that is one case, and holds no tests."""

    def collect(self) -> Iterator[Script]:
        yield Script.from_parent(self, name=self.path.name)


class Census:
    """The hooks that watch one run of pytest."""

    def __init__(self, options: Any) -> None:
        self._options, self._cases = options, {}
        self._wording_ignored = self._in_a_case = False
        self._raises, pytest.raises = pytest.raises, self._raises_whatever_it_says  # type: ignore
        sys.addaudithook(self._stay_inside)
        signal.signal(signal.SIGALRM, self._stop)

    def _raises_whatever_it_says(self, expected: Any, match: Any = None) -> _Reusable:
        return _Reusable(lambda: self._expect(expected, match))

    @contextlib.contextmanager
    def _expect(self, expected: Any, match: Any) -> Iterator[Any]:
        with self._raises(expected) as raised:
            yield raised
        if "not emulated" in str(raised.value):  # It is not the error that the test is about.
            raise raised.value
        if match and not re.search(match, str(raised.value)):
            self._wording_ignored = True

    def _ignore_log(self, *_: Any) -> _AnyLog:
        self._wording_ignored = True
        return _AnyLog()

    def _stay_inside(self, event: str, arguments: Any) -> None:
        if self._in_a_case and event in _WAYS_OUT:
            raise NotAllowed(event)

    def _stop(self, *_: Any) -> None:
        raise OutOfTime(f"{self._options.census_seconds} s")

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makemodule(self, module_path: Path, parent: Any) -> ScriptFile | None:
        if self._options.census_scripts:
            return ScriptFile.from_parent(parent, path=module_path)
        return None

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._cases[report.nodeid] = (
                NOT_IMPORTED,
                reason_for(str(report.longrepr).splitlines()[-1]),
            )

    def pytest_collection_finish(self) -> None:
        if "helpers" in sys.modules:
            sys.modules["helpers"].LogChecker = self._ignore_log
        gc.freeze()  # Each case collects garbage, which would walk all of torch.

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_call(self) -> Iterator[None]:
        gc.collect()  # It frees the IPUs of earlier cases.
        self._wording_ignored, self._in_a_case = False, True
        signal.alarm(self._options.census_seconds)
        # Some cases leave the environment changed, which would fail later ones.
        with mock.patch.dict(os.environ):
            yield
        signal.alarm(0)
        self._in_a_case = False

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: Any) -> Iterator[None]:
        report = (yield).get_result()
        if report.skipped:
            self._cases[item.nodeid] = SKIPPED, ""
        elif report.failed and call.excinfo:
            reason = reason_for(f"{call.excinfo.typename}: {str(call.excinfo.value).strip()}")
            self._cases[item.nodeid] = cause_of(call.excinfo), reason
        elif call.when == "call":
            self._cases[item.nodeid] = (
                PASSED_BUT_FOR_WORDING if self._wording_ignored else PASSED,
                "",
            )

    def pytest_sessionfinish(self, exitstatus: int) -> None:
        if exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
            cases = [[name, *found] for name, found in self._cases.items()]
            self._options.census_report.write_text(json.dumps(cases))


def pytest_addoption(parser: pytest.Parser) -> None:
    """Also put the emulator in place, since Graphcore's conftest.py imports the SDK."""
    parser.addoption("--census-report", type=Path)
    parser.addoption("--census-seconds", type=int)
    parser.addoption("--census-scripts", action="store_true")
    emulator.install()
    poptorch = __import__("poptorch")
    core = ModuleType("poptorch.poptorch_core")
    vars(core).update(
        Error=poptorch.Error,
        isCompilingWithDispatcher=poptorch.isRunningOnIpu,
        __getattr__=missing_names(core.__name__),
    )
    poptorch.poptorch_core = sys.modules[core.__name__] = core
    sys.modules["test_util"] = SimpleNamespace(
        requires_ipu=lambda test: test,
        requires_ipu_model=lambda test: test,
        create_test_device=_no_device,
    )


def _no_device(*_: Any, **__: Any) -> None:
    raise not_emulated("A PopART device")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Census(config.option))
