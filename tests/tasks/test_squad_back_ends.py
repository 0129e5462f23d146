"""The whole command on the emulated IPU back ends and under torchrun, against the CPU."""

import os
import subprocess
import sys
import types
from pathlib import Path

import pytest

from ipu_lm.backends import sdk
from ipu_lm.cli import main
from ipu_lm.emulator import machine
from tests.runs import (
    LOOPBACK,
    ROOT,
    flags,
    log_of,
    metrics_of,
    only_error,
    squad,
    squad_arguments,
    torchrun,
    weights_of,
)
from tests.support import assert_same_tensors

pytestmark = pytest.mark.usefixtures("in_tmp_path")

COMMON = {"epsilon": 1e-3, "do_eval": True}
POPXL = {"backend": "popxl", "emulate": True, "precision": "float32"}
POPTORCH = {**POPXL, "backend": "poptorch"}


def assert_same_run(actual, expected):
    assert_same_tensors(weights_of(actual), weights_of(expected))
    losses = [[line["loss"] for line in log_of(folder)] for folder in (actual, expected)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    assert metrics_of(actual) == metrics_of(expected)
    assert Path(actual, "model/model.safetensors").exists()


@pytest.mark.parametrize(
    "execution",
    [{**POPXL, "data_parallel": 4, "device_iterations": 2}, {**POPTORCH, "layers_per_ipu": 1}],
    ids=["popxl", "poptorch"],
)
def test_training_and_evaluation_take_turns_on_four_ipus(execution, capsys):
    assert squad(output_dir="cpu", **COMMON) == 0
    assert squad(target="pod4", **COMMON, **execution) == 0
    assert "emulated IPU-POD4, on a CPU" in capsys.readouterr().out
    assert_same_run("run", "cpu")


def test_one_run_moves_through_every_back_end():
    assert squad(output_dir="cpu", **COMMON) == 0
    for execution in POPXL, {}, POPTORCH, POPXL:
        assert squad(max_hours=1e-9, **COMMON, **execution) == 0
    assert len(log_of()) == 4
    assert squad(**COMMON) == 0
    assert_same_run("run", "cpu")


@pytest.mark.parametrize("execution", [POPXL, POPTORCH], ids=["popxl", "poptorch"])
def test_compile_only_fills_the_cache_for_other_seeds_and_rates(execution, monkeypatch):
    fixed = {"rows_per_step": 8, "dropout_prob": 0.1, **COMMON, **execution}
    with monkeypatch.context() as patch:
        patch.setattr(machine, "attach", lambda count: pytest.fail("attached"))
        assert squad(compile_only=True, **fixed) == 0
    compiled = sorted(os.listdir("executables"))
    assert len(compiled) == 2
    assert squad(seed=1, maximum=0.01, steps=1, **fixed) == 0
    assert sorted(os.listdir("executables")) == compiled


@pytest.mark.parametrize("backend", ["cpu", "popxl", "poptorch"])
def test_a_run_that_only_evaluates_is_planned_as_inference(backend, capsys):
    target = "auto" if backend == "cpu" else "pod4"
    assert squad(plan=True, do_train=False, do_eval=True, backend=backend, target=target) == 0
    (schedule,) = (line for line in capsys.readouterr().out.splitlines() if "Schedule" in line)
    assert "inference" in schedule


def test_profiling_without_training_is_refused(capsys):
    assert squad(profile=True, do_train=False, do_eval=True) == 1
    assert "--profile" in only_error(capsys)


def test_compiling_without_a_cache_says_that_nothing_is_kept(capsys):
    assert squad(compile_only=True, executable_cache_dir=None, **POPXL) == 0
    assert "nothing is kept" in "".join(capsys.readouterr())


@pytest.mark.slow
def test_two_poprun_instances_train_save_resume_and_score_as_one_does(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    # A step has three rows, so with one for each replica both instances get some.
    settings = {"save_steps": 2, "micro_batch_size": 1, **COMMON, **POPXL}
    assert squad(output_dir="one", data_parallel=4, **settings) == 0
    poprun = ["emulate", "--num-instances=2", "--num-replicas=4", "-m", "ipu_lm"]
    assert main([*poprun, *squad_arguments(max_hours=1e-9, **settings)]) == 0
    assert len(log_of()) == 1
    assert main([*poprun, *squad_arguments(**settings)]) == 0
    assert_same_run("run", "one")


def test_only_the_first_of_popruns_instances_writes(monkeypatch, capsys):
    monkeypatch.setattr(sdk, "instance_position", lambda emulated: (1, 2))
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", None)
    assert squad(**POPXL) == 1
    assert "pip install mpi4py" in only_error(capsys)

    second = types.SimpleNamespace(
        Get_rank=lambda: 1, barrier=lambda: None, bcast=lambda v: v, allgather=lambda v: [v, v]
    )
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", types.SimpleNamespace(COMM_WORLD=second))
    os.mkdir("run")
    assert squad(**POPXL) == 1
    assert "every process shares" in only_error(capsys)
    assert os.listdir("run") == []


@pytest.mark.slow
@pytest.mark.full_size
def test_two_processes_write_one_set_of_results():
    assert squad(output_dir="cpu", **COMMON) == 0
    arguments = squad_arguments(layers_per_ipu=1, save_steps=2, **COMMON)[1:]
    result = subprocess.run(
        torchrun("--nproc_per_node=2", ROOT / "run_squad.py", *arguments),
        env={**os.environ, **LOOPBACK},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Step: 5 ") == 1
    assert_same_run("run", "cpu")


@pytest.mark.slow
@pytest.mark.full_size
@pytest.mark.parametrize("backend", ["popxl", "poptorch"])
def test_the_demo_learns_as_well_in_float16(backend):
    """Within 3 points of float32, which can score no more than 100."""
    ipu = {"backend": backend, "emulate": True, "data_parallel": 1, "executable_cache_dir": None}
    assert main(["squad", *flags(config="demo", output_dir="run", **ipu)]) == 0
    assert metrics_of()["f1"] >= 97
