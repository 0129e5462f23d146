"""The parts of PopTorch that libraries such as optimum-graphcore use, and our back end doesn't."""

import copy

import pytest
import torch
from torch.testing import assert_close

from ipu_lm.emulator import popart, poptorch
from ipu_lm.emulator.poptorch._impl import rewrapModelIfNecessary, unwrapModelIfNecessary


def with_half_partials():
    options = poptorch.Options()
    options.Precision.setPartialsType(torch.half)
    return options


def test_a_model_trains_with_a_librarys_options_and_annotations(regression, batch, options):
    tuned = options(accumulation=3).autoRoundNumIPUs(True)
    tuned.setExecutionStrategy(poptorch.PipelinedExecution(poptorch.AutoStage.AutoIncrement))
    schedule = popart.AccumulateOuterFragmentSchedule.OverlapMemoryOptimized
    tuned._Popart.set("accumulateOuterFragmentSettings.schedule", int(schedule))
    tuned._Popart.set("subgraphCopyingStrategy", int(popart.SubgraphCopyingStrategy.JustInTime))
    tuned.Precision.setPartialsType(torch.half)
    model, (x, y) = regression(), batch(6)
    plain = copy.deepcopy(model)
    outline = poptorch.Attribute(__outline={"layer": "first"})
    model.first.register_forward_pre_hook(lambda *_: outline.__enter__())
    model.first.register_forward_hook(lambda *_: outline.__exit__(None, None, None))
    poptorch.BeginBlock(model.second, "second", ipu_id=1)

    trainer = poptorch.trainingModel(
        model.half(), tuned, poptorch.optim.SGD(model.parameters(), 0.1)
    )
    trainer(x.half(), y.half())
    (plain(x, y) / 3).backward()
    torch.optim.SGD(plain.parameters(), 0.1).step()
    assert isinstance(trainer, poptorch._poplar_executor.PoplarExecutor)
    for found, wanted in zip(model.parameters(), plain.parameters()):
        assert_close(found.float(), wanted, atol=2e-3, rtol=0)


def test_an_unwrapped_model_fetches_no_weights_until_it_is_rewrapped(regression, batch):
    model = regression()
    before = model.first.weight.detach().clone()
    trainer = poptorch.trainingModel(model)
    trainer(*batch())
    unwrapModelIfNecessary(model)
    assert type(model.first.weight) is torch.nn.Parameter
    assert model.first.weight.equal(before)
    rewrapModelIfNecessary(model)
    assert not model.first.weight.equal(before)
    with pytest.raises(RuntimeError, match="already wrapped"):
        poptorch.trainingModel(model)


# The sum is 0, but in float16 it overflows half way.
CANCELLING = torch.tensor([[40000.0, 40000.0, -40000.0, -40000.0]])


@pytest.mark.parametrize(("dtype", "total"), [(torch.half, torch.inf), (torch.float, 0.0)])
def test_half_partials_can_overflow_in_a_float16_product(module, dtype, total):
    model = module(lambda _, x: x @ torch.ones(4, 1, dtype=dtype))
    assert poptorch.inferenceModel(model)(CANCELLING.to(dtype)).item() == 0
    assert (
        poptorch.inferenceModel(model, with_half_partials())(CANCELLING.to(dtype)).item() == total
    )


@pytest.mark.parametrize(
    ("options", "finite"), [(poptorch.Options, True), (with_half_partials, False)]
)
def test_half_partials_can_overflow_in_a_gradient(module, options, finite):
    layer = torch.nn.Linear(1, 1).half()
    model = module(lambda m, x: poptorch.identity_loss(m.layer(x), "sum"), layer=layer)
    trainer = poptorch.trainingModel(model, options())
    trainer(CANCELLING.t().half())
    assert layer.weight.isfinite().item() is finite


