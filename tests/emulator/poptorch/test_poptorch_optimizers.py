"""The updates on the device, and the hyperparameters that may change between calls."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from ipu_lm.emulator import poptorch
from ipu_lm.emulator.poptorch import optim


@pytest.mark.parametrize(
    ("name", "shared", "ipu_only"),
    [
        ("SGD", {"weight_decay": 0.1}, {"loss_scaling": 8.0}),
        ("SGD", {}, {"max_grad_norm": 0.5}),
        ("SGD", {"momentum": 0.9, "weight_decay": 0.1}, {"loss_scaling": 8.0}),
        ("SGD", {"momentum": 0.9, "nesterov": True}, {}),
        ("Adam", {"weight_decay": 0.1, "betas": (0.8, 0.9)}, {"loss_scaling": 8.0}),
        ("AdamW", {"weight_decay": 0.1, "eps": 0.1}, {"loss_scaling": 8.0, "max_grad_norm": 0.5}),
        ("AdamW", {}, {"bias_correction": False}),
        ("RMSprop", {"weight_decay": 0.1}, {"loss_scaling": 8.0}),
        ("RMSprop", {"momentum": 0.5, "centered": True}, {}),
    ],
)
def test_updates_equal_torchs_under_a_varying_rate(regression, batch, name, shared, ipu_only):
    def groups(model):
        return [{"params": model.first.parameters()}, {"params": model.second.parameters()}]

    model = regression()
    reference = copy.deepcopy(model)
    optimizer = getattr(optim, name)(groups(model), lr=0.0, **shared, **ipu_only)
    plain = getattr(torch.optim, name)(groups(reference), lr=0.0, **shared)
    trainer = poptorch.trainingModel(model, optimizer=optimizer)
    for rate in (0.01, 0.03, 0.02):
        for each in (optimizer, plain):
            each.param_groups[0]["lr"], each.param_groups[1]["lr"] = rate, rate / 2
        data = batch()
        trainer.setOptimizer(optimizer)
        trainer(*data)
        plain.zero_grad()
        reference(*data).backward()
        nn.utils.clip_grad_norm_(reference.parameters(), ipu_only.get("max_grad_norm", 1e9))
        plain.step()
    assert_close(model.state_dict(), reference.state_dict())


@pytest.fixture
def linear(module):
    """Make a model whose gradient is its input."""

    def forward(model, x):
        return poptorch.identity_loss(model.w.float() * x, "sum")

    return lambda start: module(forward, w=nn.Parameter(start))


@pytest.mark.parametrize(("limit", "length"), [(100.0, 5.0), (2.0, 2.0)])
def test_a_lamb_step_is_as_long_as_the_rate_times_the_weight(linear, limit, length):
    start, gradient = torch.tensor([3.0, 4.0]), torch.tensor([1.0, -7.0])
    model, host = linear(start.clone()), linear(start.clone())
    settings = {"lr": 0.1, "weight_decay": 0.0, "max_weight_norm": limit}
    trainer = poptorch.trainingModel(model, optimizer=optim.LAMB(model.parameters(), **settings))
    trainer(gradient)
    host(gradient).backward()
    optim.LAMB(host.parameters(), **settings).step()
    expected = start - 0.1 * length * gradient.sign() / 2**0.5
    assert_close([model.w.detach(), host.w.detach()], [expected, expected])


def test_sgd_clips_before_it_removes_the_loss_scale(linear):
    model = linear(torch.zeros(1))
    optimizer = optim.SGD(model.parameters(), 1.0, loss_scaling=8.0, max_grad_norm=2.0)
    trainer = poptorch.trainingModel(model, optimizer=optimizer)
    trainer(torch.ones(1))
    assert model.w.item() == -2 / 8


@pytest.mark.parametrize(("scale", "moment"), [(1.0, 0.0), (2.0**15, 0.1 * 2.0**-30)])
def test_loss_scaling_saves_a_small_float16_gradient(linear, options, scale, moment):
    model = linear(torch.zeros(1).half())
    optimizer = optim.AdamW(model.parameters(), loss_scaling=scale)
    trainer = poptorch.trainingModel(model, options(accumulation=2), optimizer)
    trainer(torch.full((2,), 2.0**-30))
    found = optimizer.state_dict()["ipu_state"]["Accl1___w"]
    assert_close(found, torch.tensor([moment]), rtol=1e-6, atol=0)


@pytest.mark.parametrize(("accumulation", "moment"), [(1, 0.0), (2, 0.1)])
def test_without_accumulation_the_norm_overflows_in_float16(linear, options, accumulation, moment):
    model = linear(torch.zeros(1).half())
    optimizer = optim.AdamW(model.parameters(), max_grad_norm=1.0)
    trainer = poptorch.trainingModel(model, options(accumulation), optimizer)
    trainer(torch.full((accumulation,), 300.0))
    assert optimizer.state_dict()["ipu_state"]["Accl1___w"].item() == pytest.approx(moment)


@pytest.mark.parametrize("stochastic", [False, True])
def test_only_stochastic_rounding_keeps_small_steps(linear, stochastic):
    model, options = linear(torch.ones(4096).half()), poptorch.Options().randomSeed(0)
    options.Precision.enableStochasticRounding(stochastic)
    optimizer = optim.SGD(model.parameters(), 1e-4)
    trainer = poptorch.trainingModel(model, options, optimizer)
    trainer(torch.ones(4096))
    assert set(model.w.tolist()) == ({1, 1 - 2**-11} if stochastic else {1})
    assert 1 - model.w.double().mean().item() == pytest.approx(1e-4 * stochastic, rel=0.1)


def test_a_new_rate_waits_for_set_optimizer(linear):
    model, one = linear(torch.zeros(1)), torch.ones(1)
    optimizer = optim.SGD(model.parameters(), 1.0)
    trainer = poptorch.trainingModel(model, optimizer=optimizer)
    optimizer.param_groups[0]["lr"] = 10.0
    trainer(one)
    assert model.w.item() == -1
    trainer.setOptimizer(optimizer)
    trainer(one)
    assert model.w.item() == -11


def test_only_variable_hyperparameters_change(linear):
    model = linear(torch.zeros(1))
    optimizer = optim.AdamW(model.parameters(), lr=0.1, weight_decay=0.1)
    optimizer.variable_attrs.markAsVariable("loss_scaling")
    trainer = poptorch.trainingModel(model, optimizer=optimizer)
    trainer.compile(torch.ones(1))
    optimizer.param_groups[0]["weight_decay"], optimizer.loss_scaling = 0.2, 4.0
    trainer.setOptimizer(optimizer)
    assert optimizer.state_dict()["ipu_param"]["lossScaling_FLOAT"] == 4
    optimizer.param_groups[0]["eps"] = 0.1
    with pytest.raises(poptorch.Error, match="eps of group 0 was compiled as 1e-08"):
        trainer.setOptimizer(optimizer)
    optimizer.max_grad_norm = 1.0
    with pytest.raises(poptorch.Error, match="max_grad_norm"):
        trainer.setOptimizer(optimizer)
    with pytest.raises(poptorch.Error, match="compiled as AdamW"):
        trainer.setOptimizer(optim.SGD(model.parameters(), 0.1))


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (lambda p: optim.AdamW(p, amsgrad=True), ValueError),
        (lambda p: optim.AdamW(p, maximize=True), poptorch.Error),
        (lambda p: optim.AdamW(p, accum_type=torch.bfloat16), AssertionError),
        (lambda p: torch.optim.Adagrad(p), AssertionError),
    ],
)
def test_optimisers_that_an_ipu_cannot_run(linear, make, error):
    model = linear(torch.zeros(1))
    with pytest.raises(error, match=r"test_poptorch_optimizers\.py"):
        poptorch.trainingModel(model, optimizer=make(model.parameters()))


def test_requires_grad_freezes_a_weight_and_leaving_it_out_does_not(regression, batch):
    model = regression()
    model.first.bias.requires_grad = False
    before = copy.deepcopy(model)
    trainer = poptorch.trainingModel(model, optimizer=optim.SGD(model.second.parameters(), 0.1))
    trainer(*batch())
    assert torch.equal(model.first.bias, before.first.bias)
    assert not torch.equal(model.first.weight, before.first.weight)
