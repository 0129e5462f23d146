"""What PopTorch cannot do is one line that names the cause."""

import dataclasses
import inspect

import pytest
import torch
from torch import nn

from graphs import Graph, Stream
from ipu_lm.core.errors import UserError
from ipu_lm.emulator import machine, poptorch
from ipu_lm.program.target import IpuOptions
from tests.backends.poptorch.targets import FLOAT16, FLOAT32
from tests.support import make_session, random_steps, small_graph


def test_a_varying_rate_within_a_call_names_popxl():
    graph = small_graph()
    with make_session(graph, FLOAT32, device_iterations=2) as session:
        with pytest.raises(UserError, match=r"rate varies.*popxl"):
            session.run_steps(random_steps(graph))
        assert session.state().step == 0


def test_a_short_call_is_refused_and_loses_nothing():
    graph = small_graph()
    with make_session(graph, FLOAT32, device_iterations=2) as session:
        with pytest.raises(UserError, match=r"exactly 2 updates a call.*--steps 4"):
            session.run_steps(random_steps(graph, rates=[0.01] * 3))
        assert session.state().step == 2


def test_a_loss_that_is_not_finite_stops_the_run():
    graph = small_graph()
    steps = random_steps(graph)
    steps[1]["label_weights"][0, 0] = float("nan")
    with make_session(graph, FLOAT32) as session:
        with pytest.raises(UserError, match=r"loss of update 2 .* last checkpoint stands"):
            session.run_steps(steps)
        with pytest.raises(UserError, match="loss of update 2"):
            session.run(steps[2])
    with pytest.raises(UserError, match="loss of update 2"):
        session.state()
    session.close()


def test_an_overflow_under_a_finite_loss_never_reaches_a_checkpoint():
    graph = small_graph()
    with make_session(graph, FLOAT16, loss_scaling=1e9) as session:
        session.run(random_steps(graph)[0])
        with pytest.raises(UserError, match=r"after update 1 is not finite.*--loss_scaling"):
            session.state()


class Stage(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, values):
        return self.function(values)


def unsupported(values):
    return values.lgamma()


def branching(values):
    return values if values.sum() > 0 else -values


def line_of(function):
    return f"{__file__}:{inspect.getsourcelines(function)[1] + 1}"


def refusal_of(function):
    stream = Stream((3, 3), torch.float32)
    stages = {"first": Stage(torch.relu), "odd": Stage(function), "head": Stage(lambda x: {"y": x})}
    with pytest.raises(UserError) as caught:
        make_session(Graph(stages, {"values": stream}, {"y": stream}), FLOAT32, optimizer=None)
    return str(caught.value)


@pytest.mark.parametrize("function, cause", [(unsupported, "lgamma"), (branching, "branches")])
def test_a_stage_that_cannot_compile_is_named_with_its_line(function, cause):
    place, _, reason = refusal_of(function).partition(": ")
    assert place == f"odd (Stage) at {line_of(function)}"
    assert cause in reason and "\n" not in reason


def test_an_operator_that_the_sdk_refuses_after_tracing_is_traced_back(monkeypatch):
    def compile_late(self, *inputs):
        raise poptorch.Error("Unsupported ops found in compiled model:\n[aten::lgamma]")

    monkeypatch.setattr(poptorch.PoplarExecutor, "compile", compile_late)
    message = refusal_of(unsupported)
    assert message.startswith(f"odd (Stage) at {line_of(unsupported)}: ")
    assert "Unsupported ops found" in message and "\n" not in message


def test_poprun_is_refused(monkeypatch):
    monkeypatch.setenv("POPDIST_NUM_TOTAL_REPLICAS", "2")
    with pytest.raises(UserError, match=r"without poprun.*popxl"):
        make_session(small_graph(), FLOAT32)


def test_a_cache_folder_that_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()
    target = dataclasses.replace(FLOAT32, ipu=IpuOptions(cache_dir=str(tmp_path / "file/cache")))
    with pytest.raises(UserError, match="--executable_cache_dir"):
        make_session(small_graph(), target)


def test_compiling_needs_no_ipu(monkeypatch):
    monkeypatch.setattr(machine, "_ipus", 0)
    session = make_session(small_graph(), FLOAT32)
    with pytest.raises(UserError, match="cannot take its IPUs"), session:
        pass
