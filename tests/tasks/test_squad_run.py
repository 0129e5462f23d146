"""`ipu-lm squad` as a user runs it."""

import json
import os
import re
import sys
import types
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForQuestionAnswering, AutoTokenizer

from ipu_lm.cli import main
from ipu_lm.tasks.catalogue import find_task
from ipu_lm.tasks.squad.task import SquadEvaluation, SquadTask
from ipu_lm.training import logs
from tests.runs import flags, log_of, metrics_of, only_error, squad, weights_of, write_questions
from tests.support import assert_same_tensors

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def test_the_demo_learns_and_transformers_gives_its_answers(capsys):
    assert main(["squad", *flags(config="demo", backend="cpu", output_dir="run")]) == 0
    assert metrics_of()["f1"] >= 70
    printed = capsys.readouterr().out
    assert "synthetic" in printed
    assert "run_squad.py --config base" in printed.splitlines()[-1]

    model = AutoModelForQuestionAnswering.from_pretrained("run/model")
    tokenizer = AutoTokenizer.from_pretrained("run/model")
    shown = re.findall(r"Passage: +(.*)\n +Question: (.*)\n +Answer: +(.*?)  \(", printed)
    assert len(shown) == 3
    for passage, question, answer in shown:
        encoding = tokenizer(question, passage, return_tensors="pt")
        with torch.no_grad():
            outputs = model(**encoding)
        start = encoding.token_to_chars(int(outputs.start_logits.argmax())).start
        end = encoding.token_to_chars(int(outputs.end_logits.argmax())).end
        assert passage[start:end] == answer


def test_the_console_and_the_output_folder(capsys):
    assert squad(do_eval=True, profile=True) == 0
    printed = capsys.readouterr().out
    assert "Back end: cpu" in printed
    assert re.search(r"Batch: 8 examples in up to \d rows.* 1 replica x \d micro-batch", printed)
    graphcore = (
        r"^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d INFO: Step: (\d) Loss: \d\.\d{3} Duration: \d+\.\d{4} s "
        r"throughput: +\d+\.\d samples/sec $"
    )
    assert re.findall(graphcore, printed, re.M) == list("12345")
    assert re.search(r"Training: 5/5 steps, \S+ spent, \S+ left", printed)
    log = log_of()
    assert [line["samples"] for line in log] == [8, 8, 4, 8, 8]
    assert len({line["learning_rate"] for line in log}) == 5
    assert all(line["grad_norm"] > 0 and line["samples_per_second"] > 0 for line in log)
    assert set(metrics_of()) == {"exact_match", "f1"}
    assert len(json.loads(Path("run/predictions.json").read_text())) == 20
    assert json.loads(Path("run/trace.json").read_text())["traceEvents"]


def test_a_short_steps_labels_also_weigh_one_in_all():
    write_questions("questions.jsonl")
    overrides = {"train_file": "questions.jsonl", "global_batch_size": 8}
    feed = SquadTask(find_task("squad").settings("demo", overrides)).feed()
    for step, samples in zip(feed.steps(None), [8, 8, 4]):
        weights = step.streams["label_weights"]
        assert weights[weights > 0].tolist() == [1 / samples] * samples


def test_a_model_learns_to_give_no_answer():
    records = [
        {"id": n, "question": "What?", "context": "An owl.", "answers": []} for n in range(8)
    ]
    Path("questions.jsonl").write_text(json.dumps(records))
    assert squad(do_eval=True, steps=10, maximum=0.02) == 0
    assert set(json.loads(Path("run/predictions.json").read_text()).values()) == {""}
    assert metrics_of()["no_answer_f1"] == 100


def test_text_that_the_tokenizer_does_not_know_gets_a_warning(capsys):
    record = {"id": 1, "question": "Wo?", "context": "Im dunklen Wald", "answers": []}
    Path("questions.jsonl").write_text(json.dumps(record))
    assert squad(steps=1) == 0
    assert "doesn't know 100% of these passages' tokens" in capsys.readouterr().out


def test_config_yml_repeats_the_run_from_another_folder(monkeypatch):
    assert squad(dropout_prob=0.1) == 0
    os.mkdir("elsewhere")
    monkeypatch.chdir("elsewhere")
    assert main(["squad", "--config", "../run/config.yml", "--output_dir", "run"]) == 0
    assert_same_tensors(weights_of(), weights_of("../run"), atol=0, rtol=0)


