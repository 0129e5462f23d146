"""Each benchmark runs to its figures with --quick."""

import gzip
import importlib
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from benchmarks import cuda_speed
from benchmarks.catalogue import BENCHMARKS
from benchmarks.support import data, processes, turns
from benchmarks.support.arguments import SKIPPED
from tests.runs import LOOPBACK, ROOT


def figures(pattern, holds=lambda *numbers: min(numbers) > 0):
    """A check of what was printed: the numbers at each # of the pattern satisfy `holds`."""

    def check(printed):
        found = re.search(pattern.replace("#", r" *([-+]?\d[\d,]*\.?\d*)"), printed, re.S)
        assert found, printed
        assert holds(*(float(number.replace(",", "")) for number in found.groups())), found[0]

    return check


def comparison(first, other):
    """Both have a rate, and the other's time, as a multiple of the first's, agrees with them."""

    def agree(first_rate, rate, ratio):
        return ratio == pytest.approx(first_rate / rate, rel=0.02, abs=0.01)

    return figures(rf"peak GiB\n{first} # +1.00x.*?\n{other} # #x", agree)


# Each with the flags that it gets here, and a check of its figures. None depends on the speed.
IN_THIS_PROCESS = {
    "squad_speed": (
        "--contenders ours matmul phased sorted padded",
        comparison("ipu-lm", "Transformers, padded"),
    ),
    "cuda_speed": (
        "--device cpu --contenders ours sorted",
        comparison("ipu-lm", "Transformers, sorted"),
    ),
    "evaluation_speed": (
        "",
        figures(
            "F1 #.*F1 #\n28 of 28 answers are the same", lambda ours, theirs: 0 < ours == theirs
        ),
    ),
    "captured_speed": ("", comparison("ipu-lm", "Transformers, sorted")),
    "feed_speed": ("", figures("training: # windows/s.*decoding and scoring: # windows/s")),
    "offload_memory": (
        "",
        # BERT-tiny has 4.4 million parameters, and the file holds 16 bytes for each.
        figures("scratch file # GiB.*checkpointing: peak #", lambda file, peak: 0.06 < file < peak),
    ),
    "large_model_lora": (
        "",
        # Its 19,520 trained weights take 12 bytes each, and the frozen ones would take 8 MiB.
        figures(
            "checkpoint # MiB, # tokens/s.*Fits.*counted: # MB",
            lambda checkpoint, speed, counted: 0.22 < checkpoint < 0.3 and speed > 0 < counted,
        ),
    ),
    "emulator_speed": ("--backends popxl", comparison("cpu", "popxl, float32")),
    "squad_scores": ("", figures("0.1: exact match #, F1 #", lambda exact, f1: exact <= f1 < 50)),
    "squad_preparation": (
        "",
        figures(
            "MB, # windows.*?False.*?MB, # windows.*?False.*?MB, # windows.*?True",
            lambda once, tenfold, cached: 0 < 10 * once == tenfold == cached,
        ),
    ),
    "pretrain_speed": ("", comparison("ipu-lm", "Transformers, padded")),
    "pretrain_learning": (
        "",
        # Two updates cannot beat the words' frequencies.
        figures(
            r"LM loss # \(without context #\).*order_accuracy #",
            lambda loss, unigram, accuracy: 11 > loss > unigram > 1 >= accuracy,
        ),
    ),
    "pretrain_scores": (
        "",
        figures(
            "masked_lm_loss #, masked_lm_accuracy #.*polarity_accuracy #",
            lambda loss, accuracy, polarity: loss < 5.5 and accuracy > 0.2 and polarity > 0.3,
        ),
    ),
    "corpus_scaling": ("", figures("resuming, s # #.*tokens/s # #")),
    "sentiment_speed": ("", comparison("ipu-lm", "nn.LSTM, padded")),
    "sentiment_scores": (
        "",
        figures("best epoch 1 of 1, held out #%, test #%", lambda *scores: min(scores) > 65),
    ),
    "finetune_speed": ("", comparison("ipu-lm", "Transformers with PEFT")),
    "finetune_scores": (
        "",
        figures(
            "ours: validation loss #.*theirs: validation loss #",
            lambda *both: both[0] == pytest.approx(both[1], abs=2e-4),
        ),
    ),
    "planner_placements": (
        "",
        figures(
            "large, phased.*?: # MB.*unsplit.*?: # MB[^\n]*does not fit",
            lambda phased, unsplit: 0 < phased < 941 < unsplit,  # an IPU's memory
        ),
    ),
    "planner_vocabulary": (
        "",
        figures(
            "popxl: # slices[^\n]*fits.*estimated # MB, counted # MB.*poptorch[^\n]*fits",
            lambda slices, estimate, peak: slices > 1 and estimate == pytest.approx(peak, rel=0.1),
        ),
    ),
    "entity_scores": (
        "",
        figures("ours: entity F1 #.*transformers: entity F1 #", lambda *scores: max(scores) < 50),
    ),
    "popxl_build": ("", figures("BERT-tiny: 4M parameters, # phases, # operations")),
    "checkpoint_cost": ("", figures("step-3: # GB", lambda size: size == 0.05)),
    "gelu_difference": (
        "",
        figures("2 windows: no logit moved by more than #", lambda moved: 0 < moved < 0.01),
    ),
}
# These cap their memory, subtract a peak, fork or start a second stage.
NEED_A_CHECKOUT = ("graphcore_programs", "graphcore_bert")
IN_THEIR_OWN = {
    "attention_memory": figures("256 tokens: # MiB.*1,024 tokens: # MiB"),
    "reader_scaling": figures("which is # and # times", lambda seconds, memory: 2 < memory < 11),
    "refusal_cost": figures(
        "peak memory # MB: [^\n]*a value is over 1,048,576 characters", lambda peak: peak < 500
    ),
    "planner_memory": figures(
        r"\| BERT-tiny \| disk \| # \| # \| #%",
        lambda estimate, peak, error: error == pytest.approx(100 * (estimate / peak - 1), abs=3),
    ),
    "model_sweep": figures("cpu: # matches.*popxl: # matches.*poptorch: # matches"),
    "kill_resume": figures("# of 1 killed runs ended identical"),
    "pipeline_speed": figures(
        r"\(range\)\nipu-lm, zero_bubble # +1.00x.*torch, 1F1B # #x",
        lambda ours, theirs, ratio: ratio == pytest.approx(ours / theirs, rel=0.02, abs=0.01),
    ),
    "planner_time": figures(r"\| BERT-tiny \| 1f1b \| # \| # \|"),
}


