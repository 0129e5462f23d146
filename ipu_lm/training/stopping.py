"""Ending a run early, at a point from which it can resume."""

from __future__ import annotations

import os
import signal
import threading
import time
from contextlib import suppress
from typing import Any

# Under torch 2.0's torchrun, one Ctrl-C arrives twice: from the terminal, and passed on.
_ECHO_SECONDS = 1.0


class StopSignals:
    """Inside `with`, Ctrl-C, SIGTERM and SIGHUP are only noted, until a second Ctrl-C."""

    def __init__(self, outcome: str = "with a checkpoint") -> None:
        self._message = f"\nStopping after this update, {outcome}. Ctrl-C stops at once.\n"
        self.received: int | None = None
        self._echo_until = 0.0
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> StopSignals:
        if threading.current_thread() is threading.main_thread():
            numbers = [signal.SIGINT, signal.SIGTERM]
            # A closed terminal, unless the run is under nohup.
            if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
                numbers.append(signal.SIGHUP)
            self._handlers = {number: signal.signal(number, self._note) for number in numbers}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: object) -> None:
        if time.monotonic() < self._echo_until:
            return
        if self.received and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = number
        if "TORCHELASTIC_RUN_ID" in os.environ:
            self._echo_until = time.monotonic() + _ECHO_SECONDS
        # Not through the logger, which the signal may have interrupted.
        with suppress(OSError):
            os.write(2, self._message.encode())


class Deadline:
    def __init__(self, hours: float | None) -> None:
        self._end = time.monotonic() + (hours * 3600 if hours else float("inf"))

    def is_within(self, seconds: float) -> bool:
        return time.monotonic() + seconds >= self._end
