import dataclasses
import errno
import itertools
import json
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

from ipu_lm.core import storage
from ipu_lm.core.errors import UserError
from ipu_lm.core.state import LazyTensors, LossScale, State
from ipu_lm.training import checkpoints
from ipu_lm.training.checkpoints import (
    check_shapes,
    is_checkpoint,
    latest_checkpoint,
    open_checkpoint,
    prune_checkpoints,
    save_checkpoint,
)
from tests.support import assert_same_tensors, small_graph, tied_graph

FORMAT_1 = Path(__file__).parent / "fixtures" / "format-1" / "step-7"
METADATA = {"settings": {"preset": "démo"}, "position": [1, 20]}
KINDS = ("first_moment", "second_moment")


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(checkpoints, "SHARD_BYTES", 40)


def state_at(step, offset=0.0):
    weights = {"a.weight": torch.arange(6.0).reshape(2, 3) + offset, "a.bias": torch.ones(5) * step}
    moments = {
        f"{kind}/{name}": tensor / divisor
        for kind, divisor in zip(KINDS, (2, 4))
        for name, tensor in weights.items()
    }
    return State(weights, moments, 42, step, step - 1, LossScale(819.2, 3, 1))


def save(directory, *steps):
    return [save_checkpoint(directory, state_at(step), METADATA) for step in steps]


def assert_same_state(actual, expected):
    assert_same_tensors(actual.weights, expected.weights, atol=0, rtol=0)
    assert_same_tensors(actual.moments, expected.moments, atol=0, rtol=0)
    assert (
        dataclasses.replace(actual, weights=expected.weights, moments=expected.moments) == expected
    )


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-6] ^= 1
    path.write_bytes(data)


def edit_manifest(path, **changes):
    manifest = path / "checkpoint.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), **changes}))


def test_format_1_still_opens():
    """Never regenerate this fixture: users have checkpoints like it."""
    checkpoint = open_checkpoint(FORMAT_1)
    assert_same_state(checkpoint.state, state_at(7))
    assert checkpoint.metadata == METADATA


def test_format_2_still_opens(monkeypatch):
    """Never regenerate this fixture either. Its project has moved since it was saved."""
    monkeypatch.chdir(FORMAT_1.parents[1] / "format-2")
    checkpoint, trained = open_checkpoint("step-7"), state_at(7)
    frozen = {
        "b.base_layer.weight": torch.tensor([[1.5, -2.0]], dtype=torch.bfloat16),
        "c.weight": torch.tensor([0.25], dtype=torch.float16),
    }
    expected = dataclasses.replace(trained, weights={**trained.weights, **frozen})
    assert_same_state(checkpoint.state, expected)
    assert list(checkpoint.state.weights.base) == ["b.base_layer.weight"]
    assert checkpoint.metadata == METADATA


@pytest.mark.parametrize("state", [state_at(3), State(state_at(1).weights)])
def test_round_trip(tmp_path, state):
    path = save_checkpoint(tmp_path / "my run" / "checkpoints", state, METADATA)
    assert path == tmp_path / "my run" / "checkpoints" / f"step-{state.step}"
    assert len(list(path.glob("weights-*"))) == 2
    checkpoint = open_checkpoint(path)
    assert_same_state(checkpoint.state, state)
    assert (checkpoint.path, checkpoint.metadata) == (path, METADATA)


def test_views_of_one_buffer_are_saved_and_left_alone(tmp_path):
    buffer = torch.arange(4.0).reshape(2, 2)
    views = {"whole": buffer, "transposed": buffer.T, "row": buffer[0]}
    path = save_checkpoint(tmp_path, State(views), {})
    assert_same_tensors(open_checkpoint(path).state.weights, views, atol=0, rtol=0)
    assert buffer.flatten().tolist() == [0, 1, 2, 3]


def test_large_tensors_of_any_layout_come_back_aligned(tmp_path):
    large = torch.randn(1025, 2049).bfloat16()
    views = {"whole": large, "transposed": large.T}
    weights = open_checkpoint(save_checkpoint(tmp_path, State(views), {})).state.weights
    assert_same_tensors(weights, views, atol=0, rtol=0)
    assert weights["whole"].data_ptr() % 64 == 0


