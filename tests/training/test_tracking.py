"""Weights & Biases across resumes and failures: offline, or against stand-ins."""

import json
import os
import shutil
import subprocess
import sys
import threading
import types
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import wandb

from ipu_lm.tasks.catalogue import find_task
from ipu_lm.training import logs
from ipu_lm.training.run_folder import RunFolder
from tests.runs import ROOT, log_of, squad

pytestmark = pytest.mark.usefixtures("in_tmp_path")


@pytest.fixture
def service(monkeypatch):
    """Keeps the steps of each run. `before` is called with the name of each request."""
    service = types.SimpleNamespace(runs={}, before=lambda request: None)

    def init(id, resume, **others):
        service.before("init")
        assert resume == "allow"
        steps = service.runs.setdefault(id, [])
        return types.SimpleNamespace(
            step=max(steps, default=-1) + 1,
            log=lambda values, step: service.before("log") or steps.append(step),
            finish=lambda exit_code: service.before("finish"),
        )

    offline = types.SimpleNamespace(
        settings=types.SimpleNamespace(mode="offline"), most_recent_active_run=None
    )
    monkeypatch.setattr(wandb, "setup", lambda: offline)
    monkeypatch.setattr(wandb, "teardown", lambda: None)
    monkeypatch.setattr(wandb, "init", init)
    return service


def test_a_run_that_died_before_its_first_checkpoint_continues_the_same_one(service, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(RunFolder, "save_checkpoint", lambda *arguments: 1 / 0)
        squad(wandb=True, save_steps=3)
    assert squad(wandb=True) == 0
    assert list(service.runs.values()) == [[1, 2, 3, 4, 5]]


def test_checkpoints_alone_carry_it_on_through_a_command_that_reports_nothing(service):
    assert squad(wandb=True, max_hours=1e-9) == 0
    shutil.rmtree("run/wandb")
    assert squad(wandb=False, max_hours=1e-9) == 0
    assert squad(wandb=True) == 0
    assert squad(wandb=True, resume_from="run", output_dir="longer", steps=6) == 0
    assert list(service.runs.values()) == [[1, 3, 4, 5], [6]]


@pytest.mark.parametrize("hangs", [False, True], ids=["fails", "hangs"])
@pytest.mark.parametrize("failing", ["init", "log", "finish"])
def test_a_broken_connection_never_stops_training(service, failing, hangs, monkeypatch, capsys):
    released = threading.Event()

    def before(request):
        if request == failing:
            released.wait(None if hangs else 0)
            raise ConnectionError("unreachable")

    service.before = before
    monkeypatch.setattr(logs, "PATIENCE_SECONDS", 0.3)
    try:
        assert squad(wandb=True, steps=2) == 0
    finally:
        released.set()
    assert len(log_of()) == 2 and Path("run/model").exists()
    assert capsys.readouterr().out.count("Going on without Weights & Biases") == 1


def test_a_callers_open_run_is_neither_taken_over_nor_finished(monkeypatch):
    settings = find_task("squad").settings("base", {})
    monkeypatch.setenv("WANDB_RUN_ID", "theirs")
    try:
        theirs = wandb.init(dir=".", id="theirs")
        theirs.log({"own": 1}, step=100)
        with logs.Tracker() as tracker:
            assert (ours := tracker.start(settings, Path(), None)) != "theirs"
            tracker.log({"Loss": 31.625}, 1)
            tracker.log({"Loss": 1.0}, 2)  # The last is printed, and so reaches both runs.
            tracker.summarise({"f1": 50.0})
        with logs.Tracker() as tracker:
            tracker.start(settings, Path(), "failing")
            tracker.upload(Path("absent"), "name", "model")
        wandb.log({"own": 2}, step=101)
        assert wandb.run is theirs and "f1" not in dict(theirs.summary)
    finally:
        wandb.teardown()
    stored = Path("wandb").glob("offline-*/*.wandb")
    assert [path.stem for path in stored if b"31.625" in path.read_bytes()] == [f"run-{ours}"]


class GoesSilent(BaseHTTPRequestHandler):
    """Lets a run begin, and then takes none of its data."""

    def do_POST(self):
        request = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path != "/graphql" or b"createRunFiles" in request:
            self.server.ignored.append(self.path)
            self.server.released.wait()
            return
        project = {"id": "1", "name": "ipu-lm", "entity": {"id": "1", "name": "team"}}
        run = {"bucket": {"id": "1", "name": "run", "project": project}, "inserted": True}
        data = {"viewer": {"entity": "team"}, "serverInfo": {"features": []}, "upsertBucket": run}
        body = json.dumps({"data": data}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


REPORT_ONE_STEP = """
from pathlib import Path
from ipu_lm.tasks.catalogue import find_task
from ipu_lm.training import logs

with logs.Tracker() as tracker:
    tracker.start(find_task("squad").settings("base", {}), Path(), None)
    tracker.log({"Loss": 1.0}, 1)
    logs.PATIENCE_SECONDS = 4
"""


@pytest.mark.full_size
def test_the_real_wandb_lets_python_exit_when_its_server_goes_silent(in_tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), GoesSilent) as server:
        server.released, server.ignored = threading.Event(), []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        environment = {
            "PATH": os.environ["PATH"],
            "PYTHONPATH": str(ROOT),
            "HOME": str(in_tmp_path),
            "WANDB_API_KEY": "0" * 40,
            "WANDB_ERROR_REPORTING": "false",
            "WANDB_BASE_URL": f"http://127.0.0.1:{server.server_port}",
        }
        try:
            with open("console", "w") as console:
                command = [sys.executable, "-c", REPORT_ONE_STEP]
                subprocess.run(command, env=environment, stderr=console, timeout=150, check=True)
        finally:
            server.released.set()
            server.shutdown()
    assert "which failed: no answer in 4 seconds" in Path("console").read_text()
    assert server.ignored
