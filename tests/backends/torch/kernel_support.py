"""Runs a function with and without kernels, as a back end would."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn

from graphs.graph import backward_pass
from ipu_lm.backends.torch.kernels import NATIVE_KERNELS, library
from ipu_lm.backends.torch.kernels.gradients import set_accumulator

NEEDS_COMPILER = pytest.mark.skipif(not library.load(), reason="needs a C compiler")


class WithKernels(nn.Module):
    """A copy of a module whose forward pass uses kernels."""

    def __init__(self, module, kernels=NATIVE_KERNELS):
        super().__init__()
        self.module, self.kernels = copy.deepcopy(module), kernels
        kernels.substitute(self.module)

    def forward(self, *inputs):
        with self.kernels.running():
            return self.module(*inputs)


class Calling(nn.Module):
    def __init__(self, function, **options):
        super().__init__()
        self.function, self.options = function, options

    def forward(self, *inputs):
        return self.function(*inputs, **self.options)


def results(module, *inputs):
    """The output and every gradient, with the same masks each time. Parameters' start at one."""
    torch.manual_seed(1)
    inputs = [each.clone().requires_grad_(each.is_floating_point()) for each in inputs]
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    for parameter in trained:
        wide = torch.promote_types(parameter.dtype, torch.float32)
        set_accumulator(parameter, torch.ones_like(parameter, dtype=wide))
        parameter.grad = None
    output = module(*inputs)
    gradient = torch.arange(output.numel()).sin().view(output.shape).bfloat16().to(output)
    with module.kernels.running() if isinstance(module, WithKernels) else nullcontext():
        backward_pass((output,), (gradient,))
    totals = [each.accumulator + (0 if each.grad is None else each.grad) for each in trained]
    return [output.detach(), *(each.grad for each in inputs if each.requires_grad), *totals]


def assert_same(kernel, definition, *inputs, tolerance=2e-5):
    """Compare with the definition in float64, relative to each result's largest value."""
    exact = (each.double() if each.is_floating_point() else each for each in inputs)
    expected = results(copy.deepcopy(definition).double(), *exact)
    found = results(kernel, *inputs)
    assert len(found) == len(expected)
    for ours, theirs in zip(found, expected):
        allowed = tolerance * float(theirs.abs().max())
        torch.testing.assert_close(ours.double(), theirs, rtol=0, atol=allowed)


def backward_names(tensor):
    """The names of the nodes in a tensor's backward pass, which show what computed it."""
    pending, seen = [tensor.grad_fn], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return {node.name() for node in seen}
