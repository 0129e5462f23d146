"""Each benchmark runs to its figures with --quick."""

import gzip
import importlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch

from benchmarks import cuda_speed
from benchmarks.catalogue import BENCHMARKS
from benchmarks.support import data, processes, turns
from benchmarks.support.arguments import SKIPPED

# Each with the flags that it gets here, and something that it must print.
IN_THIS_PROCESS = {
    "squad_speed": ("--contenders ours matmul phased sorted padded", "useful GFLOP/s"),
    "cuda_speed": ("--device cpu --contenders ours sorted", "bfloat16 on cpu"),
    "evaluation_speed": ("", "28 of 28 answers are the same"),
    "feed_speed": ("", "evaluation, with decoding and scoring: "),
    "offload_memory": ("", "with gradient checkpointing: peak"),
    "emulator_speed": ("--backends popxl", "popxl, float32"),
    "squad_scores": ("", "dropout 0.1: exact match"),
    "squad_preparation": ("", "from the cache: True"),
    "pretrain_speed": ("", "tokens/s"),
    "pretrain_learning": ("", "order_accuracy"),
    "pretrain_scores": ("", "polarity_accuracy"),
    "corpus_scaling": ("", "resuming"),
    "sentiment_speed": ("", "reviews/s"),
    "sentiment_scores": ("", "best epoch 1 of 1"),
    "planner_placements": ("", "does not fit"),
    "popxl_build": ("", "BERT-tiny: 4M parameters"),
    "checkpoint_cost": ("", "step-3: 0.05 GB"),
    "gelu_difference": ("", "2 windows"),
}
# These cap their memory, subtract a peak or fork.
IN_THEIR_OWN = {
    "refusal_cost": "a value is over 1,048,576 characters",
    "planner_memory": "| BERT-tiny | disk |",
    "kill_resume": "1 of 1 killed runs ended identical",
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
    for file in data.XQUAD, data.LEXICON, data.TFRECORD:
        copy(file.name)
    with mock.patch.dict(os.environ, {data.VARIABLE: str(folder)}):
        yield


def test_none_is_left_out():
    """But for the pipeline, whose six processes would cost as much as half of the others."""
    assert {*IN_THIS_PROCESS, *IN_THEIR_OWN, "pipeline_speed"} == set(BENCHMARKS)


@pytest.mark.slow
@pytest.mark.usefixtures("_little_data")
@pytest.mark.parametrize("name", IN_THIS_PROCESS)
def test_in_this_process(name, monkeypatch, capsys):
    """Threads stand in for fresh processes, each of which would import torch again."""
    flags, expected = IN_THIS_PROCESS[name]
    monkeypatch.setattr("sys.argv", [name, "--quick", *flags.split()])
    for module in processes, turns:
        monkeypatch.setattr(module, "fresh_process", lambda: ThreadPoolExecutor(1))
    monkeypatch.setattr(turns, "_prepared", {})
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    with mock.patch.dict(os.environ):
        assert not importlib.import_module(f"benchmarks.{name}").main()
    assert expected in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.usefixtures("_little_data")
@pytest.mark.parametrize("name", IN_THEIR_OWN)
def test_in_a_process_of_its_own(name):
    command = [sys.executable, "-m", f"benchmarks.{name}", "--quick"]
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    assert IN_THEIR_OWN[name] in printed


def test_the_cuda_comparison_skips_without_a_gpu(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("sys.argv", ["cuda_speed"])
    assert cuda_speed.main() == SKIPPED
    assert "finds no GPU" in capsys.readouterr().out