def test_each_tensor_is_read_once_and_in_order(tmp_path):
    state, read = state_at(1), []

    def recorded(tensors):
        return LazyTensors(tensors, lambda name: read.append(name) or tensors[name])

    lazy = State(recorded(state.weights), recorded(state.moments))
    assert save_checkpoint(tmp_path, lazy, {}) == tmp_path / "step-0"
    assert read == [*state.weights, *state.moments]


def test_latest_goes_by_number_and_ignores_other_things(tmp_path):
    assert latest_checkpoint(tmp_path / "absent") is None
    (tmp_path / "step-50").mkdir()
    (tmp_path / "step-50" / "metadata.json").write_text("mine")
    (tmp_path / "step-60").write_text("mine")
    assert latest_checkpoint(tmp_path) is None
    save(tmp_path, 10, 9)
    assert latest_checkpoint(tmp_path).state.step == 10
    assert [p.name for p in sorted(tmp_path.iterdir()) if is_checkpoint(p)] == ["step-10", "step-9"]
    with pytest.raises(UserError, match="not a checkpoint"):
        open_checkpoint(tmp_path / "step-50")
    with pytest.raises(UserError, match="in the way"):
        save(tmp_path, 60)


@pytest.mark.parametrize("harm", [flip_a_bit, Path.unlink, lambda path: path.write_bytes(b"")])
@pytest.mark.parametrize(
    "filename",
    ["checkpoint.json", "metadata.json", "weights-00002.safetensors", "moments-00001.safetensors"],
)
def test_a_damaged_newest_checkpoint_is_passed_over(tmp_path, caplog, filename, harm):
    older, newest = save(tmp_path, 1, 2)
    harm(newest / filename)
    with pytest.raises(UserError, match=f"step-2 is damaged: {filename}"):
        open_checkpoint(newest)
    assert latest_checkpoint(tmp_path).path == older
    assert f"step-2 is damaged: {filename}" in caplog.text

    harm(older / filename)
    with pytest.raises(UserError, match="no whole checkpoint"):
        latest_checkpoint(tmp_path)
    save(tmp_path, 2)
    assert_same_state(latest_checkpoint(tmp_path).state, state_at(2))


def test_a_changed_counter_is_damage(tmp_path):
    (path,) = save(tmp_path, 2)
    edit_manifest(path)
    assert open_checkpoint(path).state.updates == 1
    edit_manifest(path, updates=2)
    with pytest.raises(UserError, match="damaged"):
        open_checkpoint(path)


def test_a_newer_format_is_neither_passed_over_nor_pruned(tmp_path):
    _, newer = save(tmp_path, 1, 2)
    edit_manifest(newer, format_version=3, files=None)
    with pytest.raises(UserError, match="format version 3"):
        latest_checkpoint(tmp_path)
    save(tmp_path, 3)
    prune_checkpoints(tmp_path, 1)
    assert names(tmp_path) == ["step-2", "step-3"]


def test_pruning_spares_the_users_files(tmp_path):
    first, *_ = save(tmp_path, 1, 2, 9, 10)
    (first / "notes.txt").write_text("mine")
    shutil.copytree(tmp_path / "step-2", tmp_path / "step-2-best")
    prune_checkpoints(tmp_path, 2)
    assert names(tmp_path) == ["step-1", "step-10", "step-2-best", "step-9"]
    assert names(first) == ["notes.txt"]
    save(tmp_path, 1, 1)
    assert (first / "notes.txt").read_text() == "mine"


def test_a_damaged_checkpoint_does_not_count_as_kept(tmp_path):
    *_, newest = save(tmp_path, 1, 2, 3)
    flip_a_bit(newest / "weights-00001.safetensors")
    prune_checkpoints(tmp_path, 1)
    assert names(tmp_path) == ["step-2", "step-3"]


def fail_operation(patch, number, before_failing):
    """Make a save's write, sync, rename or deletion of this number fail. Returns all attempted."""
    attempted = []

    def intercept(owner, name):
        original = getattr(owner, name)

        def operation(*arguments, **keywords):
            attempted.append(name)
            if len(attempted) == number:
                before_failing()
                raise OSError(errno.ENOSPC, "No space left on device")
            return original(*arguments, **keywords)

        patch.setattr(owner, name, operation)

    intercept(storage, "save_file")
    for name in ("mkdir", "write_bytes", "unlink", "rmdir"):
        intercept(Path, name)
    for name in ("fsync", "replace"):
        intercept(os, name)
    return attempted


