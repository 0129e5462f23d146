"""Device iterations, accumulation, replicas, output modes, losses and random numbers."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from ipu_lm.emulator import poptorch
from ipu_lm.emulator.poptorch import MeanReductionStrategy, OutputMode, ReductionType


@pytest.mark.parametrize("strategy", [MeanReductionStrategy.Post, MeanReductionStrategy.Running])
@pytest.mark.parametrize("reduction", [ReductionType.Sum, ReductionType.Mean])
def test_each_device_iteration_is_one_update(regression, batch, options, reduction, strategy):
    model, (x, y) = regression(), batch(24)
    reference = copy.deepcopy(model)
    settings = options(accumulation=3, iterations=2, replicas=2)
    settings.Training.accumulationAndReplicationReductionType(reduction)
    settings.Training.setMeanAccumulationAndReplicationReductionStrategy(strategy)
    trainer = poptorch.trainingModel(model, settings, poptorch.optim.SGD(model.parameters(), 0.05))
    trainer(x, y)

    optimizer = torch.optim.SGD(reference.parameters(), 0.05)
    for rows in (slice(0, 12), slice(12, 24)):
        optimizer.zero_grad()
        (reference(x[rows], y[rows]) / (6 if reduction is ReductionType.Mean else 1)).backward()
        optimizer.step()
    assert_close(model.state_dict(), reference.state_dict())


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ((OutputMode.All,), [0, 1, 2, 3, 4, 5, 6, 7]),
        ((OutputMode.Final,), [6, 7]),
        ((OutputMode.Default,), [6, 7]),
        ((OutputMode.Sum,), [12, 16]),
        ((OutputMode.EveryN, 2), [2, 3, 6, 7]),
    ],
)
def test_output_modes_keep_replicas_apart(module, options, mode, expected):
    def forward(model, x):
        assert x.shape == (1, 1)
        return x.sum(), poptorch.identity_loss(model.layer(x), "sum")

    model = module(forward, layer=nn.Linear(1, 1))
    trainer = poptorch.trainingModel(model, options(2, 2, 2).outputMode(*mode))
    assert trainer(torch.arange(8.0)[:, None])[0].tolist() == expected


def test_inference_returns_everything_and_takes_no_accumulation(options):
    x = torch.randn(12, 2)
    assert_close(poptorch.inferenceModel(nn.ReLU(), options(1, 3, 2))(x), x.relu())
    with pytest.raises(poptorch.Error, match="gradientAccumulation 1"):
        poptorch.inferenceModel(nn.ReLU(), options(accumulation=2))


@pytest.mark.parametrize("second", [torch.ones(3), torch.tensor(1.0)])
def test_every_input_must_divide_into_micro_batches(module, options, second):
    model = poptorch.inferenceModel(module(lambda _, x, y: x + y), options(iterations=2))
    with pytest.raises(AssertionError, match="Invalid batch dimension"):
        model(torch.ones(4), second)


@pytest.mark.parametrize(
    ("losses", "reason"),
    [
        (lambda y: y.sum(), "must compute a loss"),
        (lambda y: (poptorch.identity_loss(y, "sum"), y)[1], "and return it"),
        (lambda y: F.mse_loss(y, y * 2) + F.l1_loss(y, y * 2), "one final loss"),
        (lambda y: (poptorch.identity_loss(y, "sum"), F.l1_loss(y, y * 2)), "one final loss"),
    ],
)
def test_there_is_exactly_one_final_loss(module, losses, reason):
    model = module(lambda model, x: losses(model.layer(x)), layer=nn.Linear(2, 2))
    with pytest.raises(poptorch.Error, match=reason):
        poptorch.trainingModel(model)(torch.ones(1, 2))


@pytest.mark.parametrize(
    ("loss", "gradient"),
    [
        (lambda w: 10 * F.mse_loss(w, torch.zeros(2)), 3),
        (lambda w: poptorch.identity_loss(10 * F.mse_loss(w, torch.zeros(2)), "none"), 30),
        (lambda w: poptorch.identity_loss(w, "mean"), 0.5),
        (lambda w: poptorch.identity_loss(w, "none"), 1),
        (lambda w: poptorch.identity_loss(w.detach(), "sum"), 0),
        (lambda w: poptorch.identity_loss(w * (w * 1).detach(), "sum"), 3),
    ],
)
def test_the_backward_pass_starts_at_the_final_loss(module, loss, gradient):
    model = module(lambda model: loss(model.w), w=nn.Parameter(torch.full((2,), 3.0)))
    trainer = poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), 1.0))
    output = trainer()
    assert model.w.tolist() == [3 - gradient] * 2
    with pytest.raises(poptorch.Error, match="no backward"):
        output.backward()


def test_batch_norm_keeps_its_running_statistics(module):
    def forward(model, x):
        return poptorch.identity_loss(model.norm(x) ** 3, "sum")

    model, x = module(forward, norm=nn.BatchNorm1d(2)), torch.randn(8, 2)
    reference = copy.deepcopy(model)
    trainer = poptorch.trainingModel(model)
    trainer(x)
    reference(x)
    # The count is an integer, so it is compiled in and never comes back.
    expected = {**dict(reference.named_buffers()), "norm.num_batches_tracked": torch.tensor(0)}
    assert_close(dict(model.named_buffers()), expected)


def test_masks_follow_the_seed_and_differ_everywhere_else(options):
    def dropout(seed):
        return poptorch.inferenceModel(nn.Dropout(), options(1, 2, 2).randomSeed(seed))

    ones, model = torch.ones(4, 64), dropout(1)
    host_state = torch.get_rng_state()
    first = model(ones)
    assert torch.equal(host_state, torch.get_rng_state())
    position, second = model.rng_state, model(ones)
    assert len(torch.cat([first, second, dropout(2)(ones)]).unique(dim=0)) == 12
    assert_close(dropout(1)(ones), first)

    resumed = dropout(7)
    resumed.compile(ones)
    resumed.rng_state = position
    assert_close(resumed(ones), second)
    resumed.rng_state = [1]
    assert_close(resumed(ones), first)


def test_the_backward_pass_sees_the_forward_mask_under_recomputation(module):
    def forward(model):
        dropped = poptorch.recomputationCheckpoint(F.dropout(model.w))
        return dropped, poptorch.identity_loss(dropped, "sum")

    model = module(forward, w=nn.Parameter(torch.ones(64)))
    trainer = poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), 1.0))
    dropped, _ = trainer()
    assert set(dropped.tolist()) == {0, 2}
    assert_close(model.w.detach(), 1 - dropped)
