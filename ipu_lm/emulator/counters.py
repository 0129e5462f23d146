"""Counts of the bytes that emulated programs move and hold, and of their matrix arithmetic."""

from __future__ import annotations

import dataclasses
import json
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Callable, Iterator


def _counter(label: str) -> Any:
    return dataclasses.field(default=None, metadata={"label": label})


@dataclasses.dataclass(frozen=True)
class Counters:
    """The cost to one replica of one run of a program. None stands for what cannot be counted."""

    program: str
    bytes_from_streaming_memory: int | None = _counter("Bytes from Streaming Memory")
    bytes_to_streaming_memory: int | None = _counter("Bytes to Streaming Memory")
    bytes_from_host: int | None = _counter("Bytes from the host")
    bytes_to_host: int | None = _counter("Bytes to the host")
    bytes_in_collectives: int | None = _counter("Bytes sent in collectives")
    flops_with_half_partials: int | None = _counter("Matrix FLOPs, float16 partials")
    flops_with_float_partials: int | None = _counter("Matrix FLOPs, float32 partials")
    peak_live_bytes: tuple[int, ...] | None = _counter("Peak bytes of live tensors, by IPU")


_recordings: list[Counter[Counters]] = []


@contextmanager
def recording() -> Iterator[Counter[Counters]]:
    """Yield a tally of how often each program runs inside the block."""
    _recordings.append(Counter())
    try:
        yield _recordings[-1]
    finally:
        _recordings.pop()


def note_run(count: Callable[[], Counters]) -> None:
    """Tell the open recordings of a run. Nothing is counted unless there is one."""
    for runs in _recordings:
        runs[count()] += 1


def describe(runs: Counter[Counters]) -> str:
    """Lay a recording out as text."""
    lines = []
    for counters, times in runs.items():
        lines.append(f"{counters.program}: {times} run(s). Each replica, in each run:")
        for field in dataclasses.fields(counters)[1:]:
            figures = _figures(getattr(counters, field.name))
            lines.append(f"  {field.metadata['label']:36}{figures:>20}")
    return "\n".join(lines) or "No program ran on the emulator."


def _figures(value: int | tuple[int, ...] | None) -> str:
    if value is None:
        return "not counted"
    return "  ".join(f"{number:,}" for number in (value if isinstance(value, tuple) else [value]))


@contextmanager
def recording_to(path: Path) -> Iterator[None]:
    """Record the runs inside the block, and write them as JSON if there were any."""
    with recording() as runs:
        try:
            yield
        finally:
            rows = [{**dataclasses.asdict(each), "runs": times} for each, times in runs.items()]
            if rows:
                path.write_text(json.dumps(rows, indent=2) + "\n")
