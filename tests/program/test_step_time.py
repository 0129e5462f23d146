"""A plan's step time, against figures worked out by hand. Benchmarks compare it with a clock."""

import dataclasses
import re

import pytest

import ipu_lm
from ipu_lm.program.replay import PassTimes
from ipu_lm.program.step_time import Speeds, estimate_step
from ipu_lm.program.target import Link, Target
from tests.api.models import classifier
from tests.program.planning import BASE, described, ipus, squad_graph
from tests.program.test_plan import drawn_text, equal_stages
from tests.support import small_graph, tied_graph

GRAPH = equal_stages(*"abcd")  # Each has 20 parameters, and hands on 16 bytes a row.
SPEEDS = Speeds("", work=1, update=10, store=100, stages=[PassTimes(1, 1, 2, 1)] * 4)


def step_time(target, rows, graph=GRAPH, speeds=SPEEDS, **execution):
    plan = described(graph, target, rows=rows, micro_batch_size=1, **execution)
    return estimate_step(plan.program, plan._costs, target, speeds)


@pytest.mark.parametrize("rows", [4, 1000])
@pytest.mark.parametrize(
    ("order", "waiting"), [("1f1b", 6), ("interleaved", 3), ("zero_bubble", 2)]
)
def test_a_pipeline_waits_for_its_bubble(order, waiting, rows):
    time = step_time(Target(devices=2), rows, layers_per_ipu=1, pipeline_order=order)
    assert time == pytest.approx((6 * rows, waiting, 0, 0, 40 / 10))


def test_a_micro_batch_crosses_the_link_twice():
    time = step_time(Target(devices=2, link=Link(16, latency=0.5)), 1, layers_per_ipu=1)
    assert time.transfers == pytest.approx(2 * 1.5)


def test_replicas_halve_the_work_and_exchange_half_of_the_gradients_and_weights():
    time = step_time(Target(devices=2, link=Link(32)), 4)
    assert time == pytest.approx((2 * 12, 0, 0, 2 * 40 * 4 / 32, 40 / 10))


def test_a_tied_weight_is_summed_between_devices():
    speeds = dataclasses.replace(SPEEDS, stages=None)
    time = step_time(Target(devices=2, link=Link(4)), 4, tied_graph(), speeds, pipeline_stages=2)
    assert time.collectives == pytest.approx(37 * 12)


def test_a_lone_process_does_every_devices_work():
    time = step_time(Target(), 4, layers_per_ipu=1, data_parallel=2)
    assert time == pytest.approx((4 * 12, 0, 0, 0, 80 / 10))


def test_phases_recompute_and_their_state_travels():
    time = step_time(Target(), 2, offload="disk")
    assert time.computing == pytest.approx(2 * (3 * 4 + 3))
    # Weights go to 7 passes; gradients are stored; the update reads four tensors and writes three.
    parameters, boundaries = 20 * (7 + 4 + 4 * 7), 2 * 4 * (5 + 5 + 4)
    assert time.transfers == pytest.approx(4 * (parameters + boundaries) / 100)


def test_ipus_compute_at_their_published_rates():
    flops = 3 * 12 * 384 * (24 * 768**2 + 4 * 384 * 768)  # a row's products, there and back
    for system, precision, rate in ("pod4", "float16", 250e12), ("bow-pod4", "float32", 87.5e12):
        chosen = {"backend": "popxl", "target": system, "precision": precision}
        plan = ipu_lm.plan("squad", config="base", micro_batch_size=1, rows_per_step=4, **chosen)
        time, _ = plan._own_time
        assert time.computing == pytest.approx(flops * 4 / 3 / rate, rel=0.1)
        assert "an estimate from the" in str(plan) and "published peak rates" in str(plan)
    slow = ipu_lm.plan(
        "squad",
        config="base",
        micro_batch_size=1,
        rows_per_step=4,
        streaming_bandwidth=10,
        **chosen,
    )
    assert slow._own_time[0].transfers == pytest.approx(2 * time.transfers)


def test_a_frozen_layer_takes_no_product_for_its_weights_gradient():
    speeds, frozen = Speeds("", work=1, update=10, store=100), equal_stages(*"abcd")
    frozen.stages[2].requires_grad_(False)
    whole, less = (step_time(Target("cpu"), 1, graph, speeds) for graph in (GRAPH, frozen))
    assert whole.computing - less.computing == 2 * 4 * 4


def compared(plan):
    """The flags in each row of the table of times."""
    return re.findall(r"^(--\S+(?: \S+)*)  +\d+ x \d+ ", str(plan), re.M)


def test_only_schedules_that_fit_are_compared():
    graph = squad_graph(BASE)
    flags = compared(described(graph, ipus("popxl", 4), rows=64))
    assert sorted(each.split()[:2] for each in flags) == [
        ["--backend", "poptorch"],
        ["--layers_per_phase", "1"],
    ]
    too_small = described(graph, ipus("poptorch", 1), rows=64)
    assert too_small.problem and too_small.step_seconds is None
    assert compared(too_small) == ["--backend popxl --layers_per_phase 1"]


def test_a_cpu_times_the_stages_and_lists_flags_that_give_each_schedule():
    plan = described(small_graph(layers=4))
    assert "from timing each distinct stage" in str(plan) and plan.step_seconds > 0
    pipelines = [f"--pipeline_order {order}" for order in ("1f1b", "interleaved", "zero_bubble")]
    expected = [*(f"--layers_per_ipu 2 {order}" for order in pipelines), "--layers_per_phase 4"]
    assert sorted(compared(plan)) == expected
    assert ipu_lm.plan(classifier(), backend="cpu").step_seconds > 0


def test_the_picture_gives_the_idle_share_of_what_it_shows(tmp_path):
    plan = described(GRAPH, rows=400, layers_per_ipu=(0, 1, 1, 0), pipeline_order="zero_bubble")
    text = drawn_text(plan, tmp_path)
    assert f"{1 / 13:.1%} is idle as drawn, and {1 / 101:.1%} of the whole step" in text
    assert "weights' gradients" in text
