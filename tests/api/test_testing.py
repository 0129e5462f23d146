import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional

import ipu_lm
from ipu_lm.emulator import poptorch
from ipu_lm.emulator.poptorch import custom_op
from ipu_lm.testing import assert_same_gradients, lowering_problems
from tests.api.models import WIDTH, Head, Middle, arrays, classifier, graph_of
from tests.runs import ROOT
from tests.support import random_rows, small_graph

pytestmark = pytest.mark.usefixtures("forget_registrations")


def with_middle(after):
    return classifier(middle=Middle(after))


@pytest.mark.parametrize("stages", [1, 2])
def test_a_sound_model_passes_and_is_left_alone(stages):
    graph = classifier(stages)
    before = {name: tensor.clone() for name, tensor in graph.state_dict().items()}
    assert_same_gradients(graph, arrays())
    assert lowering_problems(graph) == {}
    torch.testing.assert_close(graph.state_dict(), before, atol=0, rtol=0)
    assert all(parameter.grad is None for parameter in graph.parameters())


def test_our_encoder_passes_with_its_dropout_on():
    graph = small_graph(layers=2, dropout=0.1)
    assert_same_gradients(graph, random_rows(graph, 7))


class OwnDropout(nn.Module):
    def forward(self, hidden):
        return functional.dropout(hidden, 0.5, self.training)


def test_a_call_to_the_dropout_function_is_turned_off_too():
    assert_same_gradients(with_middle(OwnDropout()), arrays(), backends=["cpu", "popxl"])


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, hidden):
        self.calls += 1
        return hidden


def branch(hidden):
    return hidden if hidden.sum() > 0 else -hidden


ROW_FAULTS = {
    "centring": (lambda: with_middle(lambda h: h - h.mean(0)), "'middle' mixes rows"),
    "batch norm": (lambda: with_middle(nn.BatchNorm1d(WIDTH)), "'middle' mixes rows"),
    "earlier rows": (lambda: with_middle(lambda h: h.cumsum(0)), "'middle' mixes rows"),
    "row count": (lambda: with_middle(lambda h: h / len(h)), "'middle' mixes rows"),
    "squeeze": (lambda: with_middle(torch.squeeze), "'middle' must return rows first"),
    "list": (lambda: with_middle(lambda h: [h, h]), "'middle' must return a tensor or a flat"),
    "buffer": (lambda: with_middle(Counting()), "'middle' changes its buffer 'after.calls'"),
    "noise": (lambda: with_middle(lambda h: h + torch.rand_like(h)), "'middle' draws random"),
    "mean": (lambda: classifier(head=Head(torch.mean)), "'head' takes a mean"),
    "share": (lambda: classifier(head=Head(lambda x: x / len(x))), "'head' takes a mean"),
    "spread mean": (
        lambda: classifier(head=Head(lambda x: x.mean().expand_as(x))),
        "'head' takes a mean",
    ),
    "shape": (
        lambda: classifier(head=Head(lambda x: x[:, None])),
        r"'head' gives 'loss' the shape \[3, 1\] .* expects \[3\]",
    ),
}


@pytest.mark.parametrize("fault", ROW_FAULTS)
def test_faults_that_any_back_end_shows(fault):
    make_graph, message = ROW_FAULTS[fault]
    with pytest.raises(AssertionError, match=message):
        assert_same_gradients(make_graph(), arrays(), backends=["cpu"])


@pytest.mark.parametrize(
    ("after", "message"),
    [
        (branch, r"middle.* branches on a tensor's data"),
        (lambda h: h if h.isfinite().all() else -h, r"test_testing.py:\d+: .* branches on a"),
        (torch.lgamma, r"middle \(Middle\) at .*models.py:\d+: .* no rule for `lgamma`"),
        (lambda h: h - h.mean(0), "'middle' mixes rows"),
        (nn.BatchNorm1d(WIDTH), "'middle' mixes rows"),
    ],
)
def test_faults_are_named_with_every_back_end_at_hand(after, message):
    with pytest.raises(AssertionError, match=message):
        assert_same_gradients(with_middle(after), arrays())


def test_each_ipu_back_end_says_why_it_cannot_lower():
    assert lowering_problems(with_middle(branch))["poptorch"].startswith("middle (Middle) at ")
    problems = lowering_problems(with_middle(torch.lgamma))
    assert all("lgamma" in problems[name] and "middle" in problems[name] for name in problems)
    assert list(problems) == ["popxl", "poptorch"]
    assert list(lowering_problems(with_middle(torch.atan))) == ["popxl"]


class Sinc(nn.Module):
    def __init__(self, shift=2.0):
        super().__init__()
        self.gain, self.shift = nn.Parameter(torch.linspace(1, 2, WIDTH)), shift

    def forward(self, hidden):
        return torch.sinc(hidden + self.shift) * self.gain


def sinc(x):
    return torch.sin(torch.pi * x) / (torch.pi * x)


@pytest.mark.parametrize("after", [lambda h: torch.sinc(h + 2), lambda h: (h + 2).sinc()])
def test_a_substitute_for_a_function_serves_both_ipu_back_ends(after):
    graph = with_middle(after)
    assert len(lowering_problems(graph)) == 2
    ipu_lm.substitute(torch.sinc)(sinc)
    assert_same_gradients(graph, arrays(), backends=["popxl", "poptorch"])