@pytest.fixture(scope="module")
def _little_data(test_data, tmp_path_factory):
    """The start of the larger files, since tokenising them whole would take most of the time."""
    folder = tmp_path_factory.mktemp("data")

    def copy(name, shorten=lambda content: content):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(shorten((test_data / name).read_bytes()))

    def first_article(content):
        articles = json.loads(gzip.decompress(content))["data"]
        return gzip.compress(json.dumps({"data": articles[:1]}).encode())

    def first_lines(content):
        return gzip.compress(b"".join(gzip.decompress(content).splitlines(True)[:40]))

    copy(data.SQUAD.name, first_article)
    for name in "wiki_00.gz", "wiki_01.gz":
        copy(f"{data.WIKIPEDIA.name}/AA/{name}", first_lines)
    for file in (
        data.ENTITIES_DEV,
        data.ENTITIES_TEST,
        data.XQUAD,
        data.LEXICON,
        data.TFRECORD,
        data.GSM8K_TRAIN,
        data.GSM8K_TEST,
    ):
        copy(file.name)
    with mock.patch.dict(os.environ, {data.VARIABLE: str(folder)}):
        yield


def test_none_is_left_out():
    """The census has a file of its own."""
    others = {*NEED_A_CHECKOUT, "optimum_trainer", "emulator_census", "two_hosts"}
    assert {*IN_THIS_PROCESS, *IN_THEIR_OWN, *others} == set(BENCHMARKS)


@pytest.mark.slow
@pytest.mark.full_size
@pytest.mark.usefixtures("_little_data")
@pytest.mark.parametrize("name", IN_THIS_PROCESS)
def test_in_this_process(name, monkeypatch, capsys):
    """Threads stand in for fresh processes, each of which would import torch again."""
    flags, check = IN_THIS_PROCESS[name]
    monkeypatch.setattr("sys.argv", [name, "--quick", *flags.split()])
    for module in processes, turns:
        monkeypatch.setattr(module, "fresh_process", lambda: ThreadPoolExecutor(1))
    monkeypatch.setattr(turns, "_prepared", {})
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    with mock.patch.dict(os.environ):
        assert not importlib.import_module(f"benchmarks.{name}").main()
    check(capsys.readouterr().out)


@pytest.mark.slow
@pytest.mark.full_size
@pytest.mark.usefixtures("_little_data")
@pytest.mark.parametrize("name", IN_THEIR_OWN)
def test_in_a_process_of_its_own(name, tmp_path):
    command = [sys.executable, "-m", f"benchmarks.{name}", "--quick"]
    environment = {**os.environ, **LOOPBACK, "PYTHONPATH": str(ROOT)}
    IN_THEIR_OWN[name](subprocess.check_output(command, cwd=tmp_path, env=environment, text=True))


@pytest.mark.parametrize("name", NEED_A_CHECKOUT)
def test_graphcores_programs_are_skipped_without_a_checkout(name, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", [name])
    assert importlib.import_module(f"benchmarks.{name}").main() == SKIPPED
    assert "--examples" in capsys.readouterr().out


def test_optimums_trainer_is_skipped_without_the_library(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["optimum_trainer"])
    monkeypatch.setitem(sys.modules, "optimum", None)
    assert importlib.import_module("benchmarks.optimum_trainer").main() == SKIPPED
    assert "optimum-graphcore" in capsys.readouterr().out


def test_two_hosts_are_skipped_without_root(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["two_hosts"])
    monkeypatch.setattr(os, "geteuid", lambda: 1000, raising=False)
    assert importlib.import_module("benchmarks.two_hosts").main() == SKIPPED
    assert "root" in capsys.readouterr().out


def test_the_cuda_comparison_skips_without_a_gpu(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("sys.argv", ["cuda_speed"])
    assert cuda_speed.main() == SKIPPED
    assert "finds no GPU" in capsys.readouterr().out
