"""Ends this process when another has died, even while it is stuck waiting for that one.

Each process holds an idle connection to process 0. The operating system closes it when a process
dies, and its keep-alive probes find a machine that has vanished. Since the kernel answers those, no
amount of work or waiting in a live process can be taken for death.
"""

from __future__ import annotations

import functools
import os
import secrets
import selectors
import socket
import sys
import threading
import time
from contextlib import suppress
from typing import Any, Callable

GRACE_SECONDS = 15.0  # for the main thread to meet the failure itself, and unwind in good order
_DEFERENCE_SECONDS = 10.0  # torch 2.0's torchrun looks at its processes every five
_CONNECT_SECONDS = 60.0
_KEEP_ALIVE = {"TCP_KEEPIDLE": 5, "TCP_KEEPALIVE": 5, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 5}


def lost_contact(index: int) -> str:
    return (
        f"process {index} is stopping because another process has died or cannot be reached: "
        "see that one's output for the cause, then run the same command to resume"
    )


@functools.lru_cache(maxsize=None)
def defer_to_first_process() -> None:
    """Wait, once, before failing, so that a refusal that all processes meet is printed once.

    If the machine's first process fails too, `torchrun` ends this one during the wait.
    """
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("LOCAL_RANK", "0") != "0":
        time.sleep(_DEFERENCE_SECONDS)


class Watchdog:
    """A thread that watches the connections between this process and rank 0."""

    def __init__(self, index: int, count: int) -> None:
        self._index, self._count = index, count
        self._connections: list[socket.socket] = []
        self._stood_down = threading.Event()

    def connect(self, first_machine: str, share: Callable[[Any], Any]) -> None:
        """Connect this process with rank 0, and start the thread that watches the connection.

        `share` gives every process the value that process 0 passes.
        """
        if self._index == 0:
            self._accept_others(first_machine, share)
        else:
            port, password = share(None)
            connection = socket.create_connection((first_machine, port), _CONNECT_SECONDS)
            self._connections.append(connection)
            connection.sendall(password.encode())
        selector = selectors.DefaultSelector()
        for connection in self._connections:
            _keep_alive(connection)
            selector.register(connection, selectors.EVENT_READ)
        threading.Thread(target=self._watch, args=(selector,), daemon=True).start()

    def close(self) -> None:
        self._stood_down.set()
        self._hang_up()
        for connection in self._connections:
            connection.close()

    def _accept_others(self, first_machine: str, share: Callable[[Any], Any]) -> None:
        family = socket.getaddrinfo(first_machine, None)[0][0]
        interface = first_machine if first_machine in ("127.0.0.1", "localhost") else ""
        password = secrets.token_hex(8)
        with socket.create_server((interface, 0), family=family, backlog=self._count) as server:
            server.settimeout(_CONNECT_SECONDS)
            share([server.getsockname()[1], password])
            while len(self._connections) < self._count - 1:
                connection, _ = server.accept()
                if _says(connection, password.encode()):
                    self._connections.append(connection)
                else:
                    connection.close()

    def _watch(self, selector: selectors.BaseSelector) -> None:
        # Nothing is ever sent, so a connection is readable only once it has ended.
        with selector:
            while not self._stood_down.is_set() and not selector.select(timeout=1):
                pass
        self._hang_up()  # which is how process 0 tells the rest
        if not self._stood_down.wait(GRACE_SECONDS):
            print(f"error: {lost_contact(self._index)}", file=sys.stderr, flush=True)
            os._exit(1)

    def _hang_up(self) -> None:
        for connection in self._connections:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


def _says(connection: socket.socket, password: bytes) -> bool:
    connection.settimeout(_CONNECT_SECONDS / 4)
    with suppress(OSError), connection.makefile("rb") as reader:
        return reader.read(len(password)) == password
    return False


def _keep_alive(connection: socket.socket) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEP_ALIVE.items():
        if hasattr(socket, name):  # The names differ between systems.
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
