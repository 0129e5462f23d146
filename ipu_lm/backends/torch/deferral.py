"""Lets a layer put off its weight's gradient, which nothing else in the backward pass waits for."""

from __future__ import annotations

from contextlib import contextmanager
from contextvars import ContextVar
from typing import Callable, Iterator

Job = Callable[[], object]

_jobs: ContextVar[list[Job] | None] = ContextVar("deferred_jobs", default=None)


def weight_gradient_runner() -> Callable[[Job], object]:
    """What a backward pass hands the job of adding a weight's gradient to: it runs now, or later.

    Ask for it in the forward pass, since a GPU's backward pass has a thread of its own. Nothing
    may overwrite the tensors that the job reads.
    """
    jobs = _jobs.get()
    return (lambda job: job()) if jobs is None else jobs.append


@contextmanager
def deferring(jobs: list[Job]) -> Iterator[None]:
    """The backward pass of what runs inside leaves its weights' products in `jobs`."""
    token = _jobs.set(jobs)
    try:
        yield
    finally:
        _jobs.reset(token)
