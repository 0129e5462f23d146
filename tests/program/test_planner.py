"""How settings resolve, and which are refused."""

import itertools

import pytest
import torch
from torch import nn

from graphs import Graph, Stream
from ipu_lm.core.errors import UserError
from ipu_lm.program.planner import check_rates
from ipu_lm.program.target import IpuOptions, Target
from tests.program.planning import ipus, layer_counts, planned
from tests.support import CPU, small_graph, tied_graph

FIVE = small_graph(layers=5)
POPXL, POPTORCH = ipus("popxl", 16), ipus("poptorch", 16)


def sizes(program):
    return [len(block.stages) for block in program.blocks]


@pytest.mark.parametrize(
    ("target", "settings", "expected", "offload"),
    [
        (CPU, {}, [7], "none"),
        (CPU, {"layers_per_phase": 2}, [1, 2, 2, 1, 1], "none"),
        (CPU, {"layers_per_phase": (4, 1)}, [1, 4, 1, 1], "none"),
        (CPU, {"layers_per_phase": 5}, [7], "none"),
        (CPU, {"layers_per_phase": 99}, [7], "none"),
        (CPU, {"offload": "disk"}, [1] * 7, "disk"),
        (POPXL, {}, [1] * 7, "ram"),
        (POPXL, {"layers_per_phase": 5}, [7], "ram"),
    ],
)
def test_phases(target, settings, expected, offload):
    program = planned(FIVE, target, **settings)
    assert (program.schedule, sizes(program), program.offload) == ("phased", expected, offload)


@pytest.mark.parametrize(
    ("split", "expected"),
    [(2, [3, 2, 2]), (3, [4, 3]), (5, [7]), (9, [7]), ((0, 5, 0), [1, 5, 1]), ((1, 4), [2, 5])],
)
def test_pipeline_splits(split, expected):
    program = planned(FIVE, layers_per_ipu=split)
    assert (program.schedule, sizes(program)) == ("pipelined", expected)


@pytest.mark.parametrize(
    ("target", "choice", "expected"),
    [
        (CPU, {"schedule": "phased"}, (1, 1, 1, 1, 1)),
        (CPU, {"schedule": "pipelined"}, (3, 2)),
        (POPXL, {}, (1, 1, 1, 1, 1)),
        (POPTORCH, {}, (3, 2)),
    ],
)
def test_the_schedule_or_the_back_end_picks_between_two_splits(target, choice, expected):
    program = planned(FIVE, target, layers_per_phase=1, layers_per_ipu=3, **choice)
    assert layer_counts(program) == expected


@pytest.mark.parametrize(
    ("target", "rows", "settings", "devices", "replicas", "micro_batches"),
    [
        (CPU, 55, {}, 1, 1, 14),
        (CPU, 55, {"data_parallel": 3}, 1, 3, 5),
        (CPU, 55, {"schedule": "pipelined"}, 2, 1, 14),
        (Target(devices=6), 1, {}, 1, 6, 1),
        (Target(devices=6), 55, {"schedule": "pipelined"}, 6, 1, 14),
        (Target(devices=8), 55, {"schedule": "pipelined"}, 4, 2, 7),
        (Target(devices=6), 55, {"schedule": "pipelined", "data_parallel": 2}, 3, 2, 7),
        (Target(devices=6), 55, {"layers_per_ipu": 3}, 2, 3, 5),
        (POPXL, 55, {}, 1, 16, 1),
        (POPXL, 500, {}, 1, 16, 8),
        (POPXL, 8, {}, 1, 2, 1),
        (POPXL, 1, {}, 1, 1, 1),
        (ipus("popxl", 6), 55, {}, 1, 4, 4),
        (POPTORCH, 500, {"layers_per_ipu": 2}, 3, 4, 32),
        (CPU, 55, {"pipeline_stages": 3}, 3, 1, 14),
        (CPU, 55, {"pipeline_stages": 3, "layers_per_ipu": 2}, 3, 1, 14),
        (Target(devices=6), 55, {"pipeline_stages": 2}, 2, 3, 5),
        (POPTORCH, 500, {"pipeline_stages": 4}, 4, 4, 32),
        (POPTORCH, 500, {"available_memory_proportion": (1,) * 4}, 4, 4, 32),
        (POPTORCH, 20, {"layers_per_ipu": 2}, 3, 1, 5),
    ],
)
def test_devices_and_replicas(target, rows, settings, devices, replicas, micro_batches):
    program = planned(FIVE, target, rows=rows, **settings)
    found = len(program.devices), program.batch.replicas, program.batch.micro_batches
    assert found == (devices, replicas, micro_batches)


