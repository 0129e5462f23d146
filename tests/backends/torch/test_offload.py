"""Training with idle phases on disk, and what a failure there leaves behind."""

import errno
import functools
import os
import threading

import pytest
import torch

from ipu_lm.backends.torch.device import Processor
from ipu_lm.backends.torch.store import DiskStore
from ipu_lm.core.errors import UserError
from ipu_lm.program.target import Target
from tests import support
from tests.support import assert_same_tensors, random_steps, small_graph, tied_graph, train

ON_DISK = {"offload": "disk", "layers_per_phase": 1}


@pytest.fixture
def target(tmp_path):
    return Target(offload_dir=str(tmp_path / "scratch"))


def fill_disk(monkeypatch, after_writes):
    write, writes = os.pwrite, []

    def limited(*arguments):
        writes.append(None)
        if len(writes) > after_writes:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(*arguments)

    monkeypatch.setattr(os, "pwrite", limited)
    return writes


@pytest.mark.parametrize(
    "execution",
    [{"layers_per_phase": 1}, {"layers_per_phase": (2, 1), "data_parallel": 3}, {}],
    ids=str,
)
@pytest.mark.parametrize(
    "make_graph", [small_graph, tied_graph, functools.partial(tied_graph, share_layers=True)]
)
def test_weights_match_the_unsplit_model(make_graph, execution, target):
    graph = make_graph()
    steps = random_steps(graph)
    state, _ = train(graph, steps, target, offload="disk", **execution)
    assert_same_tensors(state.weights, support.train_unsplit(graph, steps)[0])


def test_the_scratch_file_stops_growing_and_has_no_name_to_leave_behind(target):
    graph = small_graph()
    session = support.make_session(graph, target, **ON_DISK)
    file = session.executor._store._file
    sizes = []
    with session:
        for _ in range(3):
            session.run_steps(random_steps(graph))
            sizes.append(os.fstat(file.fileno()).st_size)
    assert len(set(sizes)) == 1
    assert sizes[0] > 16 * sum(tensor.numel() for tensor in graph.parameters())
    assert os.listdir(target.offload_dir) == []
    session.close()
    assert file.closed


def test_the_next_phase_loads_while_this_one_computes(target, monkeypatch):
    read, read_in_background, seen = os.preadv, threading.Event(), []

    def watched(*arguments):
        if threading.current_thread() is not threading.main_thread():
            read_in_background.set()
        return read(*arguments)

    monkeypatch.setattr(os, "preadv", watched)
    graph = small_graph()
    session = support.make_session(graph, target, **ON_DISK)
    first_phase = session.executor._tensors.model.embeddings
    first_phase.register_forward_hook(lambda *_: seen.append(read_in_background.wait(10)))
    with session:
        session.run(random_steps(graph)[-1])
    session.close()
    assert seen[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool])
def test_a_write_overtakes_a_prefetch_even_in_pieces(dtype, tmp_path, monkeypatch):
    write, read = os.pwrite, os.preadv
    monkeypatch.setattr(os, "pwrite", lambda file, data, at: write(file, data[:3], at))
    monkeypatch.setattr(os, "preadv", lambda file, parts, at: read(file, [parts[0][:3]], at))
    store, newer = DiskStore(Processor(), str(tmp_path)), torch.arange(6).view(2, 3).t().to(dtype)
    store.put("key", torch.zeros_like(newer))
    store.prefetch(["key", "absent"])
    store.put("key", newer)
    assert torch.equal(store.get("key"), newer)
    store.close()


def test_an_unusable_folder_or_a_full_disk_is_named(target, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=r"cannot offload to .*file"):
        support.make_session(small_graph(), Target(offload_dir=str(tmp_path / "file")), **ON_DISK)
    fill_disk(monkeypatch, after_writes=5)
    with pytest.raises(UserError, match=r"cannot offload to .*scratch: No space left"):
        support.make_session(small_graph(), target, **ON_DISK)


def test_a_failure_before_the_update_leaves_the_state_whole(target, monkeypatch):
    graph = tied_graph()
    steps = random_steps(graph)
    session = support.make_session(graph, target, **ON_DISK)
    with session:
        session.run(steps[0])
        with monkeypatch.context() as patch, pytest.raises(UserError, match="No space left"):
            fill_disk(patch, after_writes=40)
            session.run(steps[1])
        session.run_steps(steps[1:])
    assert_same_tensors(session.state().weights, support.train_unsplit(graph, steps)[0])
    session.close()


def test_a_half_updated_state_is_refused(target, monkeypatch):
    graph = small_graph()
    step = random_steps(graph)[0]
    session = support.make_session(graph, target, **ON_DISK)
    with session:
        with monkeypatch.context() as patch:
            writes = fill_disk(patch, after_writes=10**6)
            session.run(step)
        earlier_view = session.state()
        fill_disk(monkeypatch, after_writes=len(writes) - 1)
        with pytest.raises(UserError, match="No space left"):
            session.run(step)
        for use in session.state, lambda: session.run(step), lambda: dict(earlier_view.weights):
            with pytest.raises(UserError, match="resume from the last checkpoint"):
                use()
    session.close()
