"""Weights and optimiser state on their way between the host and the device."""

import copy
import io

import pytest
import torch
from torch.testing import assert_close

from ipu_lm.emulator import poptorch
from ipu_lm.emulator.poptorch import optim


@pytest.fixture
def adamw(regression):
    def make():
        model = regression()
        optimizer = optim.AdamW(model.parameters(), lr=0.1, loss_scaling=4.0)
        return model, optimizer, poptorch.trainingModel(model, optimizer=optimizer)

    return make


def test_weights_return_when_touched_and_not_before(adamw, batch):
    model, _, trainer = adamw()
    weight = model.first.weight
    memory = weight.detach().numpy()
    before = memory.copy()
    trainer(*batch())
    assert (memory == before).all()
    assert (weight.detach().numpy() != before).all()


def test_host_edits_wait_for_a_copy(adamw, batch):
    (model, _, trainer), (x, y) = adamw(), batch()
    trainer.compile(x, y)
    zeros = {name: torch.zeros_like(tensor) for name, tensor in model.state_dict().items()}
    original = model(x, y).detach()
    model.load_state_dict(zeros)
    assert_close(trainer(x, y), original)
    model.load_state_dict(zeros)
    trainer.copyWeightsToDevice()
    assert_close(trainer(x, y), y.square().sum())
    trainer.load_state_dict(zeros)
    assert_close(trainer(x, y), y.square().sum())


def test_inference_follows_only_a_trainer_made_before_it(regression, batch):
    model, data = regression(), batch()
    early = poptorch.inferenceModel(model)
    trainer = poptorch.trainingModel(model)
    late = poptorch.inferenceModel(model)
    untrained = early(*data)
    late(*data)
    trainer(*data)
    assert_close([early(*data), late(*data)], [untrained, model(*data)])
    early.copyWeightsToDevice()
    assert_close(early(*data), model(*data))


def test_a_model_is_wrapped_once_until_destroyed(adamw, batch):
    model, _, trainer = adamw()
    trainer(*batch())
    duplicate = copy.deepcopy(model)
    with pytest.raises(RuntimeError, match="already wrapped"):
        poptorch.trainingModel(model)
    poptorch.trainingModel(duplicate)
    model.destroy()
    assert not trainer.isCompiled()
    assert type(model.first.weight) is torch.nn.Parameter
    assert_close(model.state_dict(), duplicate.state_dict())
    poptorch.trainingModel(model)


def test_attaching_and_detaching_alternate(adamw, batch):
    *_, trainer = adamw()
    with pytest.raises(poptorch.Error, match="not been compiled"):
        trainer.attachToDevice()
    trainer.compile(*batch())
    with pytest.raises(poptorch.Error, match="already attached"):
        trainer.attachToDevice()
    trainer.detachFromDevice()
    with pytest.raises(poptorch.Error, match="not attached"):
        trainer.detachFromDevice()


def test_the_state_is_torchs_moments_under_popart_names(adamw, batch):
    model, optimizer, trainer = adamw()
    assert optimizer.state_dict()["ipu_state"] is None
    reference = copy.deepcopy(model)
    plain = torch.optim.AdamW(reference.parameters(), lr=0.1)
    for data in (batch(), batch()):
        trainer(*data)
        plain.zero_grad()
        reference(*data).backward()
        plain.step()
    expected = {
        f"{prefix}___{name}": plain.state[weight][key]
        for name, weight in reference.named_parameters()
        for prefix, key in (("Accl1", "exp_avg"), ("Accl2", "exp_avg_sq"), ("Step", "step"))
    }
    state = optimizer.state_dict()
    assert_close(state["ipu_state"], expected)
    assert_close(state["ipu_param"]["learningRate___specific___first.bias"], torch.tensor(0.1))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_saved_run_resumes_exactly(adamw, batch, compiled):
    (model, optimizer, trainer), data = adamw(), batch()
    trainer(*data)
    file = io.BytesIO()
    torch.save((model.state_dict(), optimizer.state_dict()), file)
    trainer(*data)

    weights, state = torch.load(io.BytesIO(file.getvalue()))
    resumed, optimizer, trainer = adamw()
    if compiled:
        trainer(*batch())
    trainer.load_state_dict(weights)
    optimizer.load_state_dict(state)
    trainer(*data)
    assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "ipu_state",
    [
        {"Accl1___first.weight": torch.zeros(3, 4)},
        {"Accl1___first.weight": torch.zeros(3, 4).T},
        {"Step___first.weight": torch.tensor(3)},
        {"Accl1___model.first.weight": torch.zeros(4, 3)},
    ],
)
def test_state_that_the_sdk_would_misread_is_refused(adamw, batch, ipu_state):
    _, optimizer, trainer = adamw()
    optimizer.load_state_dict({**optimizer.state_dict(), "ipu_state": ipu_state, "ipu_param": {}})
    with pytest.raises(poptorch.Error, match="ipu_state"):
        trainer(*batch())


def test_a_torch_state_does_not_load(adamw):
    model, optimizer, _ = adamw()
    with pytest.raises(RuntimeError, match="ipu_state"):
        optimizer.load_state_dict(torch.optim.AdamW(model.parameters()).state_dict())


@pytest.mark.parametrize("attach_first", [True, False])
def test_a_rate_set_while_detached_is_lost_at_the_next_turn(adamw, batch, attach_first):
    (model, optimizer, trainer), data = adamw(), batch()
    trainer(*data)
    trainer.detachFromDevice()
    if attach_first:
        trainer.attachToDevice()
    optimizer.param_groups[0]["lr"] = 0.0
    trainer.setOptimizer(optimizer)
    before = model.first.bias.clone()
    trainer(*data)
    assert torch.equal(model.first.bias, before)
    trainer.detachFromDevice()
    trainer(*data)
    assert torch.equal(model.first.bias, before) == attach_first