@pytest.mark.parametrize(
    ("target", "settings", "message"),
    [
        (CPU, {"layers_per_ipu": (2, 2)}, "places 4 layers.*has 5.*such as 3 2"),
        (CPU, {"layers_per_phase": (4, 4)}, "places 8 layers"),
        (CPU, {"layers_per_phase": (5, 0)}, "empty phase"),
        (CPU, {"layers_per_ipu": 0}, "use 1 to 5"),
        (CPU, {"layers_per_ipu": (2, 0, 3)}, "device 1 with nothing"),
        (CPU, {"layers_per_ipu": 1, "layers_per_phase": 1}, "choose with --schedule"),
        (CPU, {"layers_per_ipu": 1, "schedule": "phased"}, "use --layers_per_phase"),
        (CPU, {"layers_per_phase": 1, "schedule": "pipelined"}, "use --layers_per_ipu"),
        (CPU, {"layers_per_ipu": 1, "offload": "disk"}, "use --schedule phased"),
        (Target(devices=4), {"layers_per_ipu": 2}, "3 pipeline stages.*4 processes.*1, 2, 4"),
        (Target(devices=4), {"data_parallel": 2}, "use --data_parallel 4"),
        (Target(devices=4), {"schedule": "pipelined", "data_parallel": 3}, "use 1, 2, 4"),
        (CPU, {"pipeline_stages": 2, "schedule": "phased"}, "--pipeline_stages splits the pipe"),
        (CPU, {"pipeline_stages": 2, "layers_per_phase": 1}, "--pipeline_stages are both set"),
        (CPU, {"pipeline_stages": 2, "layers_per_ipu": 2}, "is 2, but --layers_per_ipu 2 2 1"),
        (CPU, {"pipeline_stages": 8}, "--pipeline_stages 8 is more devices.*7 stages"),
        (Target(devices=4), {"pipeline_stages": 3}, "--pipeline_stages makes 3.*4 processes"),
        (ipus("poptorch", 4), {"pipeline_stages": 5}, "--pipeline_stages needs 5 IPUs"),
        (POPTORCH, {"pipeline_stages": 4, "available_memory_proportion": (1, 1)}, "2 values.*4"),
        (POPXL, {"pipeline_stages": 2}, "use --backend poptorch"),
        (POPXL, {"layers_per_ipu": 1}, "use --backend poptorch"),
        (POPXL, {"schedule": "pipelined"}, "use --backend poptorch"),
        (POPTORCH, {"layers_per_phase": 1}, "use --backend popxl"),
        (POPXL, {"data_parallel": 17}, "at most 16"),
        (POPTORCH, {"layers_per_ipu": 3, "data_parallel": 16}, "needs 32 IPUs.*at most 8"),
        (ipus("poptorch", 4), {"layers_per_ipu": 1}, "needs 5 IPUs.*at most 4"),
        *(
            (ipus("popxl", 4, ipu=IpuOptions(io_tiles=tiles)), {}, f"32 to 1470, not {tiles}")
            for tiles in (8, 33, 1472)
        ),
        (POPXL, {"offload": "disk"}, "no offload to disk.*--backend cpu"),
        (POPXL, {"dynamic_loss_scaling": True}, "no dynamic loss scaling.*--backend cpu"),
        (ipus("poptorch", 4, "bfloat16"), {}, "no bfloat16.*--backend cpu"),
        (POPTORCH, {"pipeline_order": "afab"}, "no afab order.*--backend cpu"),
        (POPTORCH, {"pipeline_order": "interleaved"}, "orders a pipeline's work itself.*cpu"),
        (POPTORCH, {"pipeline_order": "zero_bubble"}, "orders a pipeline's work itself.*cpu"),
        (CPU, {"pipeline_order": "interleaved", "pipeline_stages": 4}, "need 8 stages"),
        (CPU, {"pipeline_order": "interleaved", "layers_per_ipu": 1}, "device 1 too little"),
        (POPTORCH, {"layers_per_ipu": 2, "available_memory_proportion": (1, 1)}, "2 values.*3"),
        (POPTORCH, {"available_memory_proportion": (1,) * 8}, "give one value"),
    ],
)
def test_refusals(target, settings, message):
    with pytest.raises(UserError, match=message) as refusal:
        planned(FIVE, target, **settings)
    assert "\n" not in str(refusal.value)


