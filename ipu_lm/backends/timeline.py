"""What ran when, as a Chrome trace that Perfetto opens."""

from __future__ import annotations

import json
import time
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Iterator

from ipu_lm.core import distributed
from ipu_lm.core.errors import UserError

EVENT_LIMIT = 100_000  # over all processes; about 15 MB


class Timeline:
    """Keeps the first `limit` spans, so that a long run's trace stays small."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.spans: list[dict[str, Any]] = []

    @property
    def full(self) -> bool:
        return len(self.spans) >= self._limit

    @contextmanager
    def span(self, name: str, track: str, **details: Any) -> Iterator[None]:
        # The wall clock, since it is the only one that processes share.
        start = time.time_ns() // 1000
        yield
        if not self.full:
            duration = time.time_ns() // 1000 - start
            span = {"name": name, "track": track, "ts": start, "dur": duration, "args": details}
            self.spans.append(span)


@contextmanager
def recording(path: Path) -> Iterator[Timeline]:
    """Yield a timeline, and write it to `path` afterwards.

    Process 0 writes every process's spans at the end or, after a failure, its own.
    """
    timeline = Timeline(EVENT_LIMIT // distributed.world_size())
    _write(path, [])  # A bad path should fail before the run.
    spans = [timeline.spans]
    try:
        yield timeline
        spans = distributed.gather(timeline.spans)
    finally:
        _write(path, spans)


def _write(path: Path, spans_by_process: list[list[dict[str, Any]]]) -> None:
    if distributed.rank() != 0:
        return
    origin = min((span["ts"] for spans in spans_by_process for span in spans), default=0)
    events = [
        event
        for process, spans in enumerate(spans_by_process)
        for event in _events(process, spans, origin)
    ]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"traceEvents": events}), encoding="utf-8")
    except OSError as error:
        raise UserError(f"cannot write the trace {path}: {error.strerror}") from error


def _events(process: int, spans: list[dict[str, Any]], origin: int) -> Iterator[dict[str, Any]]:
    names = sorted({span["track"] for span in spans})
    # Perfetto takes these for the system's ids, where 0 is special and threads are unique.
    pid = process + 1
    tids = {name: pid * 10_000 + index for index, name in enumerate(names)}
    yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": f"process {process}"}}
    for name, tid in tids.items():
        yield {"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": name}}
    for span in spans:
        place = {"pid": pid, "tid": tids[span["track"]], "ts": span["ts"] - origin}
        yield {"ph": "X", "name": span["name"], **place, "dur": span["dur"], "args": span["args"]}
