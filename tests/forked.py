"""What a forked run does. The process that forks imports this, and so all that is slow, once."""

import itertools
import os
import signal
import sys
import threading
from pathlib import Path

import pytest
import torch
import torch._dynamo  # torch's own first use of the meta device would
from tqdm.auto import tqdm
from transformers import AutoTokenizer, BertTokenizerFast  # noqa: F401

import ipu_lm.backends.torch.executor
import ipu_lm.tasks.pretrain.task
import ipu_lm.tasks.sentiment.task
import ipu_lm.tasks.squad.task
import ipu_lm.training.run  # noqa: F401
from ipu_lm.backends.session import Session
from ipu_lm.backends.torch.kernels import library
from ipu_lm.cli import main
from ipu_lm.core import storage

library.load()  # Each run has an empty cache, and would compile the kernels again.


def before_each_write(patch, action):
    """Call `action(name)` before each write, sync, rename and deletion."""

    def intercept(owner, name, applies=lambda *arguments, **keywords: True):
        original = getattr(owner, name)

        def operation(*arguments, **keywords):
            if applies(*arguments, **keywords):
                action(name)
            return original(*arguments, **keywords)

        patch.setattr(owner, name, operation)

    intercept(storage, "save_file")
    intercept(Path, "open", lambda path, mode="r", *others, **keywords: "r" not in mode)
    for name in ("mkdir", "rename", "unlink", "rmdir"):
        intercept(Path, name)
    for name in ("fsync", "replace"):
        intercept(os, name)


def run(arguments, folder, environment, kill):
    """Lists its moments in a file. `kill` is None, or the number of one and a delay after it."""
    os.chdir(folder)
    os.environ.update(environment)
    torch.set_num_threads(1)
    tqdm.set_lock(threading.RLock())  # A kill would leak the semaphore that it makes by itself.
    rank = environment.get("RANK", "0")
    console = os.open(f"console-{rank}.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in sys.stdout, sys.stderr:
        os.dup2(console, stream.fileno())
    moments, numbers = [], itertools.count()
    timer = kill and threading.Timer(kill[1], os.kill, (os.getpid(), signal.SIGKILL))

    def note(kind):
        moments.append(kind)
        if kill and next(numbers) == kill[0]:
            timer.start()

    def noted_steps(session, steps):
        note("update" if session.program.training else "validation")
        return run_steps(session, steps)

    patch, run_steps = pytest.MonkeyPatch(), Session.run_steps
    patch.setattr(Session, "run_steps", noted_steps)
    before_each_write(patch, lambda name: note("save"))
    status = main(arguments)
    if timer:
        timer.join()
    Path(f"moments-{rank}.txt").write_text(" ".join(moments))
    sys.exit(status)


def interrupted_with_its_pipe(arguments):
    """As in `ipu-lm ... 2>&1 | tee log`, where Ctrl-C reaches both programs."""
    os.environ["XDG_CACHE_HOME"] = os.path.abspath("cache")
    reader, writer = os.pipe()
    for stream in sys.stdout, sys.stderr:
        os.dup2(writer, stream.fileno())

    def interrupted_steps(session, steps):
        os.close(reader)
        signal.raise_signal(signal.SIGINT)
        return run_steps(session, steps)

    run_steps, Session.run_steps = Session.run_steps, interrupted_steps
    sys.exit(main(arguments))
