"""What a traced forward pass may do, and what it then computes."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from ipu_lm.emulator import poptorch

X = torch.linspace(-2, 2, 16).reshape(4, 4)
LABELS = torch.tensor([0, 3, 1, 2])


def assign_slices(x):
    y = x.clone()
    y[0] = 1
    y[1:3, 2:] += x[:2, :2]
    return y.mul_(y).unsqueeze_(0)


def multiply_a_chunk(x):
    first, second = (x + 1).chunk(2)
    first *= 2
    return first + second


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.layer_norm(x, (4,)).softmax(-1) @ x.T,
        lambda x: x.masked_fill(~(x > 0), -1e4).log_softmax(-1),
        lambda x: F.pad(x, (1, 1)).unflatten(1, (2, 3)).movedim(0, 2),
        lambda x: x + torch.ones(4, 4).triu() + torch.arange(4) + torch.tensor([1.0, 2, 3, 4]),
        lambda x: x.gather(1, x.argmax(1, keepdim=True)) + x[:, [0, 2]],
        lambda x: torch.where(x.isfinite(), x.data, torch.zeros_like(x)),
        lambda x: F.cross_entropy(x, LABELS.to(x.device), ignore_index=3),
        lambda x: x * LABELS[1].item() + LABELS[:, None].expand(4, 4).tril().to(x),
        assign_slices,
        multiply_a_chunk,
    ],
)
def test_a_replay_on_new_data_equals_torch(module, function):
    model = poptorch.inferenceModel(module(lambda _, x: function(x)))
    model.compile(X)
    fresh = torch.randn(4, 4)
    assert_close(model(fresh), function(fresh))


def write_through_a_reshape(x):
    y = x + 1
    y.view(16).add_(1)
    return y


def read_an_old_view(x):
    y = x + 1
    view = y.t()
    y += 1
    return view


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x * x.sum().item(), "value cannot be read"),
        (lambda x: x if x.sum() > 0 else -x, "value cannot be read"),
        (lambda x: x.tolist(), "cannot move to the host"),
        (lambda x: x.cpu(), "cannot move to the host"),
        (lambda x: torch.tensor([x[0, 0], x[0, 1]]), "cannot move to the host"),
        (lambda x: x.tril(), "aten::tril"),
        (lambda x: x.triu(), "aten::triu"),
        (lambda x: x.nonzero(), "aten::nonzero"),
        (lambda x: x.nan_to_num(), "aten::nan_to_num"),
        (lambda x: x.as_strided((2,), (1,)), "aten::as_strided"),
        (lambda x: x.repeat_interleave(2), "aten::repeat_interleave"),
        (lambda x: (x + 1)[::2].zero_(), "step is not 1"),
        (lambda x: x[x > 0], "boolean mask"),
        (lambda x: F.scaled_dot_product_attention(x, x, x), "Write the attention out"),
        (lambda x: F.embedding(LABELS, x, sparse=True), "sparse"),
        (lambda x: F.embedding(LABELS, x, scale_grad_by_freq=True), "scale_grad_by_freq"),
        (lambda x: F.embedding(LABELS.to("ipu") + 1, x), "index out of range"),
        (lambda x: x[LABELS.to("ipu") - 1], "negative index"),
        (lambda x: x.gather(0, x[0].argmax().view(1, 1).expand(1, 4)), "drops an axis"),
        (lambda x: x + LABELS, "Expected an IPU tensor"),
        (lambda x: x[:, 2:2], "start and end of a slice"),
        (lambda x: x.div(2, rounding_mode="floor"), "rounding_mode"),
        (lambda x: F.layer_norm(x, (4,), x[0]), "only one of a weight and a bias"),
        (lambda x: F.max_pool1d(x, 2, dilation=2), "dilation"),
        (lambda x: F.conv_transpose1d(x[None], x[:, None], dilation=2), "dilation"),
        (lambda x: F.adaptive_avg_pool1d(x, 3), "does not divide"),
        (lambda x: F.interpolate(x[None, None], (4, 8), mode="bilinear"), "different factors"),
        (lambda x: F.cross_entropy(x, LABELS, weight=x[0]), "class weights"),
        (lambda x: F.nll_loss(x, LABELS, weight=x[0]), "class weights"),
        (lambda x: F.cross_entropy(x, LABELS, label_smoothing=0.1), "label_smoothing"),
        (lambda x: F.one_hot(x.argmax(1)), "num_classes"),
    ],
)
def test_refusals_name_the_cause_and_the_line(on_ipu, function, reason):
    line = function.__code__.co_firstlineno
    with pytest.raises(poptorch.Error, match=rf"test_poptorch_tracing.py:{line}: .*{reason}"):
        on_ipu(function, X)


@pytest.mark.parametrize("function", [write_through_a_reshape, read_an_old_view])
def test_views_that_an_ipu_would_leave_stale_are_refused(on_ipu, function):
    with pytest.raises(poptorch.Error, match="view"):
        on_ipu(function, X)


@pytest.mark.parametrize(
    "settings", [{"num_layers": 2}, {"bidirectional": True}, {"bias": False}], ids=str
)
def test_only_the_plainest_lstm_compiles(settings):
    with pytest.raises(poptorch.Error, match="aten::lstm"):
        poptorch.inferenceModel(nn.LSTM(4, 3, **settings))(X[None])


def test_an_lstm_equals_torch_and_still_works_on_the_host():
    lstm = nn.LSTM(4, 3, batch_first=True)
    assert_close(poptorch.inferenceModel(lstm)(X[None]), lstm(X[None]))


def test_gelu_is_always_the_tanh_form(on_ipu):
    result = on_ipu(lambda x: F.gelu(x, approximate="none"), X)
    assert_close(result, F.gelu(X, approximate="tanh"))
    assert (result - F.gelu(X)).abs().max() > 1e-4


def test_a_mean_over_no_labels_is_zero(on_ipu):
    assert on_ipu(F.cross_entropy, X, torch.full((4,), -100)) == 0


def test_python_runs_once_and_its_constants_freeze(module):
    calls = []

    def forward(model, x):
        calls.append(poptorch.isRunningOnIpu())
        return x * model.factor + model.offset.to(x.device) if model.training else x

    plain = module(forward, factor=2, offset=torch.ones(()))
    model = poptorch.inferenceModel(plain)
    model(X)
    plain.offset += 5
    model.model.factor = 3
    model.eval()
    assert_close(model(X), X * 2 + 1)
    assert calls == [True]


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ((X[:2], 2), "Shape"),
        ((X.half(), 2), "Data type"),
        ((X, 3), "Value"),
        ((X, X), "Type"),
        ((X,), "Length"),
    ],
)
def test_later_calls_must_match_the_first(module, arguments, reason):
    model = poptorch.inferenceModel(module(lambda _, x, n: x * n))
    model(X, 2)
    with pytest.raises(poptorch.Error, match=f"{reason} mismatch"):
        model(*arguments)


def test_64_bit_types_narrow_inside_and_out(on_ipu):
    def forward(ids, x):
        assert (ids.dtype, ids.long().dtype, x.dtype) == (torch.int32, torch.int32, torch.float32)
        return {"ids": ids * 2**20, "x": [x.double()]}

    result = on_ipu(forward, torch.tensor([2**11]), X.double())
    assert_close(result, {"ids": torch.tensor([-(2**31)], dtype=torch.int32), "x": [X]})


def test_float16_rounds_after_every_operation(on_ipu):
    x = torch.tensor([2048.0, 300.0]).half()
    lost, overflowed, promoted = on_ipu(lambda x: (x + 1 - x, x * x, x + x.float()), x)
    assert_close(lost, torch.tensor([0.0, 1.0]).half())
    assert overflowed.isinf().all()
    assert promoted.dtype == torch.float32


@pytest.mark.parametrize("layer", [nn.Linear(4, 4), nn.LayerNorm(4)], ids=str)
def test_a_layer_returns_its_inputs_type(layer):
    assert poptorch.inferenceModel(layer)(X.half()).dtype == torch.float16
    assert poptorch.inferenceModel(layer.half())(X).dtype == torch.float32


def test_floating_point_exceptions_stop_the_run_when_enabled(module):
    options = poptorch.Options()
    options.Precision.enableFloatingPointExceptions(True)
    model = poptorch.inferenceModel(module(lambda _, x: x.log()), options)
    model(X.abs())
    with pytest.raises(poptorch.Error, match="exception in aten::log"):
        model(X)


def test_an_input_changed_in_place_returns_to_the_host(on_ipu):
    x = X.clone()
    on_ipu(lambda x: x.add_(1) * 2, x)
    assert_close(x, X + 1)


def test_a_buffer_that_is_not_a_float_is_compiled_in(module):
    plain = module(lambda model, x: x * model.mask + model.shift)
    plain.register_buffer("mask", torch.ones(4, dtype=torch.bool))
    plain.register_buffer("shift", torch.zeros(4))
    model = poptorch.inferenceModel(plain)
    model(X)
    model.load_state_dict({"mask": torch.zeros(4, dtype=torch.bool), "shift": torch.ones(4)})
    assert_close(model(X), X + 1)


def test_modules_cannot_share_a_buffer(module):
    first, second = nn.BatchNorm1d(4), nn.BatchNorm1d(4)
    second.running_var = first.running_var
    with pytest.raises(poptorch.Error, match="running_var is shared"):
        poptorch.inferenceModel(nn.Sequential(first, second))(X)


def test_weights_beyond_a_protobuf_need_a_file_of_their_own(monkeypatch, tmp_path):
    monkeypatch.setattr("ipu_lm.emulator.poptorch.checks._PROTOBUF_BYTES", 64)
    layer, options = nn.Linear(4, 4), poptorch.Options()
    with pytest.raises(poptorch.Error, match="saveInitializersToFile"):
        poptorch.inferenceModel(layer)(X)
    options._Popart.set("saveInitializersToFile", str(tmp_path / "weights.onnx"))
    assert_close(poptorch.inferenceModel(layer, options)(X), layer(X))


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, grad: -grad)


def with_a_hook(x):
    x.register_hook(torch.neg)
    return x


@pytest.mark.parametrize(
    ("function", "gradient"),
    [
        (torch.no_grad()(lambda w: w * 2), [2, 2, 2]),
        (Reversed.apply, [1, 1, 1]),
        (with_a_hook, [1, 1, 1]),
        (torch.amax, [1, 0, 1]),
        (lambda w: torch.maximum(w, torch.tensor(5.0)), [1, 0, 1]),
        (lambda w: F.max_pool1d(w[None], 2, 1, 1), [2, 0, 2]),
    ],
)
def test_popart_differentiates_the_operations_in_its_own_way(module, function, gradient):
    start = torch.tensor([5.0, 1, 5])
    plain = module(
        lambda model, _: poptorch.identity_loss(function(model.weight), "sum"),
        weight=nn.Parameter(start.clone()),
    )
    model = poptorch.trainingModel(plain, optimizer=torch.optim.SGD(plain.parameters(), lr=1))
    model(X)
    assert (start - plain.weight).tolist() == gradient


@pytest.mark.parametrize(
    "keep_positive", [lambda w: torch.where(w > 0, w, 0.0), lambda w: w.masked_fill(w <= 0, 0)]
)
def test_an_infinite_gradient_at_a_masked_element_is_nan(module, keep_positive):
    plain = module(
        lambda model, _: poptorch.identity_loss(keep_positive(model.weight).sqrt(), "sum"),
        weight=nn.Parameter(torch.tensor([4.0, -1])),
    )
    model = poptorch.trainingModel(plain, optimizer=torch.optim.SGD(plain.parameters(), lr=1))
    model(X)
    assert_close(plain.weight.detach(), torch.tensor([3.75, torch.nan]), equal_nan=True)


def test_no_gradient_passes_through_a_batch_norm_in_eval(module):
    layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4).eval().requires_grad_(False))
    plain = module(lambda model, x: F.mse_loss(model.layers(x), x), layers=layers)
    with pytest.raises(poptorch.Error, match="no gradient for a batch norm"):
        poptorch.trainingModel(plain)(X)


def test_a_buffer_must_be_copied_into(module):
    def count(model, x):
        model.total += x.sum()
        return model.total * 1

    def reassign(model, x):
        model.total = model.total + x.sum()

    counter, faulty = module(count), module(reassign)
    for model in (counter, faulty):
        model.register_buffer("total", torch.zeros(()))
    counting = poptorch.inferenceModel(counter)
    assert [counting(torch.ones(2)).item() for _ in range(3)] == [2, 4, 6]
    with pytest.raises(poptorch.Error, match="reassigns"):
        poptorch.inferenceModel(faulty)(X)
    with pytest.raises(poptorch.Error, match="broadcastBuffers"):
        poptorch.inferenceModel(counter, poptorch.Options().replicationFactor(2))(X)


def test_cond_chooses_on_the_device_but_not_in_training(module):
    def forward(model, x):
        return poptorch.cond(x.sum() > 0, model.layer, [x], torch.neg, [x])[0]

    plain = module(forward, layer=nn.Linear(4, 4))
    model = poptorch.inferenceModel(plain)
    for x in (X + 1, X - 1):
        assert_close(model(x), plain(x))
    with pytest.raises(poptorch.Error, match="only in an inference model"):
        poptorch.trainingModel(plain)(X)
