"""Pipelines and replicas over real processes, on the loopback interface."""

import os
import signal
import subprocess
import sys

import pytest
import torch

from ipu_lm.backends import processes
from tests.backends.torch.process_cases import CASES
from tests.runs import free_port

ENVIRONMENT = {
    **os.environ,
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


def on_gpus(count):
    enough = pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"needs {count} GPUs")
    return pytest.param("cuda", count, marks=[pytest.mark.cuda, enough])


@pytest.mark.parametrize(("backend", "count"), [("cpu", 2), ("cpu", 4), on_gpus(2), on_gpus(4)])
def test_every_case_passes_in_every_process(backend, count, tmp_path, pytestconfig):
    command = [
        *(sys.executable, "-m", "torch.distributed.run", f"--nproc_per_node={count}"),
        *("--master_addr=127.0.0.1", f"--master_port={free_port()}"),
        *("-m", "tests.backends.torch.process_cases", backend, str(tmp_path)),
    ]
    with subprocess.Popen(command, cwd=pytestconfig.rootpath, env=ENVIRONMENT) as torchrun:
        try:
            assert torchrun.wait(timeout=600) == 0
        finally:
            torchrun.terminate()  # Unlike a kill, this lets it end its workers.
    for index in range(count):
        assert (tmp_path / f"passed-{index}.txt").read_text().splitlines() == list(CASES[count])


def test_a_dead_process_ends_the_others_and_a_frozen_one_does_not(pytestconfig):
    """With no torchrun to end them, as when they are on other machines."""
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": "3"}
    workers = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.backends.torch.dying_process"],
            cwd=pytestconfig.rootpath,
            env={**ENVIRONMENT, **meeting, "RANK": str(index)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for index in range(3)
    ]
    try:
        outputs, errors = zip(*(worker.communicate(timeout=300) for worker in workers))
    finally:
        for worker in workers:
            worker.kill()
    assert all("outlasted the freeze" in output for output in outputs), errors
    assert [worker.returncode for worker in workers] == [1, -signal.SIGKILL, 1], errors
    assert errors[0].splitlines()[-1].startswith("raised: process 0 is stopping because another")
    assert errors[2].splitlines()[-1].startswith("error: process 2 is stopping because another")
    assert "Traceback" not in "".join(errors)


def test_a_lone_process_needs_no_group(monkeypatch):
    for name in "WORLD_SIZE", "LOCAL_WORLD_SIZE", "RANK":
        monkeypatch.delenv(name, raising=False)
    with processes.join_processes("cpu"):
        processes.barrier()
        assert not torch.distributed.is_initialized()
        assert processes.share("value") == "value"
        assert (processes.process_index(), processes.local_process_count()) == (0, 1)
