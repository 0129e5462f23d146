"""Runs a command from the manual at a small size, and checks that it had its effect."""

import contextlib
import io
import json
import math
import os
import re
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch

from ipu_lm.cli import main
from tests.docs.stand_ins import SENTIMENT_RUN, SQUAD_RUN
from tests.kills import fork, wait
from tests.runs import LOOPBACK, ROOT, flags, log_of, metrics_of, torchrun

NOT_RUN = {
    r"^(make|pip|python -m pip|git clone|cd) ": "installs or tests the project, as .ci/run does",
    r"^(source|\.) ": "changes the shell, for .venv or for the Poplar SDK",
    r"^python -m benchmarks": "takes minutes on real data; tests/benchmarks runs it small",
    r"^poprun ": "comes with the Poplar SDK",
    r"--num-instances": "starts several processes; test_poprun.py and the SQuAD tests run both",
    r"tests/unit/layer|squad_training\.py": "is Graphcore's; benchmarks graphcore_programs runs it",
    r"--nnodes": "needs a second machine",
    r"--backend cuda": "needs a GPU",
}
STEPS = 2


def is_listed(words):
    return any(re.search(pattern, " ".join(words)) for pattern in NOT_RUN)


def task_of(words):
    """The task that a command runs, or None, and the words after its name."""
    pattern = r"(?:ipu-lm |run_)(squad|pretrain|sentiment|finetune)(?:\.py)?$"
    for end in range(1, len(words) + 1):
        if found := re.search(pattern, " ".join(words[:end])):
            return found[1], words[end:]
    return None, []


def run_small(words):
    task, arguments = task_of(words)
    if task:
        _run_task(task, words, arguments)
    else:
        assert words[0] == "ipu-lm" and words[1] in _OTHERS, "it is neither run nor in NOT_RUN"
        _OTHERS[words[1]](words)


def output_of(words):
    """Run a command as it is, which must succeed."""
    if words[0] == "torchrun":
        words = [str(ROOT / word) if word.startswith("run_") else word for word in words[1:]]
        environment = {**os.environ, **LOOPBACK}
        return subprocess.check_output(torchrun(*words), env=environment, text=True, timeout=300)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert _exit_status(words) == 0, output.getvalue()
    return output.getvalue()


def _exit_status(words):
    if words[0] == "ipu-lm":
        return main(words[1:])
    assert words[0] == "python", "it is neither run nor in NOT_RUN"
    with mock.patch.object(sys, "argv", words[1:]):
        try:
            runpy.run_path(str(ROOT / words[1]), run_name="__main__")
        except SystemExit as request:
            return request.code
    return 0


def _run_task(task, words, arguments):
    """A later flag beats an earlier one, so the page's own are still read."""
    given = dict(zip(arguments, [*arguments[1:], None]))
    # Commands on a page are often alternatives, and one must not resume another.
    folder = Path(given.get("--output_dir", "").lstrip("/") or tempfile.mkdtemp(dir="runs"))
    small = {"output_dir": folder, "wandb": False}
    if "--plan" in given:
        assert "Fits" in output_of([*words, *flags(**small)])
        assert (folder / "timeline.png").exists()
        return

    small.update(steps=STEPS, global_batch_size=4, sequence_length=64)
    if task == "finetune":
        small.update(sample_replies=0)
    if task == "pretrain":
        small.update(max_eval_steps=1, eval_batch_size=4)
        if "--hf_model" not in given:
            small.update(layers=2, hidden_size=16, heads=2)
    backend = given.get("--backend")
    if on_ipus := backend in ("popxl", "poptorch") or "--target" in given:
        small.update(emulate=True, executable_cache_dir=folder / "executables")
    output = output_of([*words, *flags(**small)])

    if not backend:
        backend = "popxl|poptorch" if on_ipus else "cuda" if torch.cuda.is_available() else "cpu"
    assert re.search(rf"Back end: ({backend}) \({'emulated' if on_ipus else ''}", output)
    if on_ipus:
        assert any((folder / "executables").iterdir())
    if "--compile_only" in given:
        assert not (folder / "log.jsonl").exists()
        return
    if given.get("--do_train") != "False":
        assert [math.isfinite(line["loss"]) for line in log_of(folder)] == [True] * STEPS
        assert (folder / "checkpoints" / f"step-{STEPS}").is_dir()
        assert (folder / "model" / "config.json").is_file()
    if given.get("--do_eval") != "False":
        assert metrics_of(folder)


def _predict(words):
    run, key = (SQUAD_RUN, "answer") if words[1] == "answer" else (SENTIMENT_RUN, "label")
    output = output_of([word.replace("RUN_FOLDER", run) for word in words])
    assert {key in json.loads(line) for line in output.splitlines()} == {True}


def _doctor(words):
    assert ": ok" in output_of(words)


def _emulate(words):
    """In a process of its own, since the emulator stays installed."""
    assert wait(fork(_emulate_in, os.getcwd(), words)) == 0


def _emulate_in(folder, words):
    os.chdir(folder)
    os.environ.pop("PYTEST_ADDOPTS", None)  # They are for this run, not for a page's own pytest.
    assert re.search("emulated by ipu_lm|1 passed", output_of(words))


def _generate(words):
    """A later flag beats an earlier one."""
    output = output_of([*words, *flags(max_new_tokens=3)])
    assert '"reply": ' in output if "--input_file" in words else output.endswith("\n")


_OTHERS = {
    "generate": _generate,
    "answer": _predict,
    "classify": _predict,
    "doctor": _doctor,
    "emulate": _emulate,
}
