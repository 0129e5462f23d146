"""`--plan` is quick, and refuses what the run would."""

import pytest
from torch import nn

from ipu_lm.cli import main
from ipu_lm.core.meta_init import meta_init
from tests.runs import flags, only_error, squad
from tests.support import small_graph

pytestmark = pytest.mark.usefixtures("in_tmp_path")
POPTORCH = {"plan": True, "backend": "poptorch", "target": "pod16"}


def test_a_presets_optimiser_is_refused_with_its_remedy(capsys):
    assert main(["pretrain", *flags(config="albert_base", **POPTORCH)]) == 1
    assert "LAMB cannot clip gradients; use --gradient_clipping 0" in only_error(capsys)


@pytest.mark.parametrize(
    "changes, cause",
    [
        ({"steps": 4}, "rate varies"),
        ({"steps": None}, "rate varies"),
        ({"function": "constant", "warmup_proportion": 0}, "--steps 6"),
    ],
)
def test_device_iterations_are_refused_without_the_data(changes, cause, capsys):
    assert squad(**POPTORCH, device_iterations=2, **changes) == 1
    assert cause in only_error(capsys)


def test_a_constant_rate_for_some_epochs_is_planned():
    rate = {"function": "constant", "warmup_proportion": 0}
    assert squad(**POPTORCH, device_iterations=3, steps=None, **rate) == 0


def test_a_weightless_graph_has_its_shapes_and_draws_nothing(monkeypatch):
    shapes = [tensor.shape for tensor in small_graph().parameters()]
    monkeypatch.delattr(nn.init, "_no_grad_normal_")
    with meta_init():
        parameters = list(small_graph().parameters())
    assert all(tensor.is_meta for tensor in parameters)
    assert [tensor.shape for tensor in parameters] == shapes
