"""Transforms that change speed and memory on an IPU, but not results."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Iterator

from ..context import gcg, in_sequence, io_tiles
from ..errors import refusal
from ..graph import Graph


def decompose_sum(graph: Graph) -> Graph:
    return graph


@contextmanager
def merge_exchange() -> Iterator[None]:
    """Let the transfers made inside run together."""
    gcg()
    yield


@contextmanager
def io_tile_exchange(verify_overlap: bool = True) -> Iterator[None]:
    """Run the transfers made inside together, unordered, on the I/O tiles."""
    ops = gcg()._ops
    first = len(ops)
    with io_tiles(), in_sequence(False):
        yield
    added = [op for op in ops[first:] if op.kind != "init"]
    remote = [op for op in added if op.kind.startswith("remote_")]
    for op in remote:
        op.exchange = remote[0].id
    if verify_overlap and len(added) > 1:
        for op in added:
            depends = any(t._producer in added for t in op.inputs)
            if depends or not op.accesses:
                problem = f"{op.kind} cannot be merged with the other transfers of this exchange."
                raise refusal(problem, RuntimeError, op.line)
