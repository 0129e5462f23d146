import dataclasses
from pathlib import Path

import pytest

from ipu_lm.core.errors import UserError
from ipu_lm.program.target import Target
from ipu_lm.tasks.catalogue import TASKS
from ipu_lm.training.start import report_idle_settings

FILE = Path(__file__).with_name("graphcore_presets.yml")
EVERY_FLAG = """--layers 3 --hidden_size 32 --sequence_length 40 --eval false --dropout_prob 0.2
--precision float32 --seed 7 --vocab_size 99 --max_positional_length 48 --heads 4 --mask_tokens 5
--steps 9 --epochs 2 --global_batch_size 24 --stochastic_rounding false --name adamw --beta1 0.8
--beta2 0.9 --weight_decay 0.1 --gradient_clipping 2.0 --function linear --maximum 0.002
--warmup_proportion 0.3 --input_files a b --micro_batch_size 3 --data_parallel 2 --io_tiles 8
--device_iterations 5 --available_memory_proportion 0.1 0.2 --loss_scaling 64 --load here
--save there --hf_model None --wandb False --log_level CRITICAL"""


def settings_of(command_line, config=None, task="squad"):
    (command,) = [command for command in TASKS if command.name == task]
    flags = command.flags(command_line.split())
    return command.settings(config, flags)


def flat(settings):
    sections = dataclasses.asdict(settings).values()
    return {name: value for section in sections for name, value in section.items()}


@pytest.mark.parametrize(
    ("task", "preset", "flags", "expected"),
    [
        ("squad", "", "", {"maximum": 3e-5, "epochs": 4, "steps": None, "data_parallel": 16}),
        ("squad", "", "", {"hf_model": "google-bert/bert-base-uncased", "dropout_prob": 0.15}),
        ("squad", "", "", {"save": "twelve.npz", "save_precision": "float16"}),
        ("squad", "", "--precision float32", {"save_precision": "float32"}),
        ("squad", ":BASE", "--save --load --epochs 1", {"save": None, "epochs": 1}),
        ("squad", "", "--hf_model None", {"hf_model": None, "layers": 12}),
        ("squad", "", "--eval", {"dropout_prob": 0, "do_train": True}),
        ("squad", ":renamed", "", {"hf_model": "google-bert/bert-base-uncased"}),
        ("squad", ":small", "", {"hf_model": None, "heads": 2, "loss_scaling": 512}),
        ("squad", ":bare", "", {"hf_model": "google-bert/bert-large-uncased", "maximum": 0.01}),
        ("squad", ":bare", "--hf_model mine", {"layers": None, "sequence_length": 128}),
        ("pretrain", "", "", {"hf_model": None, "mask_tokens": 6, "max_positional_length": 64}),
        ("pretrain", ":bare", "", {"layers": 24, "heads": 16, "mask_tokens": 20, "steps": 1}),
    ],
)
def test_a_preset_in_their_file_with_their_defaults(task, preset, flags, expected):
    found = flat(settings_of(flags, f"{FILE}{preset}", task))
    assert {name: found[name] for name in expected} == expected


def test_a_wrong_preset_is_named(tmp_path):
    with pytest.raises(UserError, match=r"no preset huge .* base, renamed, bare, base_128, small"):
        settings_of("", f"{FILE}:huge")
    path = tmp_path / "a:b.yml"
    path.write_text("phased: {execution: {micro_batch_size: 3}}")
    assert settings_of("", path).execution.micro_batch_size == 3
    with pytest.raises(UserError, match="has no presets"):
        settings_of("", f"{path}:base")


@pytest.mark.parametrize("task", ["squad", "pretrain"])
def test_each_of_their_flags(task):
    found = flat(settings_of(EVERY_FLAG, task=task))
    for flag in EVERY_FLAG.split("--")[1:]:
        name, *words = flag.split()
        if name != "eval" and (task == "pretrain" or name not in ("mask_tokens", "input_files")):
            values = found[name] if isinstance(found[name], tuple) else [found[name]]
            for value, word in zip(values, words):
                assert str(value).lower() in (word.lower(), f"{word}.0"), name


def warnings_of(caplog, settings, backend="cpu"):
    precision = "float32" if backend == "cpu" else "float16"
    caplog.clear()
    report_idle_settings(settings, Target(backend, 1, 2**30, precision=precision))
    return caplog.messages


@pytest.mark.parametrize(
    ("flags", "backend", "expected"),
    [
        (
            "--io_tiles 8 --stochastic_rounding",
            "cpu",
            "cpu back end: io_tiles, stochastic_rounding",
        ),
        ("--io_tiles 8 --loss_scaling 4", "poptorch", "on the poptorch back end: io_tiles"),
        ("--io_tiles 8 --recompute True", "popxl", "in the phased schedule: recompute"),
        ("--loss_scaling 4", "cpu", "in float32: loss_scaling"),
        ("--mask_tokens 3 --input_files a", "cpu", "on this task: input_files, mask_tokens"),
        ("--name sgd --beta1 0.5 --momentum 0.5", "cpu", "with sgd: beta1"),
        ("--steps 3 --epochs 2", "cpu", "beside --steps: epochs"),
        ("--do_eval False --validation_file a", "cpu", "--do_eval False: validation_file"),
        ("--eval", "cpu", "use --do_train False"),
    ],
)
def test_a_setting_with_no_effect_says_so_once(caplog, flags, backend, expected):
    (message,) = warnings_of(caplog, settings_of(flags), backend)
    assert message.endswith(expected)


def test_a_task_has_rules_of_its_own(caplog):
    settings = settings_of("--ngram 2 --mask_tokens 3", task="pretrain")
    assert warnings_of(caplog, settings) == ["No effect with token masking: ngram"]


def test_only_what_the_user_wrote_is_reported(caplog, tmp_path):
    for task in TASKS:
        for preset in task.presets.names:
            assert not warnings_of(caplog, settings_of("", preset, task.name))
    assert not warnings_of(caplog, settings_of("--eval False", FILE))
    (tmp_path / "mine.yml").write_text("io_tiles: 8\nloss_scaling: 1\npipelined: {recompute: on}")
    found = warnings_of(caplog, settings_of("", tmp_path / "mine.yml"))
    assert found == ["No effect on the cpu back end: io_tiles"]