def test_a_resumed_run_counts_poptorchs_calls_from_the_checkpoint():
    program = planned(FIVE, POPTORCH, device_iterations=4)
    check_rates(POPTORCH, program, range(3, 11), lambda step: 0.1)
    with pytest.raises(UserError, match="--steps 15"):
        check_rates(POPTORCH, program, range(3, 12), lambda step: 0.1)


def test_shared_layers_cannot_span_ipus_on_poptorch():
    graph = tied_graph(layers=4, share_layers=True)
    with pytest.raises(UserError, match=r"spreads layer0\..*--backend popxl"):
        planned(graph, POPTORCH, layers_per_ipu=2)
    assert layer_counts(planned(graph, POPTORCH, layers_per_ipu=(0, 4))) == (0, 4)
    assert max(layer_counts(planned(graph, POPTORCH, data_parallel=1, rows=400))) == 4
    assert layer_counts(planned(graph, CPU, layers_per_ipu=2)) == (2, 2)


def test_a_returning_head_cannot_be_all_that_the_last_ipu_has():
    with pytest.raises(UserError, match="device 1 with nothing"):
        planned(tied_graph(), POPTORCH, layers_per_ipu=(3, 0))


class Wide(nn.Module):
    """Its cost is proportional to `width`."""

    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(4, 64 * width), nn.Linear(64 * width, 4)

    def forward(self, values):
        return self.down(self.up(values))


def chain(widths):
    stages = {f"stage{index}": Wide(width) for index, width in enumerate(widths)}
    return Graph(stages, {"values": Stream((4,), torch.float32)}, {})


@pytest.mark.parametrize("seed", range(5))
def test_auto_finds_the_best_balance_counting_the_first_and_last_stage(seed):
    widths = torch.randint(1, 20, (8,), generator=torch.Generator().manual_seed(seed)).tolist()
    program = planned(chain(widths), Target(devices=3), schedule="pipelined")
    busiest = max(sum(widths[stage] for stage in block.stages) for block in program.blocks)
    assert busiest == min(
        max(sum(widths[:first]), sum(widths[first:second]), sum(widths[second:]))
        for first, second in itertools.combinations(range(1, 8), 2)
    )


@pytest.mark.parametrize("stages", [1, 2, 3])
@pytest.mark.parametrize(
    ("target", "settings"),
    [
        (CPU, {}),
        (CPU, {"schedule": "pipelined"}),
        (CPU, {"layers_per_ipu": 1}),
        (CPU, {"layers_per_phase": 1}),
        (POPXL, {}),
        (POPTORCH, {}),
    ],
)
def test_the_shortest_graphs_are_planned(stages, target, settings):
    assert sum(sizes(planned(chain([1] * stages), target, **settings))) == stages