@pytest.mark.parametrize("step", [1, 2], ids=["same step", "next step"])
def test_a_failure_or_a_kill_at_each_operation(tmp_path, monkeypatch, step):
    old, new = state_at(1), state_at(step, offset=100.0)
    for number in itertools.count(1):
        failed, killed = tmp_path / f"failed-{number}", tmp_path / f"killed-{number}"
        (save_checkpoint(failed, old, METADATA) / "notes.txt").write_text("mine")
        with monkeypatch.context() as patch:
            # The copy is what a kill at that moment would leave.
            attempted = fail_operation(patch, number, partial(shutil.copytree, failed, killed))
            try:
                save_checkpoint(failed, new, METADATA)
                saved = True
            except UserError as error:
                assert str(error).endswith(f"step-{step}: No space left on device")
                saved = False
        if len(attempted) < number:
            break
        for directory in (failed, killed):
            found = latest_checkpoint(directory).state
            is_new = found.weights["a.weight"][0, 0] == 100
            assert is_new or not saved
            assert_same_state(found, new if is_new else old)
            save(directory, 3)
            assert set(names(directory)) <= {"step-1", "step-2", "step-3"}
            assert (directory / "step-1" / "notes.txt").read_text() == "mine"
            save_checkpoint(directory, new, METADATA)
            assert_same_state(open_checkpoint(directory / f"step-{step}").state, new)
    # Each of 8 files and the folder is synced before the rename, and the parent after it.
    assert attempted[: attempted.index("replace")].count("fsync") == 9
    assert attempted.count("fsync") == 10


def test_a_real_write_error_inside_safetensors(tmp_path, monkeypatch):
    def save_nowhere(tensors, path, metadata):
        save_file(tensors, str(tmp_path / "absent" / "file"))

    save_file = storage.save_file
    monkeypatch.setattr(storage, "save_file", save_nowhere)
    with pytest.raises(UserError, match="Cannot write"):
        save(tmp_path, 1)
    assert names(tmp_path) == []


def graph_state(graph):
    weights = {name: parameter.detach() for name, parameter in graph.named_parameters()}
    return State(weights, {f"{kind}/{name}": t for kind in KINDS for name, t in weights.items()})


def test_tied_weights_are_stored_once(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "SHARD_BYTES", 1 << 20)
    graph = tied_graph(2, share_layers=True)
    state = open_checkpoint(save_checkpoint(tmp_path, graph_state(graph), {})).state
    check_shapes(state, graph)
    assert "head.decoder.weight" not in state.weights
    with pytest.raises(UserError, match=r"lacks the tensor layer1\.qkv\.weight"):
        check_shapes(state, tied_graph(2))


def test_check_shapes_names_the_tensor():
    state = graph_state(small_graph(2))
    with pytest.raises(UserError, match=r"layer0\.intermediate\.weight .* \[20, 12\].* \[8, 12\]"):
        check_shapes(state, small_graph(2, feed_forward_size=8))
    with pytest.raises(UserError, match=r"layer1\.qkv\.weight, which this model lacks"):
        check_shapes(state, small_graph(1))
    del state.moments["second_moment/head.span.bias"]
    with pytest.raises(UserError, match=r"lacks the tensor second_moment/head\.span\.bias"):
        check_shapes(state, small_graph(2))
    check_shapes(State(state.weights), small_graph(2))


MEMORY_SCRIPT = """
import re, sys, torch
from ipu_lm.core.state import LazyTensors, State
from ipu_lm.training import checkpoints

def peak():
    with open("/proc/self/status") as status:
        return int(re.search(r"VmHWM:\\s*(\\d+)", status.read())[1]) // 1024

def save(count, shard_bytes):
    checkpoints.SHARD_BYTES = shard_bytes
    weights = LazyTensors(map(str, range(count)), lambda name: torch.ones(1 << 18))
    return checkpoints.save_checkpoint(sys.argv[1], State(weights, step=count), {})

def read(path):
    return sum(t.mean().item() for t in checkpoints.open_checkpoint(path).state.weights.values())

read(save(1, 1))
before = peak()
total = read(save(128, 4 << 20))
print(int(total), peak() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_memory_is_bounded_by_a_shard(tmp_path):
    command = [sys.executable, "-c", MEMORY_SCRIPT, str(tmp_path)]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2])
    megabytes, growth = map(int, output.split())
    assert megabytes == 128
    assert growth < 48
