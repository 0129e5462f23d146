"""A time limit for network calls that must not hold up a run."""

from __future__ import annotations

import queue
import threading
from typing import Any, Callable


def call_with_timeout(seconds: float, function: Callable[[], Any]) -> Any:
    """What `function` returns or raises, or else a TimeoutError. Nothing is raised here.

    A request's own timeout covers neither name lookup nor retries. A late call is left running.
    """
    results: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def call() -> None:
        try:
            results.put(function())
        except Exception as error:
            results.put(error)

    threading.Thread(target=call, daemon=True).start()
    try:
        return results.get(timeout=seconds)
    except queue.Empty:
        return TimeoutError(f"no answer in {seconds:g} seconds")