def test_a_users_config_yml_is_not_overwritten(capsys):
    Path("config.yml").write_text("epochs: 1\n")
    assert squad(output_dir=".") == 1
    assert "is not from a run" in only_error(capsys)
    assert Path("config.yml").read_text() == "epochs: 1\n"


def test_a_failure_in_validation_loses_nothing(monkeypatch):
    monkeypatch.setattr(SquadEvaluation, "score", lambda *arguments: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        squad(do_eval=True)
    assert Path("run/model/model.safetensors").exists()
    assert os.listdir("run/checkpoints") == ["step-5"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train_file": "absent.json"}, "absent.json"),
        ({"do_train": False}, "nothing to do"),
        ({"sequence_length": 200}, "more than the model's 128 positions"),
        ({"heads": 3}, "hidden_size 16 is not a multiple of heads 3"),
        ({"vocab_size": 5}, "vocab_size is 5"),
        ({"window_overlap": 500}, "overlap"),
        ({"layers_per_phase": [2, 2]}, "layers_per_phase"),
        ({"rows_per_step": 1}, "a step may need"),
        ({"emulate": True}, "--emulate goes with --backend popxl or poptorch"),
        ({"compile_only": True}, "--compile_only is for popxl and poptorch"),
        ({"output_dir": "questions.jsonl/run"}, "questions.jsonl"),
        ({"hf_model": "google/bert_uncased_L-2_H-128_A-2"}, "hidden_size is 16, but google/"),
    ],
)
def test_bad_input_gets_one_line_before_any_training(changes, message, capsys):
    assert squad(**changes) == 1
    assert message in only_error(capsys)
    assert not Path("run").exists()


@pytest.mark.parametrize("backend", ["popxl", "poptorch"])
def test_an_ipu_back_end_never_falls_back(backend, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, backend, None)
    assert squad(backend=backend) == 1
    assert re.search("Poplar SDK.*--emulate", only_error(capsys))


def test_plan_reads_no_data_and_needs_no_sdk(capsys):
    arguments = flags(config="tiny", train_file="absent", target="pod4", output_dir="run")
    assert main(["squad", "--plan", *arguments]) == 0
    assert re.search("popxl .IPU-POD4.*estimate.*Fits", capsys.readouterr().out, re.S)
    assert Path("run/timeline.png").read_bytes().startswith(b"\x89PNG")


def test_scoring_imports_neither_evaluate_nor_datasets(monkeypatch):
    """They take seconds, which is most of a short evaluation."""
    for name in ("evaluate", "datasets", "ipu_lm.tasks.squad.squad_scores"):
        monkeypatch.setitem(sys.modules, name, None)
    assert squad(do_train=False, do_eval=True) == 0
    assert set(metrics_of()) == {"exact_match", "f1"}


def test_a_long_run_says_so_early(capsys, monkeypatch):
    assert squad(output_dir="short") == 0
    assert "hours" not in capsys.readouterr().out
    monkeypatch.setattr(logs, "_LONG_RUN_HOURS", 0)
    assert squad() == 0
    assert re.search("Step: 2 .*\n.*hours more.*fewer --steps", capsys.readouterr().out)


def test_wandb_gets_graphcores_keys_and_the_scores(monkeypatch):
    import wandb

    logged = []
    run = types.SimpleNamespace(id="id", step=0, summary={}, finish=lambda exit_code: None)
    run.log = lambda values, step: logged.append((step, values))
    monkeypatch.setattr(wandb, "init", lambda **arguments: run)
    assert squad(wandb=True, do_eval=True) == 0
    assert logged == [
        (
            x["step"],
            {"Loss": x["loss"], "LR": x["learning_rate"], "Throughput": x["samples_per_second"]},
        )
        for x in log_of()
    ]
    assert run.summary == metrics_of()


def test_the_real_wandb_records_an_offline_run(capsys):
    assert squad(wandb=True) == 0
    assert "without Weights & Biases" not in capsys.readouterr().out
    (record,) = Path("run/wandb").glob("offline-run-*/*.wandb")
    assert b"Throughput" in record.read_bytes()


def test_without_a_login_the_run_goes_on(capsys, monkeypatch, in_tmp_path):
    import wandb

    wandb.teardown()
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    for name in ("HOME", "NETRC", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(in_tmp_path / "home"))
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    try:
        assert squad(wandb=True) == 0
    finally:
        wandb.teardown()
    assert "no login" in capsys.readouterr().out
