"""A stand-in for `poprun`: starts a program once for each instance, and passes their messages."""

from __future__ import annotations

import functools
import os
import pickle
import signal
import subprocess
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, Sequence

from . import popdist
from .location import caller_line
from .unsupported import not_emulated

_CHANNEL = "IPU_LM_EMULATED_POPRUN_FD"
_SECONDS_TO_EXPLAIN = 10  # How long the others may take to report that an instance has gone.


def run_instances(command: Sequence[str], instances: int, replicas: int) -> int:
    """Run a command as each instance, and return the first exit status that is not 0."""
    with ExitStack() as cleanup:
        processes: dict[Connection, subprocess.Popen[bytes]] = {}
        for index in range(instances):
            ours, theirs = Pipe()
            environment = {
                **os.environ,
                "POPDIST_NUM_TOTAL_REPLICAS": str(replicas),
                "POPDIST_NUM_LOCAL_REPLICAS": str(replicas // instances),
                "POPDIST_REPLICA_INDEX_OFFSET": str(index * replicas // instances),
                _CHANNEL: str(theirs.fileno()),
            }
            with theirs:
                # In its own session, so that Ctrl-C reaches it once, through this process.
                processes[ours] = subprocess.Popen(
                    command, env=environment, pass_fds=[theirs.fileno()], start_new_session=True
                )
            cleanup.callback(processes[ours].wait)
            cleanup.callback(processes[ours].kill)

        def forward(number: int, frame: object) -> None:
            for process in processes.values():
                process.send_signal(number)

        for number in (signal.SIGINT, signal.SIGTERM):
            cleanup.callback(signal.signal, number, signal.signal(number, forward))
        status = processes[_relay(list(processes))].wait()
        for process in processes.values():
            with suppress(subprocess.TimeoutExpired):
                ended = process.wait(_SECONDS_TO_EXPLAIN if status else None)
                status = status or ended
        return status if status >= 0 else 128 - status


def _relay(channels: list[Connection]) -> Connection:
    """Send each round of messages to everyone, until an instance ends. Return its channel."""
    messages: dict[Any, bytes] = {}
    try:
        while True:
            channel: Any
            for channel in wait(channels):
                messages[channel] = channel.recv_bytes()
            if len(messages) == len(channels):
                everything = [messages.pop(each) for each in channels]
                for channel in channels:
                    channel.send(everything)
    except (EOFError, ConnectionError):
        return channel
    finally:
        for each in channels:
            each.close()


def check_started() -> None:
    if _CHANNEL not in os.environ:
        raise not_emulated("Running several PopDist instances without --num-instances")


@functools.lru_cache(None)
def _channel() -> Connection:
    check_started()
    # A duplicate, so that the launcher sees the channel close only when this process ends.
    return Connection(os.dup(int(os.environ[_CHANNEL])))


def all_gather(purpose: str, value: Any) -> list[Any]:
    """Return every instance's value, once all have come here for the same purpose."""
    if popdist.getNumInstances() == 1:
        return [value]
    try:
        _channel().send((purpose, value))
        purposes, values = zip(*map(pickle.loads, _channel().recv()))
    except (EOFError, ConnectionError):
        raise _would_hang(f"Another instance ended without reaching {purpose}") from None
    if len(set(purposes)) > 1:
        raise _would_hang(f"The instances wait for different things ({'; '.join(purposes)})")
    return list(values)


def _would_hang(problem: str) -> Exception:
    return RuntimeError(f"{problem}, so a real run would hang or abort. (at {caller_line()})")
