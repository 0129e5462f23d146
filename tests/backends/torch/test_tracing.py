"""A session's timeline, in Chrome's trace format."""

import json
from collections import Counter

import pytest

from ipu_lm.backends import timeline
from ipu_lm.core.errors import UserError
from tests import support


def traced(path, rows, **execution):
    """The spans on each track."""
    graph = support.small_graph()
    session = support.make_session(graph, rows=8, **execution)
    with session, session.trace_to(path):
        session.run_steps(support.random_steps(graph, rows))
    events = json.loads(path.read_text())["traceEvents"]
    names = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    spans = [event for event in events if event["ph"] == "X"]
    return {name: [span for span in spans if span["tid"] == tid] for tid, name in names.items()}


def test_each_instruction_is_on_its_devices_track(tmp_path):
    tracks = traced(tmp_path / "new" / "trace.json", [8], layers_per_ipu=(2, 1), data_parallel=2)
    (call,) = tracks.pop("host")
    assert sorted(tracks) == [f"replica {r}, device {d}" for r in (0, 1) for d in (0, 1)]
    for name, spans in tracks.items():
        block = "embeddings..layer1" if name.endswith("0") else "layer2..head"
        counts = Counter(span["name"] for span in spans)
        assert [counts[f"{kind} {block}"] for kind in ("Forward", "Backward", "Send")] == [2] * 3
        edges = [edge for span in spans for edge in (span["ts"], span["ts"] + span["dur"])]
        edges = [call["ts"], *edges, call["ts"] + call["dur"]]
        assert edges == sorted(edges)


def test_a_long_run_keeps_only_its_start(tmp_path, monkeypatch):
    monkeypatch.setattr(timeline, "EVENT_LIMIT", 5)
    (spans,) = traced(tmp_path / "trace.json", [8, 8]).values()
    assert [span["args"]["step"] for span in spans] == [1] * 5


def test_a_failed_run_leaves_its_trace(tmp_path):
    graph, path = support.small_graph(), tmp_path / "trace.json"
    session = support.make_session(graph)
    with pytest.raises(KeyboardInterrupt), session, session.trace_to(path):
        session.run(support.random_steps(graph)[0])
        raise KeyboardInterrupt
    assert "Clip" in {event["name"] for event in json.loads(path.read_text())["traceEvents"]}


def test_an_unwritable_path_fails_before_the_run(tmp_path):
    session = support.make_session(support.small_graph())
    with pytest.raises(UserError, match="cannot write the trace"), session.trace_to(tmp_path):
        pytest.fail("the run began")
