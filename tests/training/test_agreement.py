"""Two processes that differ in one thing each time, as two machines might."""

import os
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import ipu_lm
from ipu_lm import UserError
from ipu_lm.cli import main
from ipu_lm.core import distributed, sharing
from ipu_lm.core.distributed import rank
from ipu_lm.data.tokens import TextEncoder
from ipu_lm.tasks.pretrain.data import shards
from tests import kills
from tests.api.models import arrays, classifier
from tests.api.test_train import records
from tests.api.test_train_runs import train
from tests.backends.torch.test_processes import environments
from tests.runs import log_of, squad, write_questions

SMALL = {"hidden_size": 16, "heads": 2, "global_batch_size": 8, "steps": 2, "backend": "cpu"}


def refused(message, **changes):
    settings = {"train_file": "questions.jsonl", "do_eval": False, "output_dir": "../shared"}
    with pytest.raises(UserError, match=message) as caught:
        ipu_lm.squad("demo", **{**SMALL, **settings, **changes})
    assert "\n" not in str(caught.value)


def refuses_a_task_that_differs():
    rate = [0.01, 0.02][rank()]
    refused("--learning_rate is 0.02 in process 1, but 0.01 in process 0", learning_rate=rate)
    refused("--micro_batch_size is 2 in process 1", micro_batch_size=1 + rank())
    refused("process 1 has other training data", train_file=f"order{rank()}.jsonl")
    # Each machine has a run of its own there, and the second's is older.
    refused("process 1 doesn't see what process 0 writes in stale", output_dir="stale", steps=4)
    refused("process 1 doesn't see what process 0 writes in new", output_dir="new")
    resumed = {"resume_from": "stale", "steps": 4, "micro_batch_size": 2}
    refused("the starting step is 2 in process 1, but 4 in process 0", **resumed)
    assert not Path("../shared").exists()
    assert squad(steps=2, output_dir="../agreed", train_file=Path("questions.jsonl").resolve()) == 0


def refuses_a_script_that_differs():
    graph, order = classifier(), -1 if rank() else 1
    name, last = list(graph.named_parameters())[-1]
    last.data += rank()
    with pytest.raises(UserError, match=f"0 and 1 start from different weights, as in {name}"):
        train(graph, arrays())
    with pytest.raises(UserError, match="different weights"):
        ipu_lm.predict(graph, arrays())
    with pytest.raises(UserError, match="0 and 1 have different batches for step 1"):
        train(classifier(), iter(records()[::order]))
    with pytest.raises(UserError, match="0 and 1 have different learning rates for step 2"):
        train(classifier(), arrays(), learning_rate=lambda step: 0.1 + rank() * step)
    with pytest.raises(UserError, match="process 1 has other examples"):
        ipu_lm.predict(classifier(), records()[: 4 + 4 * rank()], rows_per_step=4)
    graph = classifier()
    next(graph.parameters()).requires_grad_(bool(rank()))
    with pytest.raises(UserError, match="the same weights frozen"):
        train(graph, arrays())
    with pytest.raises(UserError, match="another point"), distributed.join_processes("cpu"):
        if rank():
            distributed.gather("The first process has left the block.")


def pretrain(output_dir):
    """Its losses, and the characters that this process tokenised."""
    counts, encode = [], TextEncoder.encode

    def counted(encoder, texts):
        counts.append(sum(map(len, texts)))
        return encode(encoder, texts)

    command = kills.small_command("pretrain", ".", output_dir=output_dir, do_eval=False, steps=4)
    with mock.patch.object(TextEncoder, "encode", counted):
        assert main(command) == 0
    return [line["loss"] for line in log_of(output_dir)], max(counts)


def tokenises_half(alone):
    losses, characters = pretrain("../pretrained")
    assert losses == pytest.approx(alone[0], rel=1e-4)
    assert characters / alone[1] == pytest.approx(0.5, abs=0.05)
    with distributed.join_processes("cpu"), mock.patch.object(sharing, "_PATIENCE_SECONDS", 0):
        unshared = sharing.divide_work(f"only in {rank()}", 3, lambda part: bytes([part]))
    assert unshared == [b"\0", b"\1", b"\2"]


def machine(folder, environment):
    torch.set_num_threads(1)
    index = int(environment["RANK"])
    os.mkdir(folder / str(index))
    os.chdir(folder / str(index))
    os.environ["XDG_CACHE_HOME"], shards.WINDOW_BYTES = os.path.abspath("cache"), 4000
    write_questions("questions.jsonl")
    lines = Path("questions.jsonl").read_text().splitlines(keepends=True)
    Path(f"order{index}.jsonl").write_text("".join(np.roll(lines, index)))
    assert squad(steps=4, save_steps=2, output_dir="stale") == 0
    if index:
        shutil.rmtree("stale/checkpoints/step-4")
    alone = pretrain("alone")
    os.environ.update(environment)
    refuses_a_task_that_differs()
    refuses_a_script_that_differs()
    tokenises_half(alone)


@pytest.mark.slow
def test_each_difference_is_named_in_both_and_a_corpus_is_shared(tmp_path):
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    meeting = {"MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    meeting["TORCHELASTIC_RESTART_COUNT"] = "0"
    workers = [kills.fork(machine, tmp_path, {**each, **meeting}) for each in environments(2)]
    assert [kills.wait(each) for each in workers] == [0, 0]
