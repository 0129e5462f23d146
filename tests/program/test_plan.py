import pytest
import torch
from torch import nn

from graphs import Graph, Stream
from ipu_lm.core.errors import UserError
from ipu_lm.program.target import Target
from tests.program.planning import LARGE, described, ipus, squad_graph
from tests.support import small_graph, tied_graph


class Square(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, values):
        return self.linear(values)


def equal_stages(*names):
    return Graph({name: Square() for name in names}, {"values": Stream((4,), torch.float32)}, {})


def drawn_text(plan, folder):
    import matplotlib

    with matplotlib.rc_context({"svg.fonttype": "none"}):
        plan.draw(folder / "timeline.svg")
    return (folder / "timeline.svg").read_text(encoding="utf-8")


@pytest.mark.parametrize("order", ["1f1b", "afab"])
@pytest.mark.parametrize("micro_batches", [1, 5, 32])
def test_the_idle_share_of_equal_stages_is_the_known_bubble(order, micro_batches):
    split = {"layers_per_ipu": (0, 1, 1, 0), "pipeline_order": order}
    plan = described(equal_stages(*"abcd"), rows=4 * micro_batches, **split)
    assert plan.idle_share == pytest.approx(3 / (micro_batches + 3))


def test_an_uneven_pipeline_waits_for_its_slowest_device():
    plan = described(equal_stages(*"abcd"), rows=4000, layers_per_ipu=(2, 0))
    assert plan.idle_share == pytest.approx(1 / 3, abs=0.002)


def test_a_pipelined_plan_has_placement_batch_memory_and_idle_share():
    settings = {"layers_per_ipu": (3, 7, 7, 7), "micro_batch_size": 2}
    text = str(described(squad_graph(LARGE), ipus("poptorch", 16), rows=512, **settings))
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert "Batch 512 rows a step = 4 replicas x 64 micro-batches x 2 rows" in lines
    assert "IPU 1 layer3..layer9 88,173,568 29.2%" in lines
    assert "Peak memory (an estimate)" in lines
    # 88,173,568 parameters in float16, with float32 gradients.
    assert any(line.startswith("IPU 1 176 MB 353 MB") and line.endswith("941 MB") for line in lines)
    assert any(line.startswith("Idle") for line in lines)
    assert "optimiser state off chip" in text
    assert lines[-1] == "Fits, by this estimate."


def test_like_phases_share_a_line():
    assert "phases 1-3, each  layer0 to layer2" in str(described(small_graph(), ipus("popxl", 4)))


def test_a_plan_that_does_not_fit_is_shown_with_its_remedy():
    plan = described(small_graph(), Target(memory=150_000), layers_per_phase=3)
    assert "it would fit with --layers_per_phase" in plan.problem
    assert "too much" in str(plan)
    assert str(plan).endswith(f"Does not fit: {plan.problem}")


@pytest.mark.parametrize("backend", ["popxl", "poptorch"])
def test_a_long_step_is_drawn_shortened(backend, tmp_path):
    split = {"layers_per_phase": 1, "layers_per_ipu": (1, 2), "micro_batch_size": 1}
    plan = described(tied_graph(), ipus(backend, 2), rows=2048, data_parallel=1, **split)
    text = drawn_text(plan, tmp_path)
    assert "of the 2048 micro-batches" in text
    assert len(text) < 200_000


def test_stage_names_stay_text(tmp_path):
    name = r"$\nonsense{$ <b>"
    plan = described(equal_stages(name, "last"), schedule="pipelined", optimizer=None)
    assert r"$\nonsense{$ &lt;b&gt;" in drawn_text(plan, tmp_path)


def test_a_png_is_written_and_a_missing_folder_is_named(tmp_path):
    plan = described(small_graph())
    plan.draw(tmp_path / "timeline.png")
    assert (tmp_path / "timeline.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(UserError, match=r"can't write .*missing"):
        plan.draw(tmp_path / "missing" / "timeline.png")
