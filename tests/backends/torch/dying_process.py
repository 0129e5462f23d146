"""One of three pipeline stages. The middle one freezes for a while, and later dies in a step."""

import os
import signal
import subprocess
import sys
import time

from ipu_lm.core import distributed, watchdog
from ipu_lm.core.errors import UserError
from ipu_lm.program.target import Target
from tests import support


def freeze(seconds):
    """Stop every thread, as a long call that holds the interpreter's lock would."""
    wake = subprocess.Popen(["sh", "-c", f"sleep {seconds}; kill -CONT {os.getpid()}"])
    os.kill(os.getpid(), signal.SIGSTOP)
    wake.wait()


def main():
    watchdog.GRACE_SECONDS = 2
    watchdog._KEEP_ALIVE = dict.fromkeys(watchdog._KEEP_ALIVE, 1)
    index, graph, dying = distributed.rank(), support.small_graph(), []
    step = support.random_steps(graph)[0]
    graph.layer1.register_forward_hook(
        lambda *_: os.kill(os.getpid(), signal.SIGKILL) if dying else None
    )
    with distributed.join_processes("cpu"):
        session = support.make_session(graph, Target(devices=3), layers_per_ipu=1)
        with session:
            if index == 1:
                freeze(seconds=4.5)
            session.run(step)
            print("outlasted the freeze", flush=True)
            distributed.barrier()
            dying.append(True)
            if index == 2:
                time.sleep(600)  # Like a wait inside NCCL, this never sees the death by itself.
            session.run(step)


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(f"raised: {error}")