@pytest.mark.parametrize(
    ("left", "right"),
    [((5,), (5,)), ((5,), (5, 3)), ((5,), (2, 5, 3)), ((2, 4, 5), (5,)), ((2, 1, 4, 5), (3, 5, 2))],
)
def test_half_partials_keep_torchs_broadcasting(module, left, right):
    a, b = (torch.nn.Parameter(torch.randint(-3, 4, shape).float()) for shape in (left, right))
    (a @ b).sum().backward()
    model = module(lambda m, _: (m.a @ m.b, poptorch.identity_loss(m.a @ m.b, "sum")), a=a, b=b)
    half = copy.deepcopy(model).half()
    optimizer = poptorch.optim.SGD(half.parameters(), lr=1.0)
    trainer = poptorch.trainingModel(half, with_half_partials(), optimizer)
    assert_close(trainer(torch.ones(1))[0].float(), a @ b)
    assert_close((half.a.float(), half.b.float()), (a - a.grad, b - b.grad))


TABLE = torch.arange(16.0).reshape(2, 8)


def test_a_dynamic_slice_and_update_follow_their_start_on_every_call(module):
    def step(_, x, start):
        piece = poptorch.dynamic_slice(x, 1, start, 4, 2)
        return piece, poptorch.dynamic_update(x, -piece, 1, start, 2)

    host = module(step)
    for model in (host, poptorch.inferenceModel(host)):
        for start in (0, 3):
            piece, updated = model(TABLE, torch.tensor([start]))
            wanted = TABLE.clone()
            wanted[:, start : start + 2] = -TABLE[:, start : start + 4 : 2]
            assert_close((piece, updated), (TABLE[:, start : start + 4 : 2], wanted))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, i: poptorch.dynamic_slice(x, 1, i, 3, 1), "must be a factor of 8"),
        (lambda x, i: poptorch.dynamic_slice(x, 1, i + 6, 2, 1), "index_select failed"),
        (lambda x, i: poptorch.dynamic_slice(x, 1, i.float(), 2, 1), "one integer"),
        (lambda x, i: poptorch.dynamic_update(x, x[:, :2], 1, i + 6, 2), "scatter failed"),
        (lambda x, i: poptorch.dynamic_update(x, x[:, :2].half(), 1, i, 2), "needs a source"),
    ],
)
def test_a_dynamic_slice_that_an_ipu_cannot_take_is_refused(on_ipu, function, message):
    with pytest.raises(poptorch.Error, match=message):
        on_ipu(function, TABLE, torch.tensor([1]))


def test_compiling_does_not_read_its_inputs(module):
    model = poptorch.inferenceModel(module(lambda _, x, i: poptorch.dynamic_slice(x, 1, i, 1, 1)))
    model.compile(TABLE, torch.tensor([20]))
    assert model(TABLE, torch.tensor([2])).tolist() == [[2], [10]]


def test_only_the_named_buffers_are_uploaded(module):
    model = module(lambda m, x: x + m.named + m.other)
    model.register_buffer("named", torch.zeros(1))
    model.register_buffer("other", torch.zeros(1))
    running = poptorch.inferenceModel(model, poptorch.Options().updatableNamedBuffers(["named"]))
    running(torch.zeros(1))
    model.named.fill_(1)
    model.other.fill_(10)
    assert running(torch.zeros(1)).item() == 0
    running.copyNamedBuffersToDevice()
    assert running(torch.zeros(1)).item() == 1


def test_poptorchs_own_custom_gather_is_torchs(on_ipu):
    def gather(x, i):
        return poptorch.custom_op([x, i], "FastGatherLastDim", "poptorch.custom_ops", 1, [x])[0]

    assert on_ipu(gather, TABLE, torch.tensor([[7, 0], [1, 1]])).tolist() == [[7, 0], [9, 9]]
    with pytest.raises(poptorch.Error, match="only in their last axis"):
        on_ipu(gather, TABLE, torch.tensor([[7, 0]]))


def test_integers_divide_with_a_rounding_mode_while_truncating_is_right(module):
    model = poptorch.inferenceModel(module(lambda _, n: n.div(4, rounding_mode="floor")))
    assert model(torch.tensor([7, -8])).tolist() == [1, -2]
    with pytest.raises(poptorch.Error, match="towards zero"):
        model(torch.tensor([7, -7]))
