import gc

import pytest
import torch

from ipu_lm.emulator import machine, poptorch


class Lambda(torch.nn.Module):
    """A model from a function of (model, *inputs) and the parts that it uses."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


@pytest.fixture
def module():
    return Lambda


@pytest.fixture
def on_ipu():
    """Run a function of tensors as an inference model."""

    def run(function, *inputs):
        return poptorch.inferenceModel(Lambda(lambda _, *xs: function(*xs)))(*inputs)

    return run


@pytest.fixture
def regression():
    """Make a small model whose forward(x, y) returns the summed squared error."""

    def squared_error(model, x, y):
        return poptorch.identity_loss((model.second(model.first(x).tanh()) - y) ** 2, "sum")

    return lambda: Lambda(squared_error, first=torch.nn.Linear(3, 4), second=torch.nn.Linear(4, 2))


@pytest.fixture
def batch():
    return lambda rows=4: (torch.randn(rows, 3), torch.randn(rows, 2))


@pytest.fixture
def options():
    def make(accumulation=1, iterations=1, replicas=1):
        made = poptorch.Options().deviceIterations(iterations).replicationFactor(replicas)
        made.Training.gradientAccumulation(accumulation)
        return made

    return make


@pytest.fixture(autouse=True)
def fresh_machine():
    torch.manual_seed(0)
    yield
    machine.configure()
    # A training model and its optimiser refer to each other, so only a collection frees its IPUs.
    if machine.attached_ipus() > 8:
        gc.collect()


@pytest.fixture
def two_ipus(free_machine):
    free_machine.configure(ipus=2)
