"""Pipelines and replicas over real processes, on the loopback interface."""

import os
import signal
import subprocess
import sys

import pytest
import torch

from ipu_lm.core import distributed
from tests import kills
from tests.backends.torch import nccl_rules, process_cases
from tests.backends.torch.nccl_rules import Call, Wait
from tests.runs import LOOPBACK, free_port


def environments(count):
    """What torchrun would give each process."""
    shared = {**LOOPBACK, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    shared.update(WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count), OMP_NUM_THREADS="1")
    return [{**shared, "RANK": str(index), "LOCAL_RANK": str(index)} for index in range(count)]


def on_gpus(count):
    enough = pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"needs {count} GPUs")
    return pytest.param("cuda", count, marks=[pytest.mark.cuda, enough])


@pytest.mark.parametrize(("backend", "count"), [("cpu", 2), ("cpu", 4), on_gpus(2), on_gpus(4)])
def test_every_case_passes_in_every_process(backend, count, tmp_path):
    workers = [
        kills.fork(process_cases.main, backend, str(tmp_path), environment)
        for environment in environments(count)
    ]
    assert [kills.wait(worker) for worker in workers] == [0] * count
    for index in range(count):
        passed = (tmp_path / f"passed-{index}.txt").read_text().splitlines()
        assert passed == list(process_cases.CASES[count])


def test_the_rules_check_finds_what_nccl_would_hang_on():
    there, back = Call("one", "transfer", (0, 1), 8), Call("one", "transfer", (1, 0), 8)
    waits, elsewhere = [Wait(0), Wait(1)], back._replace(group="another")
    nccl_rules.check([[there, back, *waits]] * 2)
    with pytest.raises(AssertionError, match="wait for each other"):
        nccl_rules.check([[there, back, *waits], [back, there, *waits]])
    with pytest.raises(AssertionError, match="unwaited"):
        nccl_rules.check([[there, elsewhere, *waits]] * 2)


def test_a_dead_process_ends_the_others_and_a_frozen_one_does_not(pytestconfig):
    """With no torchrun to end them, as when they are on other machines."""
    workers = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.backends.torch.dying_process"],
            cwd=pytestconfig.rootpath,
            env={**os.environ, **environment},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for environment in environments(3)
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
    with distributed.join_processes("cpu"):
        distributed.barrier()
        assert not torch.distributed.is_initialized()
        assert distributed.broadcast("value") == "value"
        assert (distributed.rank(), distributed.local_world_size()) == (0, 1)
