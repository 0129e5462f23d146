"""Lets threads, and processes forked from them, share torch's global random generator."""

from __future__ import annotations

import os
import threading
from contextlib import contextmanager
from typing import Callable, Iterator, Sequence

import torch

_generator_lock = threading.RLock()
_has_computed = False


@contextmanager
def borrowed_generator(gpus: Sequence[int] = ()) -> Iterator[None]:
    """A block that may seed torch's generator, and leaves it as it was. Threads take turns.

    Otherwise one would reseed it in the middle of another's stage, whose recomputation would then
    draw other dropout masks than its forward pass did.
    """
    global _has_computed
    _has_computed = True
    with _generator_lock, torch.random.fork_rng(devices=list(gpus)):
        yield


def after_fork(action: Callable[[], None]) -> None:
    """Run `action` in each forked child, which inherits locks but not the threads holding them."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)


def _start_afresh() -> None:
    global _generator_lock
    _generator_lock = threading.RLock()
    if _has_computed:
        torch.set_num_threads(1)  # OpenMP would wait for ever for the parent's threads.


after_fork(_start_afresh)
