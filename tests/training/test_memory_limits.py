"""How much memory a run plans for, and what it says when that runs out."""

import resource
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest
import torch

from ipu_lm.core import memory, storage
from ipu_lm.core.errors import UserError
from ipu_lm.program.planner import make_plan
from ipu_lm.program.settings import ExecutionSettings
from ipu_lm.program.target import Target
from ipu_lm.training.predictor import inference_plan
from tests import support
from tests.runs import squad

pytestmark = pytest.mark.usefixtures("in_tmp_path")


@pytest.mark.parametrize(
    "own, folder, limit, used",
    [
        ("0::/jobs/mine", "jobs", "memory.max", "anon"),
        ("5:cpu:/\n4:memory:/jobs/mine", "memory/jobs", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_free_memory_is_within_every_cgroup_above(own, folder, limit, used, monkeypatch):
    Path("own").write_text(own)
    for path, size in (Path(folder), "5000"), (Path(folder, "mine"), "max"):
        path.mkdir(parents=True)
        (path / limit).write_text(size + "\n")
        (path / "memory.stat").write_text(f"file 3000\n{used} 1000\n")
    monkeypatch.setattr(memory, "_CGROUPS", Path())
    monkeypatch.setattr(memory, "_OWN_CGROUPS", Path("own"))
    assert memory.free_memory(processes=2) == 2000


@pytest.mark.skipif(not psutil.LINUX, reason="needs ulimit -v")
def test_free_memory_is_within_the_limit_on_addresses():
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**28, before[1]))
    try:
        assert memory.free_memory() == pytest.approx(2**28, rel=0.1)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def plan(target, rows, graph=None, **settings):
    graph, settings = graph or support.small_graph(), ExecutionSettings(**settings)
    return make_plan(graph, target, settings, rows=rows, optimizer=support.ADAMW)


def test_filler_takes_no_memory_on_a_cpu():
    tight, roomy = (plan(Target(), 3, micro_batch_size=size).memory[0] for size in (3, 3000))
    assert roomy.total == tight.total


@pytest.mark.parametrize("setting", ["micro_batch_size", "rows_per_step"])
def test_a_run_on_few_examples_is_not_refused_for_room_that_it_never_fills(setting):
    sizes = {"micro_batch_size": 10**6, setting: 10**6}
    assert squad(steps=1, do_eval=True, **sizes) == 0


def test_evaluation_is_planned_for_as_many_rows_as_it_takes_at_once():
    graph, settings = support.small_graph(), ExecutionSettings(micro_batch_size=500)
    whole = make_plan(graph, Target(), settings, rows=500, outputs=["loss"]).memory[0].total
    roomy, tight = (
        inference_plan(graph, Target(memory=size), settings, ["loss"])
        for size in (2 * whole, whole // 4)
    )
    assert (roomy.program.batch.rows, roomy.memory[0].total) == (500, whole)
    assert (tight.program.batch.rows, tight.problem) == (32, None)


def test_a_gpus_micro_batches_grow_while_they_fit():
    def size(memory, **settings):
        target = Target("cuda", memory=memory)
        return plan(target, 32, grow_micro_batches=True, **settings).program.batch.micro_batch_size

    just_enough = plan(Target("cuda"), 32, micro_batch_size=16).memory[0].total * 1.01
    assert (size(2**40), size(int(just_enough)), size(2**40, pipeline_stages=2)) == (32, 16, 4)
    assert plan(Target(), 32, grow_micro_batches=True).program.batch.micro_batch_size == 4


def test_validation_is_planned_beside_what_training_keeps():
    graph = support.small_graph()
    kept = 16 * sum(parameter.numel() for parameter in graph.parameters())
    assert plan(Target("cuda", memory=2**30), 4, graph).spare_memory() == 2**30 - kept


@pytest.mark.parametrize("place", ["", " on the GPU"])
def test_running_out_of_memory_is_one_line_with_a_remedy(place, monkeypatch, capsys):
    def allocate(*arguments):
        if place:
            raise torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB.\nMore")
        torch.empty(2**50)

    monkeypatch.setattr("ipu_lm.backends.torch.working_set.RealTokens", allocate)
    assert squad() == 1
    error = capsys.readouterr().err.splitlines()[-1]
    assert error.startswith(f"error: Out of memory{place}; use a smaller --micro_batch_size")


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("unable to mmap 9 bytes from file <a>: Cannot allocate memory (12)"),
        OSError(12, "Cannot allocate memory"),
    ],
)
def test_so_is_a_file_that_there_is_no_room_to_map(error, monkeypatch):
    monkeypatch.setattr(storage, "safe_open", Mock(side_effect=error))
    with pytest.raises(UserError, match="Out of memory; free some"), storage._opened(Path("a")):
        pass


def test_a_caller_can_still_catch_torchs_own_error():
    with pytest.raises(torch.cuda.OutOfMemoryError) as caught:  # noqa: SIM117
        with memory.explaining_out_of_memory("do less"):
            raise torch.cuda.OutOfMemoryError("CUDA out of memory")
    assert isinstance(caught.value, UserError)
