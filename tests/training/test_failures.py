"""A run on a disk that fails, in a folder that isn't empty, or with nobody reading its output."""

import errno
import itertools
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

from ipu_lm.cli import main
from ipu_lm.data import files
from ipu_lm.data.feed import PackedFeed
from ipu_lm.training import run_folder
from ipu_lm.training.checkpoints import latest_checkpoint
from ipu_lm.training.logs import Reporter
from ipu_lm.training.validation import Validator
from tests.forked import before_each_write, interrupted_with_its_pipe
from tests.kills import fork, outcome, small_command, wait
from tests.runs import log_of, only_error, squad, squad_arguments

pytestmark = pytest.mark.usefixtures("in_tmp_path")
needs_fork = pytest.mark.skipif(sys.platform == "win32", reason="needs fork")


def signal_before(patch, owner, name, number=signal.SIGTERM, times=1):
    original = getattr(owner, name)

    def signalling(*arguments):
        for _ in range(times):
            signal.raise_signal(number)
        return original(*arguments)

    patch.setattr(owner, name, signalling)


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.full_size
def test_a_run_resumes_after_a_failure_at_any_of_its_writes(monkeypatch, capsys):
    """The second of two updates, with its checkpoint, pruning, best weights, export and scores."""
    tiny = {"layers": 1, "sequence_length": 8, "global_batch_size": 32, "micro_batch_size": 32}
    command = small_command("sentiment", ".", steps=2, keep_checkpoints=1, maximum=1e-6, **tiny)
    with monkeypatch.context() as patch:
        signal_before(patch, Validator, "validate")
        assert main(command) == 143
    shutil.copytree("run", "after-step-1")
    assert main(command) == 0
    expected = outcome(".")
    assert os.listdir("run/best") == ["step-2"]

    for number in itertools.count(1):
        shutil.rmtree("run")
        shutil.copytree("after-step-1", "run")
        attempted = []

        def fail(name, attempted=attempted, number=number):
            attempted.append(name)
            if len(attempted) == number:
                raise OSError(errno.ENOSPC, "No space left on device")

        capsys.readouterr()
        with monkeypatch.context() as patch:
            before_each_write(patch, fail)
            status = main(command)
        if len(attempted) < number:
            break
        if status:  # A failure to tidy up is not an error.
            assert only_error(capsys).endswith(": No space left on device")
            assert latest_checkpoint("run/checkpoints").state.step in (1, 2)
            assert main(command) == 0
            assert "damaged" not in capsys.readouterr().out
        assert outcome(".") == expected, f"after {attempted[:number]}"
    assert {"open", "save_file", "fsync", "replace", "unlink", "rmdir", "mkdir"} <= set(attempted)


@pytest.mark.parametrize("task, place", [("sentiment", "run"), ("squad", "a file")])
def test_a_read_only_disk_is_reported_before_any_training(task, place, monkeypatch, capsys):
    """SQuAD's first write is a temporary file."""

    def refuse(name):
        raise OSError(errno.EROFS, "Read-only file system")

    command = small_command(task, ".")
    assert main([*command, "--max_hours", "1e-9"]) == 0
    before = files_in("run")
    before_each_write(monkeypatch, refuse)
    assert main(command) == 1
    assert only_error(capsys) == f"error: Cannot write {place}: Read-only file system"
    assert files_in("run") == before


def test_a_write_that_the_system_cuts_short_harms_no_checkpoint(capsys):
    resource = pytest.importorskip("resource")
    assert squad(max_hours=1e-9) == 0
    before, usual = files_in("run/checkpoints"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, usual[1]))
    try:
        status = squad()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert status == 1
    assert "step-5" in (line := only_error(capsys)) and "File too large" in line
    assert files_in("run/checkpoints") == before
    assert squad() == 0


@pytest.mark.parametrize("name", ["log.jsonl", "metrics.json", "model/config.json"])
def test_a_users_file_with_a_results_name_is_not_overwritten(name, capsys):
    path = Path("run", name)
    path.parent.mkdir(parents=True)
    path.write_text("mine")
    assert squad() == 1
    assert f"{Path(*path.parts[:2])} would be overwritten" in only_error(capsys)
    assert path.read_text() == "mine"


def test_best_weights_from_beyond_the_checkpoint_are_not_exported():
    assert main(small_command("sentiment", ".")) == 0
    for name in "checkpoints", "model":
        shutil.rmtree(Path("run", name))
    assert main(small_command("sentiment", ".", steps=1, maximum=0)) == 0
    assert os.listdir("run/best") == ["step-1"]


def test_a_validation_cut_short_is_made_up_with_several_updates_a_call(monkeypatch):
    command = small_command("sentiment", ".", device_iterations=2)
    with monkeypatch.context() as patch:
        signal_before(patch, Validator, "validate", signal.SIGINT, times=2)
        assert main(command) == 130
    assert main(command) == 0
    assert [line["step"] for line in log_of(name="validation.jsonl")] == [3, 6, 8]


def test_a_ctrl_c_that_torchrun_passes_on_is_not_a_second_one(monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    signal_before(monkeypatch, Reporter, "report", signal.SIGINT, times=2)
    assert squad() == 130
    assert os.listdir("run/checkpoints") == ["step-1"]


@needs_fork
def test_ctrl_c_saves_although_it_has_ended_the_reader_of_the_output():
    assert wait(fork(interrupted_with_its_pipe, squad_arguments())) == 130
    assert os.listdir("run/checkpoints") == ["step-1"]


def test_on_save_gets_the_best_weights_too_and_knows_the_home_folder(monkeypatch):
    commands = []
    monkeypatch.setattr(run_folder.subprocess, "run", lambda words, **_: commands.append(words))
    assert main(small_command("sentiment", ".", steps=1, on_save="cp -rt ~/drive")) == 0
    assert commands == [
        ["cp", "-rt", os.path.expanduser("~/drive"), str(Path("run", name, "step-1").resolve())]
        for name in ("checkpoints", "best")
    ]


def test_a_feed_that_ends_too_soon_gets_one_line(monkeypatch, capsys):
    steps = PackedFeed.steps
    monkeypatch.setattr(PackedFeed, "steps", lambda *given: itertools.islice(steps(*given), 3))
    assert squad(device_iterations=2) == 1
    assert "feed ended before step 5" in only_error(capsys)
    assert len(log_of()) == 3


def test_running_out_of_memory_gets_one_line(monkeypatch, capsys):
    monkeypatch.setattr(files, "_read_bytes", lambda *_: bytearray(2**62))
    assert squad() == 1
    assert "Out of memory" in only_error(capsys)
