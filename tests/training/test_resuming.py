"""The same command continues a run, and ends where an unbroken one does."""

import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
from filelock import FileLock

from ipu_lm.cli import main
from ipu_lm.training import trainer
from ipu_lm.training.logs import Reporter
from tests.runs import log_of, metrics_of, only_error, squad, weights_of, write_questions
from tests.support import assert_same_tensors

pytestmark = pytest.mark.usefixtures("in_tmp_path")


class Crash(Exception):
    pass


def crash():
    raise Crash


def after_step(monkeypatch, step, action):
    """Do something once, just after an update is logged."""
    report = Reporter.report

    def reporting(self, update, figures):
        report(self, update, figures)
        if update.step == step:
            monkeypatch.setattr(Reporter, "report", report)
            action()

    monkeypatch.setattr(Reporter, "report", reporting)


def test_a_crashed_run_ends_identical_across_an_epoch_end(monkeypatch):
    assert squad(output_dir="unbroken", dropout_prob=0.2) == 0
    after_step(monkeypatch, 3, crash)
    with pytest.raises(Crash):
        squad(dropout_prob=0.2, save_steps=2)
    with open("run/log.jsonl", "a") as log:
        log.write('{"step": 4, "lo')
    assert squad(dropout_prob=0.2, save_steps=1) == 0
    assert_same_tensors(weights_of(), weights_of("unbroken"), atol=0, rtol=0)
    losses = [[(line["step"], line["loss"]) for line in log_of(run)] for run in ("run", "unbroken")]
    assert losses[0] == losses[1]
    assert sorted(os.listdir("run/checkpoints")) == ["step-4", "step-5"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_exits_and_execution_may_then_change(monkeypatch, number):
    assert squad(output_dir="unbroken") == 0
    after_step(monkeypatch, 2, lambda: signal.raise_signal(number))
    assert squad() == 128 + number
    assert os.listdir("run/checkpoints") == ["step-2"]
    assert squad(layers_per_ipu=1, micro_batch_size=1, data_parallel=2, device_iterations=2) == 0
    assert_same_tensors(weights_of(), weights_of("unbroken"), atol=1e-4)


def test_a_second_ctrl_c_exits_without_saving(monkeypatch):
    after_step(monkeypatch, 2, lambda: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    assert squad() == 130
    assert not Path("run/checkpoints").exists()


def test_max_hours_saves_and_exits():
    assert squad(max_hours=1e-9) == 0
    assert os.listdir("run/checkpoints") == ["step-1"]
    assert not Path("run/model").exists()


def test_a_finished_run_only_evaluates(capsys):
    assert squad() == 0
    log = log_of()
    assert squad(do_eval=True) == 0
    assert "already complete" in capsys.readouterr().out
    assert log_of() == log
    assert Path("run/metrics.json").exists()


def test_another_setting_is_an_error_that_names_it(capsys):
    assert squad() == 0
    assert squad(maximum=0.5) == 1
    assert "maximum was 0.003 and is now 0.5" in only_error(capsys)


def test_changed_data_is_an_error(capsys):
    assert squad() == 0
    write_questions("questions.jsonl", split="validation")
    assert squad() == 1
    assert "training data or its tokenizer has changed" in only_error(capsys)


def test_the_default_folder_follows_the_training_settings_alone():
    for changes in {}, {"micro_batch_size": 1, "log_steps": 2}, {"seed": 7}:
        assert squad(output_dir=None, steps=1, **changes) == 0
    assert [name[:11] for name in os.listdir("runs")] == ["squad-demo-"] * 2


def test_resume_from_keeps_moments_step_and_data_position(capsys):
    constant = {"function": "constant", "warmup_proportion": 0, "dropout_prob": 0.2}
    assert squad(output_dir="unbroken", **constant) == 0
    assert squad(output_dir="short", steps=2, **constant) == 0
    assert squad(resume_from="short/checkpoints/step-2", **constant) == 0
    assert [line["step"] for line in log_of()] == [3, 4, 5]
    assert_same_tensors(weights_of(), weights_of("unbroken"), atol=0, rtol=0)
    assert squad(output_dir="other", resume_from="short", seed=1, **constant) == 1
    assert "seed was 42 and is now 1" in only_error(capsys)


@pytest.mark.parametrize("source", ["first", "first/checkpoints/step-5", "first/model"])
def test_load_takes_the_weights_and_starts_a_new_schedule(source):
    assert squad(output_dir="first") == 0
    assert squad(load=source, steps=1, maximum=0) == 0
    assert [line["step"] for line in log_of()] == [1]
    assert_same_tensors(weights_of(), weights_of("first"), atol=0, rtol=0)


@pytest.mark.parametrize("flag", ["load", "resume_from"])
def test_a_missing_start_is_an_error(flag, capsys):
    assert squad(**{flag: "./no/such/folder"}) == 1
    assert "no/such/folder" in only_error(capsys)


def test_a_second_run_in_the_folder_is_refused(capsys):
    os.mkdir("run")
    with FileLock("run/.lock"):
        assert squad() == 1
    assert "Another run is using run" in only_error(capsys)


def test_on_save_gets_each_checkpoint_as_one_argument_and_its_failure_only_warns(capsys):
    Path("note.py").write_text("import sys; print(sys.argv[1], file=open('seen', 'a')); exit(3)")
    command = f"'{sys.executable}' note.py"
    assert squad(output_dir="my run; $x", save_steps=3, on_save=command) == 0
    expected = [str(Path(f"my run; $x/checkpoints/step-{step}").resolve()) for step in (3, 5)]
    assert Path("seen").read_text().splitlines() == expected
    assert capsys.readouterr().out.count("--on_save exited with status 3") == 2


def test_skipped_updates_in_a_row_stop_the_run_and_a_lower_scale_continues_it(capsys):
    half = {"backend": "popxl", "emulate": True, "steps": 7, "layers": 1, "data_parallel": 1}
    assert squad(loss_scaling=1e30, **half) == 1
    assert "up to step 5" in (line := only_error(capsys))
    assert f"--resume_from {Path('run/checkpoints/step-5')}" in line
    assert [(line["skipped"], line["grad_norm"]) for line in log_of()] == [(True, None)] * 5
    assert squad(output_dir="again", resume_from="run/checkpoints/step-5", **half) == 0
    assert [line["skipped"] for line in log_of("again")] == [False, False]


def test_weights_that_overflow_never_reach_a_checkpoint(capsys):
    assert squad(maximum=1e30, weight_decay=1e10, warmup_proportion=0, steps=1) == 1
    assert "is not finite after update 1" in only_error(capsys)
    assert os.listdir("run/checkpoints") == []


def test_ruined_weights_are_not_saved_and_the_advice_works(capsys, monkeypatch):
    assert squad(output_dir="first", steps=1) == 0
    common = {"load": "first", "steps": 12, "save_steps": 2}
    monkeypatch.setattr(trainer, "learning_rate", lambda _, step, **__: 1e12 if step == 2 else 0)
    assert squad(**common) == 1
    assert f"--resume_from {Path('run/checkpoints/step-2')}" in only_error(capsys)
    assert os.listdir("run/checkpoints") == ["step-2"]
    monkeypatch.setattr(trainer, "learning_rate", lambda *_, **__: 1e-4)
    assert squad(output_dir="again", resume_from="run/checkpoints/step-2", **common) == 0


def test_a_run_that_ends_with_ruined_weights_fails(capsys):
    assert squad(maximum=1e12, warmup_proportion=0, steps=3) == 1
    assert "2 updates in a row" in only_error(capsys)
    assert not Path("run/model").exists()


def test_there_is_a_checkpoint_when_enough_time_has_passed(monkeypatch):
    monkeypatch.setattr(trainer, "_SECONDS_BETWEEN_CHECKPOINTS", 0)
    assert squad(steps=2) == 0
    assert sorted(os.listdir("run/checkpoints")) == ["step-1", "step-2"]


def test_ctrl_c_saves_although_it_closed_the_pipe_of_the_log(monkeypatch):
    def broken(*arguments):
        raise BrokenPipeError

    def interrupt():
        monkeypatch.setattr(sys.stdout, "write", broken)
        signal.raise_signal(signal.SIGINT)

    after_step(monkeypatch, 2, interrupt)
    assert squad() == 130
    assert os.listdir("run/checkpoints") == ["step-2"]


@pytest.mark.parametrize("output_dir", [None, "run"])
def test_a_project_that_moved_resumes_even_without_what_it_loaded(output_dir, monkeypatch, capsys):
    os.mkdir("before")
    monkeypatch.chdir("before")
    assert squad(output_dir="first", steps=1) == 0
    assert squad(output_dir=output_dir, load="first", max_hours=1e-9) == 0
    shutil.rmtree("first")
    monkeypatch.chdir("..")
    os.rename("before", "after")
    monkeypatch.chdir("after")
    assert squad(output_dir=output_dir, load="first") == 0
    assert "Resuming from" in capsys.readouterr().out


def test_scoring_a_run_needs_no_training_flags_and_leaves_its_recipe():
    assert squad(do_eval=True) == 0
    recipe, scores = Path("run/config.yml").read_text(), metrics_of()
    for _ in ("with checkpoints", "with only the model"):
        os.remove("run/metrics.json")
        assert squad(do_train=False, do_eval=True, train_file=None, steps=None, seed=3) == 0
        assert (Path("run/config.yml").read_text(), metrics_of()) == (recipe, scores)
        shutil.rmtree("run/checkpoints", ignore_errors=True)


def test_scoring_other_weights_in_a_runs_folder_is_refused(capsys):
    assert squad(steps=2, save_steps=1) == 0
    assert squad(do_train=False, do_eval=True, load="run/checkpoints/step-1") == 1
    assert "load was None and is now" in only_error(capsys)


def test_scoring_untrained_weights_warns(capsys):
    assert squad(do_train=False, do_eval=True) == 0
    assert "WARNING: run holds no trained run" in capsys.readouterr().out


def test_a_run_begun_with_load_is_extended_from_its_own_config(capsys):
    assert squad(output_dir="first", steps=1) == 0
    assert squad(load="first") == 0
    assert squad(load="first", steps=7) == 1
    assert "with --resume_from run" in only_error(capsys)
    longer = ["--resume_from", "run", "--steps", "7", "--output_dir", "more"]
    assert main(["squad", "--config", "run/config.yml", *longer]) == 0
    assert [line["step"] for line in log_of("more")] == [6, 7]
