import re
import subprocess
import sys

import pytest

from ipu_lm.cli import main
from ipu_lm.core.errors import UserError
from ipu_lm.tasks.catalogue import TASKS, find_task
from tests.runs import ROOT, only_error


def settings_from(command_line):
    flags = find_task("squad").flags(command_line.split())
    return find_task("squad").settings(flags.pop("config", "base"), flags)


def settings_from_file(tmp_path, text, **flags):
    path = tmp_path / "mine.yml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return find_task("squad").settings(str(path), flags)


@pytest.mark.parametrize(
    ("preset", "epochs", "batch", "micro_batch"),
    [("base", 3, 128, 4), ("large", 2, 128, 4), ("tiny", 3, 16, 2)],
)
def test_presets_have_graphcores_settings_and_no_dimensions(preset, epochs, batch, micro_batch):
    settings = settings_from(f"--config {preset}")
    assert (settings.training.epochs, settings.training.global_batch_size) == (epochs, batch)
    assert settings.execution.micro_batch_size == micro_batch
    assert (settings.learning_rate.maximum, settings.learning_rate.warmup_proportion) == (6e-5, 0.1)
    assert (settings.model.layers, settings.model.hidden_size) == (None, None)


@pytest.mark.parametrize("task", TASKS, ids=lambda task: task.name)
def test_every_preset_resolves_for_both_schedules(task):
    assert task.presets.default in task.presets.names
    for preset in task.presets.names:
        for schedule in ("phased", "pipelined"):
            settings = task.settings(preset, {"schedule": schedule})
            assert settings.execution.schedule_on("cpu") == schedule


@pytest.mark.parametrize(
    "flag", ["--schedule pipelined", "--layers_per_ipu 6", "--backend poptorch"]
)
def test_a_pipeline_takes_its_own_section_and_flags_override_it(flag):
    assert settings_from(flag).execution.micro_batch_size == 1
    assert settings_from(f"{flag} --micro_batch_size 3").execution.micro_batch_size == 3


@pytest.mark.parametrize(
    ("flag", "section", "name", "value"),
    [
        ("--learning_rate 5e-4", "learning_rate", "maximum", 5e-4),
        ("--wandb False", "output", "wandb", False),
        ("--wandb=no", "output", "wandb", False),
        ("--emulate", "execution", "emulate", True),
        ("--hf_model None", "model", "hf_model", None),
        ("--steps 1e3", "training", "steps", 1000),
        ("--backend CPU", "execution", "backend", "cpu"),
        ("--log_level DEBUG", "output", "log_level", "debug"),
        ("--layers_per_ipu 4", "execution", "layers_per_ipu", 4),
        ("--layers_per_ipu 0 4 4 4", "execution", "layers_per_ipu", (0, 4, 4, 4)),
        ("--layers_per_ipu 0,4,4,4", "execution", "layers_per_ipu", (0, 4, 4, 4)),
        ("--layers_per_phase auto", "execution", "layers_per_phase", "auto"),
        ("--available_memory_proportion .3", "execution", "available_memory_proportion", (0.3,)),
        ("--config demo --epochs 2", "training", "steps", None),
    ],
)
def test_flags(flag, section, name, value):
    assert getattr(getattr(settings_from(flag), section), name) == value


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--learning_rat 1", "unknown flag --learning_rat; did you mean --learning_rate?"),
        ("--batch_size 1", "did you mean --global_batch_size?"),
        ("--vocab_path v.txt", "did you mean --tokenizer?"),
        ("--global 1", "did you mean --global_batch_size?"),
        ("--global-batch-size 1", "did you mean --global_batch_size?"),
        ("--training.epochs 1", "did you mean --epochs?"),
        ("--epochs many", "--epochs must be a whole number, not 'many'"),
        ("--epochs 0", "--epochs must be at least 1, not 0"),
        ("--epochs", "--epochs: expected one argument"),
        ("--maximum nan", "--maximum must be a number"),
        ("--dropout_prob 1", "--dropout_prob must be below 1"),
        ("--backend tpu", "auto, cpu, cuda, popxl or poptorch"),
        ("--config bsae", "did you mean base?"),
        ("base", "unexpected argument 'base'"),
    ],
)
def test_a_bad_flag_gets_one_line(flag, message, capsys):
    assert main(["squad", *flag.split()]) == 1
    assert message in only_error(capsys)


@pytest.mark.parametrize(
    "text",
    [
        "training:\n  optimizer:\n    learning_rate:\n      maximum: 3e-5\n  epochs: 2\n",
        "learning_rate: 3e-5\nepochs: '2'\n",
        b"\xef\xbb\xbfmaximum: 3e-5\r\nepochs: 2\r\n\r\n",
        "maximum: 3e-5\nepochs: 2\n".encode("utf-16"),
        "model:\ntraining: &same {epochs: 2}\nlearning_rate: {<<: *same, maximum: 0.00003}",
    ],
)
def test_files_as_people_write_them(tmp_path, text):
    settings = settings_from_file(tmp_path, text)
    assert (settings.learning_rate.maximum, settings.training.epochs) == (3e-5, 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("training:\n  epoch: 2", "unknown key training.epoch; did you mean epochs?"),
        ("epochs: 2\nseed: 1\nepochs: 3", "line 3: invalid YAML: the key epochs is repeated"),
        ("maximum: 1\nlearning_rate: 2", "maximum is set twice"),
        ("training:\n\tepochs: 2", "line 2: invalid YAML"),
        ("epochs: [1, 2]", "epochs must be a whole number"),
        ("epochs: true", "epochs must be a whole number"),
        ("model: bert", "model is a section"),
        ("- epochs", "expected settings"),
        ("model: &loop {model: *loop}", "is inside its own anchor"),
        ("on_save: echo", "only taken as a flag"),
        ("seed: !!python/object/apply:os.getpid []", "invalid YAML"),
    ],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    with pytest.raises(UserError, match=rf"mine\.yml.*{re.escape(message)}"):
        settings_from_file(tmp_path, text)


def test_a_split_flag_replaces_the_files_schedule(tmp_path):
    settings = settings_from_file(tmp_path, "layers_per_ipu: 2", layers_per_phase="1")
    assert settings.execution.schedule_on("cpu") == "phased"


@pytest.mark.parametrize(
    "text",
    ["schedule: phased", "layers_per_phase: 1", "execution: {pipelined: {layers_per_ipu: 2}}"],
)
def test_pipeline_stages_replaces_the_files_schedule_and_split(text, tmp_path):
    execution = settings_from_file(tmp_path, text, pipeline_stages="3").execution
    assert execution.schedule_on("cpu") == "pipelined"
    assert (execution.layers_per_phase, execution.layers_per_ipu) == ("auto", "auto")


@pytest.mark.parametrize("task", TASKS, ids=lambda task: task.name)
def test_help_imports_no_heavy_library(task):
    command = [sys.executable, "-X", "importtime", ROOT / f"run_{task.name}.py", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--global_batch_size" in result.stdout
    assert not re.search(r"\| +(torch|numpy|transformers|datasets|wandb)$", result.stderr, re.M)
