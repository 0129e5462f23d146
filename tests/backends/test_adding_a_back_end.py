"""A back end that is only a spec and an executor reaches the flags, the planner and the checks."""

import contextlib

import pytest

import ipu_lm
from ipu_lm import doctor
from ipu_lm.backends.torch.executor import TorchExecutor
from ipu_lm.cli import main
from ipu_lm.program.target import BACKENDS, BackendSpec, MemoryRules, Target
from ipu_lm.testing import assert_same_gradients
from tests.api.models import arrays, classifier


@pytest.fixture
def programs(monkeypatch):
    """Registers `toy`, and collects the programs that it is given."""
    given = []

    def make_executor(graph, program, target, state):
        given.append(program)
        return TorchExecutor(graph, program, Target(), state)

    spec = BackendSpec(
        name="toy",
        device="abacus",
        schedules={"pipelined": ("none",)},
        open_target=lambda settings, _: contextlib.nullcontext(
            Target("toy", 8, 10**9, name="toys")
        ),
        make_executor=make_executor,
        is_at_hand=lambda: True,
        precisions=("float32",),
        memory=MemoryRules(device_overhead=0.5),
        uses_processes=False,
    )
    monkeypatch.setitem(BACKENDS, "toy", spec)
    return given


def test_it_is_a_choice_of_the_flag(programs, capsys):
    with contextlib.suppress(SystemExit):
        main(["squad", "--help"])
    assert "poptorch or toy" in " ".join(capsys.readouterr().out.split())


def test_the_planner_follows_its_spec(programs):
    plan = ipu_lm.plan(classifier(), backend="toy", pipeline_stages=2, global_batch_size=8)
    assert [usage.place for usage in plan.memory] == ["abacus 0", "abacus 1"]
    assert plan.memory[0].kinds["reserved"] > 10**9 / 2
    with pytest.raises(ipu_lm.UserError, match=r"toy doesn't run the phased.*cpu, cuda or popxl"):
        ipu_lm.plan(classifier(), backend="toy", schedule="phased")


def test_it_trains(programs):
    ipu_lm.train(classifier(), arrays(), learning_rate=0.01, backend="toy")
    assert [program.schedule for program in programs] == ["pipelined"]


def test_the_gradient_check_and_the_doctor_try_it(programs):
    assert_same_gradients(classifier(), arrays(), backends=["toy"])
    assert {program.order for program in programs} == {"1f1b", "afab", "zero_bubble"}
    (trial,) = (trial for trial in doctor.trials() if trial.backend == "toy")
    assert trial.error() <= trial.tolerance
    assert len(programs) == 4
