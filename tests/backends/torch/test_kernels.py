"""Each CPU kernel against the leaf module that it stands in for."""

import copy

import pytest
import torch
from torch import nn

from graphs.attention import PackedAttention
from ipu_lm.backends.torch.kernels import CPU_KERNELS, substitute_kernels

CONTIGUOUS = [[1, 1, 1, 2, 2, 0, 0], [1, 1, 1, 1, 1, 1, 1], [0] * 7]
WITH_HOLES = [[1, 0, 1, 2, 2, 1, 0], [1, 1, 1, 1, 1, 1, 1], [0] * 7]


def kernel_for(module):
    kernel = copy.deepcopy(module)
    substitute_kernels(kernel, CPU_KERNELS)
    assert type(kernel) is not type(module)
    return kernel


def outputs_and_gradients(module, *inputs):
    inputs = [t.clone().requires_grad_(t.is_floating_point()) for t in inputs]
    for parameter in module.parameters():
        parameter.grad = torch.ones_like(parameter)
    output = module(*inputs)
    output.backward(torch.linspace(-1, 2, output.numel()).view_as(output))
    return [output, *(t.grad for t in [*inputs, *module.parameters()] if t.requires_grad)]


def assert_same_as_definition(module, *inputs):
    actual = outputs_and_gradients(kernel_for(module), *inputs)
    torch.testing.assert_close(actual, outputs_and_gradients(module, *inputs))


@pytest.mark.parametrize("bias", [True, False])
def test_linear(bias):
    torch.manual_seed(0)
    assert_same_as_definition(nn.Linear(5, 4, bias), torch.randn(3, 2, 5).transpose(0, 1))


@pytest.mark.parametrize("options", [{}, {"padding_idx": 1}, {"scale_grad_by_freq": True}])
def test_embedding(options):
    ids = torch.tensor([[1, 1, 4], [0, 4, 1]], dtype=torch.int32)
    assert_same_as_definition(nn.Embedding(6, 3, **options), ids)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("segments", [CONTIGUOUS, WITH_HOLES])
def test_attention(segments, training):
    torch.manual_seed(0)
    attention = PackedAttention(heads=2, head_size=3, dropout=0.0).train(training)
    assert_same_as_definition(attention, torch.randn(3, 7, 18), torch.tensor(segments))


def test_attention_with_dropout_has_the_gradient_of_its_own_forward():
    kernel = kernel_for(PackedAttention(heads=2, head_size=3, dropout=0.4))

    def attend(qkv):
        torch.manual_seed(1)
        return kernel(qkv, torch.tensor(CONTIGUOUS[:1]))

    qkv = torch.randn(1, 7, 18, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(attend, qkv)


def test_attention_dropout_is_unbiased():
    torch.manual_seed(0)
    definition = PackedAttention(heads=2, head_size=3, dropout=0.3)
    qkv, segments = torch.randn(1, 7, 18), torch.tensor(CONTIGUOUS[:1])
    draws = kernel_for(definition)(qkv.expand(2000, -1, -1), segments.repeat(2000, 1))
    assert draws.std(0).min() > 0.01
    torch.testing.assert_close(
        draws.mean(0), definition.eval()(qkv, segments)[0], atol=0.08, rtol=0
    )


@pytest.mark.parametrize("probability", [0.1, 0.5])
def test_dropout_drops_its_share_and_rescales_the_rest(probability):
    torch.manual_seed(0)
    ones = torch.ones(301, 333, requires_grad=True)
    output = kernel_for(nn.Dropout(probability))(ones)
    output.sum().backward()
    assert (output == 0).float().mean().item() == pytest.approx(probability, abs=0.006)
    assert output.max().item() == pytest.approx(1 / (1 - probability), rel=1e-4)
    assert torch.equal(ones.grad, output)


def test_dropout_is_off_in_evaluation():
    ones = torch.ones(50)
    assert torch.equal(kernel_for(nn.Dropout(0.5)).eval()(ones), ones)
