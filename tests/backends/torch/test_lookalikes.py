"""RMSNorm and LoRA layers of other libraries get a kernel only if it computes what they do."""

import copy

import peft
import pytest
import torch
from torch import nn
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.t5.modeling_t5 import T5LayerNorm

from tests.backends.torch.kernel_support import NEEDS_COMPILER, WithKernels, backward_names, results

pytestmark = NEEDS_COMPILER


class CappedRMSNorm(LlamaRMSNorm):
    def forward(self, values):
        return super().forward(values.clamp(-100, 100))


class CentredLayerNorm(T5LayerNorm):
    def forward(self, values):
        return super().forward(values - values.mean(-1, keepdim=True))


def with_lora(change=None, **options):
    config = peft.LoraConfig(
        r=3, lora_alpha=5, target_modules=["0"], init_lora_weights=False, **options
    )
    model = peft.inject_adapter_in_model(config, nn.Sequential(nn.Linear(20, 30)))
    if change:
        change(model[0])
    return model


def doubled(layer):
    layer.lora_B["default"].register_forward_hook(lambda _, __, output: 2 * output)


# Each with the backward node that shows its kernel, or None if it must get none.
CASES = {
    "llama": (lambda: LlamaRMSNorm(20, 0.1), "_AddNormBackward"),
    "gemma": (lambda: GemmaRMSNorm(20, 0.1), "_AddNormBackward"),
    "t5": (lambda: T5LayerNorm(20), "_AddNormBackward"),
    "capped": (lambda: CappedRMSNorm(20), None),
    "centred": (lambda: CentredLayerNorm(20), None),
    "layer norm": (lambda: nn.LayerNorm(20), None),
    "lora": (with_lora, "_LowRankLinearBackward"),
    "rslora": (lambda: with_lora(use_rslora=True), "_LowRankLinearBackward"),
    "dropout off": (lambda: with_lora(lora_dropout=0.5).eval(), "_LowRankLinearBackward"),
    "dora": (lambda: with_lora(use_dora=True), None),
    "trained bias": (lambda: with_lora(bias="all"), None),
    "hooked": (lambda: with_lora(doubled), None),
    "merged": (lambda: with_lora(lambda layer: layer.merge()), None),
}


@pytest.mark.parametrize("case", CASES)
def test_the_results_and_gradients_are_the_modules_own(case):
    torch.manual_seed(0)
    make, node = CASES[case]
    module, inputs = make(), torch.randn(7, 3, 20).transpose(0, 1)
    if hasattr(module, "weight"):
        nn.init.normal_(module.weight)
    kernel = WithKernels(module)
    torch.testing.assert_close(
        results(kernel, inputs), results(copy.deepcopy(module), inputs), rtol=1e-4, atol=1e-4
    )
    names = backward_names(kernel(inputs.requires_grad_()))
    assert names & {"_AddNormBackward", "_LowRankLinearBackward"} == {node} - {None}


def test_lora_with_dropout_still_drops():
    kernel, inputs = WithKernels(with_lora(lora_dropout=0.5).train()), torch.ones(4, 20)
    assert not torch.equal(kernel(inputs), kernel(inputs))


@pytest.mark.parametrize("case", ["gemma", "lora"])
def test_a_second_derivative(case):
    module, inputs = CASES[case][0](), torch.randn(5, 20, requires_grad=True)

    def second(function):
        (first,) = torch.autograd.grad(function(inputs).sin().sum(), inputs, create_graph=True)
        return torch.autograd.grad(first.square().sum(), inputs)

    torch.testing.assert_close(second(WithKernels(module)), second(module), rtol=1e-4, atol=1e-4)
