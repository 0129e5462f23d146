"""Divides among the processes some work that each of them would otherwise do whole.

Results travel through their key-value store. Unlike a collective, that suits threads that read
ahead: it needs no order, and a process makes for itself whatever doesn't come.
"""

from __future__ import annotations

import time
from contextlib import suppress
from typing import Any, Callable

from ipu_lm.core import distributed

_PATIENCE_SECONDS, _POLL_SECONDS = 10.0, 0.005


def divide_work(name: str, parts: int, make: Callable[[int], bytes]) -> list[bytes]:
    """Return `make(0)` to `make(parts - 1)`, with each process computing a share of them.

    Equal `name`s must mean equal results. Each result may have a few megabytes at most.
    """
    store = distributed.shared_store(name)
    rank, count = distributed.rank(), distributed.world_size()
    results: dict[int, bytes] = {}
    if store is not None:
        with suppress(RuntimeError):  # The store has gone, which the run notices by itself.
            for part in range(rank, parts, count):
                results[part] = make(part)
                store.set(f"{part}", results[part])
                store.add(f"{part} seen", 1)
            deadline = time.monotonic() + _PATIENCE_SECONDS
            for part in range(parts):
                if part not in results and _arrives(store, part, deadline):
                    results[part] = store.get(f"{part}")
                    if store.add(f"{part} seen", 1) == count:
                        store.delete_key(f"{part}")
                        store.delete_key(f"{part} seen")
    return [results[part] if part in results else make(part) for part in range(parts)]


def _arrives(store: Any, part: int, deadline: float) -> bool:
    """Wait for another process's part, and return whether it came before the deadline.

    It polls, since a wait in the store would shut every other thread out of it.
    """
    while not store.add(f"{part} seen", 0):
        if time.monotonic() > deadline or not distributed.is_joined():
            return False
        time.sleep(_POLL_SECONDS)
    return True
