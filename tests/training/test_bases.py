"""A checkpoint names its base, which must be found unchanged, and a run keeps to one hub commit."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save

from ipu_lm.cli import main
from ipu_lm.core.errors import UserError
from ipu_lm.interop.hub import ModelFiles, one_commit_each
from ipu_lm.tasks.finetune import demo
from ipu_lm.tasks.finetune.settings import FinetuneSettings
from ipu_lm.tasks.trained import settings_of
from ipu_lm.training.checkpoints import latest_checkpoint, open_checkpoint, save_checkpoint
from tests.hub import COMMIT, serving
from tests.runs import flags, only_error
from tests.support import assert_same_tensors
from tests.training.test_checkpoints import FORMAT_1, flip_a_bit

pytestmark = pytest.mark.usefixtures("in_tmp_path")

NAME, LATER = "someone/chat", "1a" * 20


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The demo's model in bfloat16, with a later commit of other weights on the branch `next`."""
    files = {path.name: path.read_bytes() for path in demo.model_folder().iterdir()}
    tensors = load_file(demo.model_folder() / "model.safetensors")
    first, later = (
        {"model.safetensors": save({n: (k * t).bfloat16() for n, t in tensors.items()})}
        for k in (1, 2)
    )
    with serving({**files, **first}, tmp_path, monkeypatch) as server:
        server.commits[LATER], server.branches["next"] = {**files, **later}, LATER
        yield server


def finetune(**changes):
    values = {"config": "demo", "hf_model": NAME, "steps": 2, "save_steps": 1, "do_eval": False}
    values.update(global_batch_size=2, backend="cpu", output_dir="run")
    return main(["finetune", *flags(**{**values, **changes})])


@pytest.mark.slow
def test_a_run_keeps_its_commit_when_the_branch_moves_on(hub):
    assert finetune() == 0
    shutil.copytree("run", "whole")
    manifest = json.loads(Path("run/checkpoints/step-2/checkpoint.json").read_text())
    assert (manifest["base"]["name"], manifest["base"]["revision"]) == (NAME, COMMIT)
    stored = load_file("run/checkpoints/step-2/weights-00001.safetensors")
    assert stored
    assert all(".lora_" in name for name in stored)

    for folder in "run/checkpoints/step-2", "run/model", "run/adapter", "hub":
        shutil.rmtree(folder)
    hub.branches["main"] = LATER
    assert finetune() == 0
    for file in "adapter/adapter_model.safetensors", "model/model.safetensors":
        assert_same_tensors(load_file(f"run/{file}"), load_file(f"whole/{file}"), atol=0, rtol=0)
    assert json.loads(Path("run/adapter/adapter_config.json").read_text())["revision"] == COMMIT
    for_predicting = settings_of(latest_checkpoint("run/checkpoints"), FinetuneSettings, "finetune")
    assert for_predicting.model.hf_revision == COMMIT


def weights_of(files):
    return files.find("model.safetensors").read_bytes()


def test_the_first_file_fixes_the_commit(hub):
    files = ModelFiles(NAME)
    assert files.config
    hub.branches["main"] = LATER
    assert (files.commit, weights_of(files)) == (COMMIT, hub.files["model.safetensors"])
    assert weights_of(ModelFiles(NAME)) == hub.commits[LATER]["model.safetensors"]


@pytest.mark.parametrize("revision", ["next", LATER])
def test_a_revision_also_holds_for_the_tokenizer_and_offline(hub, revision):
    expected = hub.commits[LATER]["model.safetensors"]
    with one_commit_each({}):
        assert ModelFiles(NAME, revision).config
        assert weights_of(ModelFiles(NAME)) == expected  # as --tokenizer NAME would open it
    hub.unplug()
    assert weights_of(ModelFiles(NAME, revision)) == expected


@pytest.mark.parametrize("task", ["finetune", "squad", "sentiment", "pretrain"])
def test_an_unknown_revision_is_named(hub, capsys, task):
    config = "bert" if task == "sentiment" else "demo"
    assert main([task, *flags(hf_model=NAME, hf_revision="nxet", config=config)]) == 1
    assert only_error(capsys) == f"error: The model {NAME} has no revision nxet"


def test_a_folder_has_no_revision():
    with pytest.raises(UserError, match="is a folder, which has no revision main"):
        ModelFiles(".", "main")


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda: shutil.rmtree("model"), "there is no such folder"),
        (lambda: Path("model/model.safetensors").unlink(), "has no model.safetensors"),
        (lambda: flip_a_bit(Path("model/model.safetensors")), "model.safetensors has changed"),
        (lambda: Path("model/config.json").write_text('{"a": 1}'), "config.json has changed"),
    ],
)
def test_a_missing_or_changed_base_is_an_error_and_no_damage(harm, message):
    shutil.copytree(FORMAT_1.parents[1] / "format-2", ".", dirs_exist_ok=True)
    save_checkpoint("saved", open_checkpoint("step-7").state, {})
    shutil.copytree(FORMAT_1, "saved/step-1")
    assert latest_checkpoint("saved").state.weights["b.base_layer.weight"].dtype == torch.bfloat16
    harm()
    with pytest.raises(UserError, match=f"step-7 needs the frozen weights of .*model: .*{message}"):
        latest_checkpoint("saved")