def test_a_substitute_for_a_module_on_one_back_end():
    graph = with_middle(Sinc())
    ipu_lm.substitute(Sinc, "poptorch")(lambda self, hidden: sinc(hidden + self.shift) * self.gain)
    assert list(lowering_problems(graph)) == ["popxl"]
    assert_same_gradients(graph, arrays(), backends=["poptorch"])


def test_a_popxl_rule_for_a_function():
    @ipu_lm.popxl_rule(torch.sinc)
    def in_popxl(popxl, input):
        return popxl.ops.sin(input * torch.pi) / (input * torch.pi)

    assert_same_gradients(with_middle(Sinc()), arrays(), backends=["popxl"])


def test_a_popxl_rule_for_a_module_reads_each_ones_own_attributes():
    @ipu_lm.popxl_rule(Sinc)
    def in_popxl(popxl, module, hidden):
        angle = (hidden + module.shift) * torch.pi
        return popxl.ops.sin(angle) / angle * module.gain

    stages = dict(zip("abcd", (classifier().stem, Sinc(2.0), Sinc(0.5), Head())))
    graph = graph_of(**stages)
    assert_same_gradients(graph, arrays(), backends=["popxl"])
    assert "popxl" not in lowering_problems(graph)


@pytest.mark.parametrize("backend", ["popxl", "poptorch"])
def test_a_wrong_gradient_is_traced_to_its_stage_and_parameter(backend):
    ipu_lm.substitute(torch.sinc)(lambda x: (sinc(x) + sinc(x).detach()) * 0.5)
    with pytest.raises(AssertionError, match=r"middle\.linear\.weight in stage 'middle'") as error:
        assert_same_gradients(with_middle(Sinc()), arrays(), backends=["cpu", backend])
    assert str(error.value).startswith(f"On {backend} (")
    assert "another result" not in str(error.value)


@pytest.mark.parametrize("backend", ["popxl", "poptorch"])
def test_a_wrong_result_is_traced_to_its_stage(backend):
    ipu_lm.substitute(torch.sinc)(torch.sin)
    with pytest.raises(AssertionError, match="Stage 'middle' is the first to compute another"):
        assert_same_gradients(with_middle(Sinc()), arrays(), backends=[backend])


def test_registrations_that_could_never_apply_are_refused():
    with pytest.raises(TypeError, match="register the module's class"):
        ipu_lm.substitute(sinc)
    with pytest.raises(ValueError, match="backend must be one of"):
        ipu_lm.substitute(torch.sinc, "cpu")


def test_the_pytest_option_applies_before_conftest_is_read(tmp_path):
    (tmp_path / "conftest.py").write_text("import popxl, poptorch\n")
    (tmp_path / "test_sdk.py").write_text(
        "from popxl import ops\ndef test(): assert ops.__name__ == 'ipu_lm.emulator.popxl.ops'\n"
    )
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}

    def run(*options):
        command = [sys.executable, "-m", "pytest", "-p", "ipu_lm.pytest_plugin", *options]
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    assert "1 passed" in run("--emulate-ipu").stdout
    (tmp_path / "conftest.py").write_text("import sys\nassert 'torch' not in sys.modules\n")
    assert "test_sdk.py" in (output := run().stdout)
    assert "1 passed" not in output


def product(module, hidden, slices):
    mode = poptorch.MatMulSerializationMode.OutputChannels
    return poptorch.serializedMatMul(hidden, module.weight.t(), mode, slices) + module.bias


def custom_gather(module, hidden):
    order = torch.arange(WIDTH).flip(0).expand(hidden.shape)
    inputs = [product(module, hidden, 1).flip(1), order]
    return custom_op(inputs, "FastGatherLastDim", "poptorch.custom_ops", 1, [hidden])[0]


def chosen_on_the_device(module, hidden):
    is_finite = hidden.abs().sum() < 1e9
    return poptorch.cond(is_finite, lambda: product(module, hidden, 1), [], torch.neg, [hidden])[0]


@pytest.mark.parametrize(
    "form",
    [
        lambda module, hidden: product(module, hidden, 2),
        lambda module, hidden: product(module, hidden, 2) * float(poptorch.isRunningOnIpu()),
        custom_gather,
        chosen_on_the_device,
    ],
    ids=["serializedMatMul", "isRunningOnIpu", "custom_op", "cond"],
)
def test_a_substitute_may_call_poptorchs_own_functions(form):
    ipu_lm.substitute(Dense, "poptorch")(form)
    assert_same_gradients(with_middle(Dense(WIDTH, WIDTH)), arrays(), backends=["poptorch"])
    assert not poptorch.isRunningOnIpu() and custom_op is poptorch.ops.custom_op


def test_poptorch_itself_gets_a_substitutes_calls():
    ipu_lm.substitute(Dense, "poptorch")(lambda module, hidden: product(module, hidden, WIDTH + 1))
    problem = lowering_problems(with_middle(Dense(WIDTH, WIDTH)))["poptorch"]
    assert f"cannot be serialised in {WIDTH + 1} equal slices" in problem


class Dense(nn.Linear):
    pass
