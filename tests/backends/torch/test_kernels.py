"""The kernels that need no compiler, against the functions that they stand in for."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.autograd.functional import jacobian
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import graphs
from graphs.attention import PackedAttention
from graphs.graph import backward_pass
from ipu_lm.backends.torch.kernels import PORTABLE_KERNELS, best_cpu_kernels, library, losses
from ipu_lm.backends.torch.kernels.gradients import accumulator_of, set_accumulator
from ipu_lm.backends.torch.kernels.product import uses_own_kernel
from tests.backends.torch.kernel_support import (
    NEEDS_COMPILER,
    Calling,
    WithKernels,
    assert_same,
    backward_names,
    results,
)

CONTIGUOUS = [[1, 1, 1, 2, 2, 0, 0], [1, 1, 1, 1, 1, 1, 1], [0] * 7]
WITH_HOLES = [[1, 0, 1, 2, 2, 1, 0], [1, 1, 1, 1, 1, 1, 1], [0] * 7]


@pytest.fixture
def no_compiler(monkeypatch):
    monkeypatch.setattr(library, "load", lambda: None)


def kernel_for(module):
    return WithKernels(module, PORTABLE_KERNELS)


class Weighted(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.weight, self.bias = nn.Parameter(torch.randn(5, 5)), nn.Parameter(torch.randn(5))

    def forward(self, inputs):
        return self.function(inputs, self.weight, self.bias)


LINEAR_FORMS = {
    "linear": functional.linear,
    "no bias": lambda x, weight, _: functional.linear(x, weight),
    "keywords": lambda x, weight, bias: functional.linear(input=x, weight=weight, bias=bias),
    "a computed weight": lambda x, weight, bias: functional.linear(x, 2 * weight, bias),
    "one row": lambda x, weight, bias: functional.linear(x[0, 0], weight, bias),
    "operator": lambda x, weight, _: x @ weight,
    "addmm": lambda x, weight, bias: torch.addmm(bias, x.flatten(0, 1), weight),
    "changed in place": lambda x, weight, bias: functional.linear(x, weight, bias).relu_(),
}


@pytest.mark.parametrize("form", LINEAR_FORMS)
def test_linear(form):
    layer, inputs = Weighted(LINEAR_FORMS[form]), torch.randn(3, 2, 5).transpose(0, 1)
    assert "_LinearBackward" in backward_names(kernel_for(layer)(inputs))
    assert_same(kernel_for(layer), layer, inputs)


def test_a_weight_in_bfloat16_gets_an_unrounded_gradient():
    layer, inputs = nn.Linear(40, 30).bfloat16(), torch.randn(64, 40).bfloat16()
    kernel = kernel_for(layer)
    ours, exact = results(kernel, inputs), results(layer.double(), inputs.double())
    assert all(each.grad is None for each in kernel.parameters())
    tolerance = 1e-5 if uses_own_kernel(torch.bfloat16) else 0.1  # torch rounds each product.
    for found, expected in zip(ours[2:], exact[2:]):
        torch.testing.assert_close(found.double(), expected, rtol=0, atol=tolerance)


def test_a_mismatch_gets_torchs_own_error():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        kernel_for(nn.Linear(5, 4))(torch.randn(2, 6))


@pytest.mark.parametrize(
    "options", [{}, {"padding_idx": 1}, {"padding_idx": -2}, {"scale_grad_by_freq": True}]
)
def test_embedding(options):
    ids, table = (
        torch.tensor([[1, 1, 4], [0, 4, 1]], dtype=torch.int32),
        nn.Embedding(6, 3, **options),
    )
    assert_same(kernel_for(table), table, ids)


class Penalised(nn.Module):
    """Its result includes its own gradient, so that training takes a second derivative."""

    def __init__(self, create_graph):
        super().__init__()
        self.create_graph = create_graph
        self.table, self.dense, self.norm = nn.Embedding(2, 8), nn.Linear(8, 24), nn.LayerNorm(8)
        self.attention = PackedAttention(2, 4, 0.0)

    def forward(self, inputs, ids):
        hidden = self.attention(functional.gelu(self.dense(inputs + self.table(ids % 2))), ids)
        hidden = graphs.add_norm(hidden, hidden * inputs, self.norm)
        slopes = torch.autograd.grad(
            hidden.sin().sum(),
            (inputs, self.dense.weight, self.table.weight),
            create_graph=self.create_graph,
            retain_graph=True,
        )
        return hidden + slopes[0].square() + slopes[1].mean() + slopes[2].mean()


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_gradient_taken_inside_a_stage_is_torchs(create_graph):
    if create_graph and not library.load():
        pytest.skip("torch's own attention has no second derivative on a CPU")
    model = Penalised(create_graph)
    kernel = WithKernels(model, best_cpu_kernels())
    assert_same(kernel, model, torch.randn(3, 7, 8), torch.tensor(CONTIGUOUS), tolerance=1e-4)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_with_the_same_kernels_and_masks(reentrant):
    block = nn.Sequential(nn.Linear(6, 6), nn.Dropout(0.5), nn.GELU(), nn.Linear(6, 6))
    totals = []
    for run in block, lambda x: checkpoint(block, x, use_reentrant=reentrant):
        torch.manual_seed(1)
        set_accumulator(block[0].weight, torch.zeros(6, 6))
        with best_cpu_kernels().running():
            output = run(torch.ones(9, 6, requires_grad=True))
            backward_pass((output,), (torch.ones_like(output),))
        totals.append(accumulator_of(block[0].weight))
    assert totals[0].any() and torch.equal(*totals)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dropout", [0.0, 1e-9])
@pytest.mark.parametrize("segments", [CONTIGUOUS, WITH_HOLES])
def test_attention(segments, dropout, causal, no_compiler):
    attention = Calling(graphs.packed_attention, causal=causal, dropout=nn.Dropout(dropout))
    inputs = torch.randn(3, 4, 7, 3), *torch.randn(2, 3, 2, 7, 3), torch.tensor(segments)
    assert_same(kernel_for(attention), attention, *inputs)


@pytest.mark.parametrize("causal", [False, True])
def test_the_definition_of_attention_is_torchs_on_each_example(causal):
    query, (key, value) = torch.randn(1, 4, 7, 3), torch.randn(2, 1, 2, 7, 3)
    packed = graphs.packed_attention(query, key, value, torch.tensor(CONTIGUOUS[:1]), causal=causal)
    for span in slice(0, 3), slice(3, 5):
        shared = (each[:, :, span].repeat_interleave(2, 1) for each in (key, value))
        alone = functional.scaled_dot_product_attention(
            query[:, :, span], *shared, is_causal=causal
        )
        torch.testing.assert_close(packed[:, :, span], alone)


def test_attention_with_dropout_has_the_gradient_of_its_own_forward():
    kernel = kernel_for(PackedAttention(heads=2, head_size=3, dropout=0.4))

    def attend(qkv):
        torch.manual_seed(1)
        return kernel(qkv, torch.tensor(CONTIGUOUS[:1]))

    qkv = torch.randn(1, 7, 18, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(attend, qkv)


def test_attention_dropout_is_unbiased(no_compiler):
    definition = PackedAttention(heads=2, head_size=3, dropout=0.3)
    qkv, segments = torch.randn(1, 7, 18), torch.tensor(CONTIGUOUS[:1])
    draws = kernel_for(definition)(qkv.expand(2000, -1, -1), segments.repeat(2000, 1))
    assert draws.std(0).min() > 0.01
    torch.testing.assert_close(
        draws.mean(0), definition.eval()(qkv, segments)[0], atol=0.08, rtol=0
    )


@pytest.mark.parametrize("probability", [0.1, 0.5])
def test_dropout_drops_its_share_and_rescales_the_rest(probability):
    ones = torch.ones(301, 333, requires_grad=True)
    output = kernel_for(nn.Dropout(probability))(ones)
    assert "_DropoutBackward" in backward_names(output)
    output.sum().backward()
    assert (output == 0).float().mean().item() == pytest.approx(probability, abs=0.006)
    assert output.max().item() == pytest.approx(1 / (1 - probability), rel=1e-4)
    assert torch.equal(ones.grad, output)


def test_dropout_in_place_changes_its_input():
    ones = torch.ones(50)
    assert kernel_for(nn.Dropout(0.5, inplace=True))(ones) is ones
    assert set(ones.tolist()) == {0, 2}


def test_dropout_is_off_in_evaluation():
    ones = torch.ones(50)
    assert torch.equal(kernel_for(nn.Dropout(0.5)).eval()(ones), ones)


class Scored(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(6, 11)

    def forward(self, hidden, labels):
        return graphs.linear_cross_entropy(hidden, self.head, labels).to(hidden.dtype)


@pytest.mark.parametrize("frozen", [False, True])
def test_the_vocabulary_loss_takes_a_few_labelled_positions_at_a_time(frozen, monkeypatch):
    monkeypatch.setattr(losses, "POSITIONS_AT_ONCE", 4)
    model, hidden = Scored().requires_grad_(not frozen), torch.randn(3, 7, 6)
    labels = torch.randint(11, (3, 7)).masked_fill(torch.tensor(CONTIGUOUS) != 1, -100)
    kernel, seen = kernel_for(model), []
    kernel.module.head.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    assert_same(kernel, model, hidden, labels)
    assert seen[:4] == [0, 4, 4, 2] and len(seen) == (4 if frozen else 7)
    expected = functional.cross_entropy(model.head(hidden).mT, labels, reduction="none")
    torch.testing.assert_close(model(hidden, labels), expected)


def test_the_vocabulary_loss_of_no_labels_is_zero():
    found = results(kernel_for(Scored()), torch.randn(2, 3, 6), torch.full((2, 3), -100))
    assert not found[0].any() and not found[1].any()


def test_a_frozen_head_gives_a_gradient_to_a_weight_that_is_not_its_own(monkeypatch):
    monkeypatch.setattr(losses, "POSITIONS_AT_ONCE", 4)

    def score(hidden, weight, bias):
        head = Calling(lambda rows: rows @ weight.detach() + bias)
        return graphs.linear_cross_entropy(hidden, head, torch.arange(10) % 5).to(hidden.dtype)

    model = Weighted(score)
    assert_same(kernel_for(model), model, torch.randn(10, 5))


def every_kernel(x, weight, bias):
    """Results that each come straight from a kernel."""
    heads, norm = x.view(1, 2, -1, 5), nn.LayerNorm(5, dtype=x.dtype)
    return (
        functional.linear(x, weight, bias),
        functional.gelu(x),
        graphs.add_norm(x, x.sin(), norm),
        graphs.packed_attention(heads, heads, heads, torch.ones(1, 2).long()).reshape(x.shape),
        losses.cross_entropy(x, torch.arange(len(x))).to(x.dtype)[:, None].expand(x.shape),
    )


def penalised_distance(x, weight, bias):
    distance = sum(each.abs().sum() for each in every_kernel(x, weight, bias))
    return torch.autograd.grad(distance, x, create_graph=True)[0]


def perturbed(x, weight, bias):
    noise = torch.zeros_like(x, requires_grad=True)
    functional.linear(x + noise, weight, bias).sin().sum().backward(inputs=[noise])
    return functional.linear(x + noise.grad, weight, bias)


def checkpointed_slope(x, weight, bias):
    y = checkpoint(lambda x: functional.gelu(x @ weight), x, use_reentrant=False)
    return y + torch.autograd.grad(y.sum(), x, retain_graph=True)[0]


def tangent(x, weight, bias):
    with forward_ad.dual_level():
        y = sum(every_kernel(forward_ad.make_dual(x, x.cos()), weight, bias)[:2])
        return forward_ad.unpack_dual(y).tangent


def hooked(x, weight, bias):
    weight.register_hook(lambda gradient: 2 * gradient)
    return functional.linear(x, weight, bias)


UNUSUAL = {
    "zeros with no memory": lambda x, *rest: x + sum(t.sgn() for t in every_kernel(x, *rest)),
    "a penalty on the slope of abs": penalised_distance,
    "a negated view": lambda x, *rest: sum(every_kernel(torch._neg_view(x), *rest)),
    "a backward pass for one tensor": perturbed,
    "a slope through a checkpoint": checkpointed_slope,
    "forward mode": tangent,
    "a hook on a weight": hooked,
    "batched gradients": lambda x, *rest: (
        x * jacobian(lambda x: sum(every_kernel(x, *rest)), x, vectorize=True)
    ),
    "torch.func": lambda x, *rest: torch.func.grad(lambda x: every_kernel(x, *rest)[3].sum())(x),
}


@NEEDS_COMPILER
@pytest.mark.parametrize("use", UNUSUAL)
def test_an_unusual_use_of_autograd_gives_what_torch_does(use):
    model = Weighted(UNUSUAL[use])
    assert_same(WithKernels(model), model, torch.randn(4, 5), tolerance=1e-4)
