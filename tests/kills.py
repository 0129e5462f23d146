"""Kills runs at random moments, repeats the command, and compares with an unbroken run."""

import json
import multiprocessing
import os
import shutil
import signal
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

from ipu_lm.tasks.finetune.demo import generate_chats
from ipu_lm.tasks.pretrain.data import synthetic
from ipu_lm.tasks.sentiment.labels import Labels
from ipu_lm.tasks.sentiment.synthetic import generate_reviews
from tests.runs import LOOPBACK, ROOT, flags, free_port, log_of, write_questions

TASKS = ("squad", "pretrain", "sentiment", "finetune")
MOMENTS = ("update", "save", "validation")
STEPS = 8

_LONGEST_DELAY_SECONDS = 0.005
_PATIENCE_SECONDS = 300
_TIMINGS = ("seconds", "waiting_seconds", "samples_per_second", "tokens_per_second")


def small_command(task, folder, **changes):
    """With dropout, on data that ends more than once in STEPS updates. Writes it to `folder`."""
    data = Path(folder, "data.jsonl").resolve()
    if task == "squad":
        write_questions(data)
        own = {"validation_file": data, "heads": 2}
    elif task == "pretrain":
        records = [{"text": text} for text in synthetic.generate_documents()[:8]]
        data.write_text("".join(json.dumps(record) + "\n" for record in records))
        vocabulary = data.with_name("vocab.txt")
        special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
        vocabulary.write_text("\n".join(dict.fromkeys([*special, *synthetic.vocabulary()])))
        own = {"tokenizer": vocabulary, "validation_file": data, "heads": 2}
        own.update(eval_steps=3, max_eval_steps=1, eval_batch_size=8)
    elif task == "finetune":
        chats = generate_chats("train")[:20]
        data.write_text("".join(json.dumps({"messages": c.messages}) + "\n" for c in chats))
        own = {"validation_file": data, "eval_steps": 3, "lora_dropout": 0.2, "sample_replies": 0}
    else:
        reviews = generate_reviews("train", Labels(["negative", "positive"]))[:30]
        data.write_text("".join(json.dumps(review._asdict()) + "\n" for review in reviews))
        own = {"held_out": 0.3, "sequence_length": 12}
    values = {
        "config": "demo",
        "train_file": data,
        **({} if task == "finetune" else {"hidden_size": 16}),
        "dropout_prob": 0.2,
        "global_batch_size": 8,
        "micro_batch_size": 4,
        "steps": STEPS,
        "save_steps": 2,
        "backend": "cpu",
        "output_dir": "run",
        **own,
        **changes,
    }
    return [task, *flags(**values)]


def outcome(folder):
    """All that a run leaves which must not depend on how often it was stopped."""
    run = Path(folder, "run")
    log = [{k: v for k, v in line.items() if k not in _TIMINGS} for line in log_of(run)]
    patterns = (
        f"checkpoints/step-{len(log)}/*",
        "model/*",
        "adapter/*",
        "*.json",
        "validation.jsonl",
    )
    paths = [path for pattern in patterns for path in run.glob(pattern)]
    return {"log": log, **{path.relative_to(run).as_posix(): path.read_bytes() for path in paths}}


class Experiment:
    """One task on so many processes. Constructing it makes the unbroken run."""

    def __init__(self, task, folder, processes=1):
        self._arguments, self._ranks = small_command(task, folder), range(processes)
        self._folder = Path(folder, "work")
        self._folder.mkdir()
        self.expected = self._finish()
        assert [line["step"] for line in self.expected["log"]] == list(range(1, STEPS + 1))
        assert f"checkpoints/step-{STEPS}/weights-00001.safetensors" in self.expected
        self._moments = [
            (self._folder / f"moments-{rank}.txt").read_text().split() for rank in self._ranks
        ]

    def kill_and_resume(self, moment, chance):
        """The names of the results that then differ from the unbroken run's."""
        shutil.rmtree(self._folder)
        self._folder.mkdir()
        victim = 0 if moment == "save" else chance.choice(self._ranks)
        numbers = [number for number, kind in enumerate(self._moments[victim]) if kind == moment]
        kill = chance.choice(numbers), chance.random() * _LONGEST_DELAY_SECONDS
        assert self._run({victim: kill})[victim] == -signal.SIGKILL, self._console()
        found, expected = self._finish(), self.expected
        return [name for name in {**found, **expected} if found.get(name) != expected.get(name)]

    def _finish(self):
        assert set(self._run({})) == {0}, self._console()
        return outcome(self._folder)

    def _run(self, kills):
        # The cache goes with the folder, so that every first run passes through the same moments.
        shared = {
            "XDG_CACHE_HOME": str(self._folder / "cache"),
            "WORLD_SIZE": str(len(self._ranks)),
        }
        shared.update(LOOPBACK, MASTER_ADDR="127.0.0.1", MASTER_PORT=free_port())
        workers = []
        for rank in self._ranks:
            environment = {**shared, "RANK": str(rank)}
            arguments = self._arguments, self._folder, environment, kills.get(rank)
            workers.append(fork(_forked_run, *arguments))
        return [wait(worker) for worker in workers]

    def _console(self):
        return "\n".join(path.read_text() for path in sorted(self._folder.glob("console-*.txt")))


def fork(function, *arguments):
    """Start a process that has torch and Transformers imported already, and has never used them."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.forked", "tests.kills"])
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    with mock.patch.dict(os.environ, PYTHONPATH=path):
        forkserver.ensure_running()
    process = context.Process(target=function, args=arguments, daemon=True)
    process.start()
    return process


def wait(process):
    """Its exit status, or None if it had to be ended."""
    process.join(_PATIENCE_SECONDS)
    status = process.exitcode
    process.kill()
    return status


def _forked_run(*arguments):
    from tests import forked

    forked.run(*arguments)
