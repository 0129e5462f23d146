import json
import os
import time
from pathlib import Path

import pytest

from tests.runs import ROOT, log_of, write_questions

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")
jupyter_client = pytest.importorskip("jupyter_client")

# What each notebook's "parameters" cell becomes, and something that it must then print.
SMALL = {
    "squad": ('{"config": "demo", "steps": 20}', "When does the otter swim?"),
    "finetune": ('{"config": "demo", "steps": 40}', "The sky is blue."),
    "schedules": ('{**settings, "steps": 4}', "The losses differ by at most"),
    "your-own-model": ('{**settings, "steps": 50}', "step 50: loss"),
}


@pytest.fixture
def kernel_folder(in_tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.setenv("IPYTHONDIR", str(in_tmp_path / "ipython"))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    return in_tmp_path


def test_every_notebook_is_listed_and_has_no_outputs():
    paths = list((ROOT / "notebooks").glob("*.ipynb"))
    assert {path.stem for path in paths} == {*SMALL}
    for path in paths:
        assert not any(cell.get("outputs") for cell in json.loads(path.read_bytes())["cells"])


@pytest.mark.slow
@pytest.mark.full_size
@pytest.mark.parametrize("name", SMALL)
def test_a_notebook_runs_with_bars_and_pictures(name, kernel_folder):
    settings, expected = SMALL[name]
    notebook = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", as_version=4)
    (parameters,) = (
        cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ())
    )
    parameters.source += f"\nsettings = {settings}"
    nbclient.NotebookClient(notebook, timeout=600).execute()

    install, *cells = (cell for cell in notebook.cells if cell.cell_type == "code")
    assert install.outputs == []
    outputs = [output for cell in cells for output in cell.outputs]
    printed = "".join(output.get("text", "") for output in outputs)
    assert expected in printed
    assert "Back end: " in printed
    assert "\r" not in printed
    shown = {kind for output in outputs for kind in output.get("data", ())}
    assert {"image/png", "application/vnd.jupyter.widget-view+json"} <= shown


TRAINING_CELL = """
import ipu_lm
ipu_lm.squad(
    "demo", train_file="questions.jsonl", do_eval=False, hidden_size=16, heads=2, steps=5000,
    global_batch_size=4, backend="popxl", emulate=True, executable_cache_dir=None, output_dir="run",
)
"""


@pytest.mark.slow
def test_an_interrupted_cell_frees_the_ipus_and_continues_when_run_again(kernel_folder):
    write_questions("questions.jsonl")
    manager, client = jupyter_client.manager.start_new_kernel(startup_timeout=300)
    try:
        client.execute("", reply=True, timeout=300)  # drains the replies left from starting
        done, log = [], Path("run/log.jsonl")
        for _ in range(2):
            client.execute(TRAINING_CELL, stop_on_error=False)
            while not (log.exists() and log.read_text().count("\n") >= len(done) + 2):
                assert not client.shell_channel.msg_ready(), client.get_shell_msg()["content"]
                time.sleep(0.05)
            manager.interrupt_kernel()
            assert client.get_shell_msg(timeout=300)["content"]["ename"] == "Stopped"

            assert log_of()[: len(done)] == done  # with their timings, so they weren't run again
            done = log_of()
            assert Path(f"run/checkpoints/step-{len(done)}").is_dir()
            free = "from ipu_lm.emulator import machine; assert not machine.attached_ipus()"
            assert client.execute(free, reply=True, timeout=300)["content"]["status"] == "ok"
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
