"""Values and gradients of the operations, against torch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from ipu_lm.emulator import popxl
from ipu_lm.emulator.popxl import ops

LABELS = [2, 0, 4, 1]
INDICES = [[2, 0], [2, 1]]
MASK = [[True, False, True]]


def nested(x, w):
    inner = popxl.gir().create_graph(lambda a, b: (ops.tanh(a @ b), a * 2.0), x, w)
    first, _ = ops.call(inner, x, w)
    second, doubled = ops.call(inner, first, w)
    return second + doubled


def reduction(name, reference, **arguments):
    return lambda x: getattr(ops, name)(x, **arguments), reference, [(2, 3, 4)]


def window(start):
    return popxl.constant([start], popxl.uint32)


# Name: the PopXL function, the torch function, and the shapes of their positive inputs.
CASES = {
    "add": (ops.add, torch.add, [(2, 1, 3), (4, 1)]),
    "sub": (ops.sub, torch.sub, [(3,), (2, 3)]),
    "mul": (ops.mul, torch.mul, [(2, 3), ()]),
    "div": (ops.div, torch.div, [(2, 3), (2, 1)]),
    "pow": (ops.pow, torch.pow, [(2, 3), (3,)]),
    "fmod": (lambda x: (x - 1) % 0.3, lambda x: (x - 1).fmod(0.3), [(5,)]),
    "maximum": (ops.maximum, torch.maximum, [(2, 3), (3,)]),
    "reused": (lambda x: x * x - 1 / x, lambda x: x * x - 1 / x, [(3,)]),
    "clip": (lambda x: ops.clip(x, 0.7, 1.2), lambda x: x.clamp(0.7, 1.2), [(20,)]),
    **{
        name: (getattr(ops, name), getattr(torch, name), [(2, 3)])
        for name in ("exp", "log", "log2", "sqrt", "sin", "cos", "tanh", "floor", "ceil", "sign")
    },
    "abs": (lambda x: ops.abs(-x + 1), lambda x: (1 - x).abs(), [(9,)]),
    "relu": (lambda x: ops.relu(x - 1), lambda x: (x - 1).relu(), [(9,)]),
    "swish": (ops.swish, F.silu, [(9,)]),
    "gelu": (ops.gelu, lambda x: F.gelu(x, approximate="tanh"), [(9,)]),
    "geluerf": (ops.geluerf, F.gelu, [(9,)]),
    "softmax": (lambda x: ops.softmax(x, -1), lambda x: x.softmax(-1), [(2, 3, 4)]),
    "softmax_flattens": (
        lambda x: ops.softmax(x, 1),
        lambda x: x.exp() / x.exp().sum((1, 2), keepdim=True),
        [(2, 3, 4)],
    ),
    "matmul": (ops.matmul, torch.matmul, [(2, 3, 4), (4, 5)]),
    "matmul_batches": (ops.matmul, torch.matmul, [(2, 1, 3, 4), (3, 4, 2)]),
    "matmul_vector_left": (ops.matmul, torch.matmul, [(4,), (2, 4, 3)]),
    "matmul_vector_right": (ops.matmul, torch.matmul, [(2, 3, 4), (4,)]),
    "matmul_vectors": (ops.matmul, torch.matmul, [(4,), (4,)]),
    "layer_norm": (
        ops.layer_norm,
        lambda x, w, b: F.layer_norm(x, (6,), w, b),
        [(3, 6), (6,), (6,)],
    ),
    "group_norm": (
        lambda x, w, b: ops.group_norm(x, w, b, 2),
        lambda x, w, b: F.group_norm(x, 2, w, b),
        [(3, 4, 5), (4,), (4,)],
    ),
    "sum": reduction("sum", lambda x: x.sum((0, 2)), axis=[0, -1]),
    "sum_all": reduction("sum", torch.sum),
    "mean": reduction("mean", lambda x: x.mean(1, keepdim=True), axis=1, keepdims=True),
    "max": reduction("max", lambda x: x.amax(1), axis=1),
    "min": reduction("min", lambda x: x.amin(0, keepdim=True), axis=0, keepdims=True),
    "prod": reduction("prod", lambda x: x.prod(1), axis=1),
    "l1": reduction("l1", lambda x: x.norm(1, 2), axis=2),
    "l2": reduction("l2", lambda x: x.norm(2, 0), axis=0),
    "sumsquare": reduction("sumsquare", lambda x: x.square().sum(1), axis=1),
    "logsum": reduction("logsum", lambda x: x.sum(1).log(), axis=1),
    "logsumexp": reduction("logsumexp", lambda x: x.logsumexp(1), axis=1),
    "cumsum": reduction("cumsum", lambda x: x.cumsum(1), dim=1),
    "topk": (lambda x: ops.topk(x, 2, 1, True, True)[0], lambda x: x.topk(2, 1)[0], [(3, 5)]),
    "transpose": (lambda x: x.transpose((1, 2, 0)), lambda x: x.permute(1, 2, 0), [(2, 3, 4)]),
    "reshape": (lambda x: x.T.reshape((-1, 2)), lambda x: x.T.reshape(-1, 2), [(4, 3)]),
    "subscript": (lambda x: x[1, 1:, ::2], lambda x: x[1, 1:, ::2], [(2, 3, 5)]),
    "reverse": (lambda x: x[::-2], lambda x: x.flip(0)[::2], [(6, 2)]),
    "diag": (lambda x: x.diag(), torch.diag, [(3, 3)]),
    "split_counts_pieces": (lambda x: ops.split(x, 2, 1)[1], lambda x: x[:, 3:], [(2, 6)]),
    "concat": (
        lambda a, b: ops.concat([a, b, a], 1),
        lambda a, b: torch.cat([a, b, a], 1),
        [(2, 1), (2, 3)],
    ),
    "gather_takes": (
        lambda x: ops.gather(x, popxl.constant(INDICES), axis=1),
        lambda x: x[:, torch.tensor(INDICES)],
        [(2, 3, 4)],
    ),
    "gather_zero_out_of_range": (
        lambda x: ops.gather(x, popxl.constant([1, -1, 3]), zero_OOR=True),
        lambda x: x[1] * torch.tensor([[1], [0], [0]]),
        [(3, 2)],
    ),
    "scatter": (
        lambda x, y: ops.scatter(x, popxl.constant(INDICES), y, axis=1),
        lambda x, y: x.scatter(1, torch.tensor(INDICES), y),
        [(2, 3), (2, 2)],
    ),
    "onehot": (
        lambda pair: ops.onehot(popxl.constant(LABELS), popxl.constant(5), pair, 0),
        lambda pair: pair[F.one_hot(torch.tensor(LABELS), 5).T],
        [(2,)],
    ),
    "dynamic_slice": (
        lambda x: ops.dynamic_slice(x, window(1), [1], [2], True),
        lambda x: x[:, 1:3],
        [(2, 4)],
    ),
    "dynamic_update": (
        lambda x, y: ops.dynamic_update(x, window(1), y, [0], [2], True),
        lambda x, y: torch.cat([x[:1], y, x[3:]]),
        [(4, 2), (2, 2)],
    ),
    "where": (
        lambda a, b: ops.where(popxl.constant(MASK), a, b),
        lambda a, b: torch.where(torch.tensor(MASK), a, b),
        [(2, 3), ()],
    ),
    "boolean_index_zeroes": (lambda x: x[MASK], lambda x: x * torch.tensor(MASK), [(2, 3)]),
    "detach": (lambda x: x * x.detach(), lambda x: x * x.detach(), [(3,)]),
    "nll_loss": (
        lambda x: ops.nll_loss(ops.softmax(x, 1), popxl.constant(LABELS), ignore_index=0),
        lambda x: F.cross_entropy(x, torch.tensor(LABELS), ignore_index=0),
        [(4, 5)],
    ),
    "nll_loss_of_logs": (
        lambda x: ops.nll_loss(x, popxl.constant(LABELS), reduction="none", log_prob=True),
        lambda x: F.nll_loss(x, torch.tensor(LABELS), reduction="none"),
        [(4, 5)],
    ),
    "conv_1d": (
        lambda x, w: ops.conv(x, w, (2,), (3, 1), (2,), groups=2),
        lambda x, w: F.conv1d(F.pad(x, (3, 1)), w, None, 2, 0, 2, 2),
        [(2, 4, 8), (6, 2, 3)],
    ),
    "conv_2d": (
        lambda x, w: ops.conv(x, w, (2, 1), (1, 0, 1, 0)),
        lambda x, w: F.conv2d(x, w, None, (2, 1), (1, 0)),
        [(2, 3, 6, 5), (4, 3, 3, 2)],
    ),
    "conv_same_lower": (
        lambda x, w: ops.conv(x, w, pad_type="same_lower"),
        lambda x, w: F.conv2d(F.pad(x, (1, 0, 1, 1)), w),
        [(1, 2, 4, 5), (3, 2, 3, 2)],
    ),
    "average_pool": (
        lambda x: ops.average_pool(x, (3, 2), (2, 2), (1, 0, 1, 0), ceil_mode=True),
        lambda x: F.avg_pool2d(x, (3, 2), 2, (1, 0), ceil_mode=True, count_include_pad=False),
        [(2, 3, 6, 5)],
    ),
    "max_pool": (
        lambda x: ops.max_pool(-x, (3,), padding=(1, 1)),
        lambda x: F.max_pool1d(-x, 3, 1, 1),
        [(2, 3, 7)],
    ),
    "called_graphs": (
        nested,
        lambda x, w: ((x @ w).tanh() @ w).tanh() + 2 * (x @ w).tanh(),
        [(2, 3), (3, 3)],
    ),
}


def value_and_gradients(function, upstream, tensors):
    graph = popxl.gir().create_graph(lambda *xs: function(*xs), *tensors)
    site = ops.call_with_info(graph, *tensors)
    info = popxl.transforms.autodiff(graph)
    return site.outputs[0], *ops.call(info.graph, upstream, inputs_dict=info.inputs_dict(site))


@pytest.mark.parametrize("name", CASES)
def test_value_and_gradients_match_torch(evaluate, name):
    function, reference, shapes = CASES[name]
    torch.manual_seed(0)
    inputs = [(torch.rand(shape) + 0.5).requires_grad_() for shape in shapes]
    expected = reference(*inputs)
    upstream = torch.randn(expected.shape)
    expected_gradients = torch.autograd.grad(expected, inputs, upstream)

    results = evaluate(
        lambda seed, *tensors: value_and_gradients(function, seed, tensors),
        upstream,
        *(x.detach() for x in inputs),
    )
    assert len(results) == 1 + len(inputs)
    for result, wanted in zip(results, (expected.detach(), *expected_gradients)):
        torch.testing.assert_close(torch.from_numpy(result), wanted, rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("name", CASES)
def test_float16_values_and_gradients_are_rounded(evaluate, name):
    function, reference, shapes = CASES[name]
    torch.manual_seed(0)
    inputs = [torch.rand(shape) + 0.5 for shape in shapes]
    upstream = torch.randn(reference(*inputs).shape)

    def build(seed, *tensors):
        # Widening on the device shows bits that a float16 stream would round away.
        return [ops.cast(t, popxl.float32) for t in value_and_gradients(function, seed, tensors)]

    halves = (x.half() for x in (upstream, *inputs))
    for result in evaluate(build, *halves, enableStochasticRounding=True):
        np.testing.assert_array_equal(result, result.astype(np.float16))


@pytest.mark.parametrize("stable", [False, True])
def test_only_the_stable_norm_survives_a_large_mean(evaluate, stable):
    x, ones = 1e4 + torch.linspace(-1, 1, 12).reshape(2, 6), torch.ones(6)
    result = evaluate(ops.layer_norm, x, ones, ones, enableStableNorm=stable)
    assert np.allclose(result, F.layer_norm(x.double(), (6,)) + 1, atol=0.01) == stable


def test_a_gradient_that_passes_through_a_cast_is_rounded(evaluate):
    def build(seed, x):
        _, gradient = value_and_gradients(lambda t: ops.cast(t, popxl.float32), seed, [x])
        return ops.cast(gradient, popxl.float32)

    assert evaluate(build, np.float32([2049, 1e5]), np.float16([0, 0])).tolist() == [2048, np.inf]


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_fused_loss_returns_the_gradient_of_the_logits(evaluate, reduction):
    torch.manual_seed(0)
    logits = torch.randn(4, 5, requires_grad=True)
    expected = F.cross_entropy(logits, torch.tensor(LABELS), ignore_index=4, reduction=reduction)
    (3 * expected).backward()
    loss, gradient = evaluate(
        lambda p, y: ops.nll_loss_with_softmax_grad(p, y, 3, 4, reduction),
        logits.detach().softmax(1),
        np.int32(LABELS),
    )
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    np.testing.assert_allclose(gradient, logits.grad, atol=1e-6)


def test_nll_loss_floors_probabilities_and_survives_having_no_labels(evaluate):
    for dtype, floor in ((np.float32, 1e-7), (np.float16, 6.104e-5)):
        loss = evaluate(ops.nll_loss, dtype([[0, 1]]), np.int32([0]))
        assert loss == pytest.approx(-np.log(floor), rel=1e-3)
    assert (
        evaluate(lambda p, y: ops.nll_loss(p, y, -100), np.float32([[0, 1]]), np.int32([-100])) == 0
    )


def test_conv_transpose_matches_torch(evaluate):
    torch.manual_seed(0)
    x, w = torch.randn(2, 4, 3, 4), torch.randn(4, 3, 3, 2)
    result = evaluate(
        lambda a, b: ops.conv_transpose(
            a, b, (2, 3), (1, 0, 1, 0), groups=2, output_padding=(1, 2)
        ),
        x,
        w,
    )
    expected = F.conv_transpose2d(x, w, None, (2, 3), (1, 0), (1, 2), 2)
    np.testing.assert_allclose(result, expected, atol=1e-5)


def test_max_pool_gives_each_tied_element_the_whole_gradient(evaluate):
    def build(seed, x):
        return value_and_gradients(lambda t: ops.max_pool(t, (3,)), seed, [x])[1]

    assert evaluate(build, np.float32([[[5]]]), np.float32([[[2, 1, 2]]])).tolist() == [[[5, 0, 5]]]


def test_comparisons_and_positions(evaluate):
    x = np.float32([[1, np.inf, -2], [np.nan, 0, 3]])

    def build(t):
        positive = ops.greater(t, popxl.constant(0.0))
        return positive & ops.isfinite(t), ~positive | ops.isinf(t), ops.argmin(t[0], 0)

    both, either, position = evaluate(build, x)
    assert both.tolist() == [[True, False, False], [False, False, True]]
    assert either.tolist() == [[False, True, True], [True, True, False]]
    assert (position, position.dtype) == (2, np.int32)


def test_integers_truncate_and_wrap(evaluate):
    quotient, halved = evaluate(lambda x: (x / 2, x * 0.5), np.int32([-7, 7]))
    assert (quotient.tolist(), halved.tolist()) == ([-3, 3], [0, 0])
    assert evaluate(lambda x: x - 1, np.uint32([0])) == 2**32 - 1
    assert evaluate(lambda x: x + 1, np.int32([2**31 - 1])) == -(2**31)
    assert evaluate(lambda x: ops.increment_mod(x, 2, 5), np.uint32([4])) == 1


def test_float16_rounds_after_every_operation(evaluate):
    x = np.float16([2048, 60000, 1e-4])
    with np.errstate(over="ignore"):
        expected = (x + np.float16(1) - x, x * x)
    np.testing.assert_array_equal(evaluate(lambda t: (t + 1 - t, t * t), x), expected)


def test_cumsum_is_nan_before_an_infinite_term(evaluate):
    np.testing.assert_array_equal(evaluate(ops.cumsum, np.float32([1, np.inf])), [np.nan, np.inf])


def test_the_gradient_of_a_float16_divisor_is_lost_once_its_square_overflows(evaluate):
    def build(dividend, divisor):
        graph = popxl.gir().create_graph(ops.div, dividend, divisor)
        info = popxl.transforms.autodiff(graph, grads_required=graph.inputs[1:])
        site = ops.call_with_info(graph, dividend, divisor)
        return ops.call(info.graph, dividend * 0 + 1, inputs_dict=info.inputs_dict(site))[0]

    assert evaluate(build, np.float16([128, 256]), np.float16([128, 256])).tolist() == [-1 / 128, 0]


def test_float16_may_be_scaled_by_a_float32_scalar(evaluate):
    product = evaluate(ops.mul, np.float16([0.25]), np.float32(2**17))
    assert (product.dtype, product.tolist()) == (np.float16, [2**15])


def test_half_partials_overflow_where_float_partials_do_not(evaluate):
    operands = np.float16([60000, 60000, -60000, -60000]), np.ones(4, np.float16)
    assert evaluate(ops.matmul, *operands) == 0
    assert not np.isfinite(evaluate(ops.matmul, *operands, partialsTypeMatMuls="half"))


def test_stochastic_rounding_differs_between_operations_and_spares_their_operand(evaluate):
    data = np.full(50_000, 1 + 2**-11, np.float32)
    *rounded, operand = evaluate(
        lambda x: (ops.cast(x, popxl.float16), ops.cast(x, popxl.float16), x),
        data,
        enableStochasticRounding=True,
    )
    first, second = (result > 1 for result in rounded)
    for share in (first.mean(), second.mean(), (first == second).mean()):
        assert share == pytest.approx(0.5, abs=0.01)
    np.testing.assert_array_equal(operand, data)


def test_dropout_masks_follow_the_seed_and_the_graph(evaluate):
    def build(x, seed):
        graph, retraced = (popxl.gir().create_graph(ops.dropout, x, seed, 0.2) for _ in range(2))
        info = popxl.transforms.autodiff(graph, grads_required=graph.inputs[:1])
        site = ops.call_with_info(graph, x, seed)
        return (
            *site.outputs,
            *ops.call(graph, x, seed),
            *ops.call(info.graph, x, inputs_dict=info.inputs_dict(site)),
            *ops.call(graph, x, ops.split_random_seed(seed)[1]),
            *ops.call(retraced, x, seed),
        )

    mask, again, gradient, *others = evaluate(
        build, np.ones(9999, np.float32), popxl.create_seeds(1)
    )
    assert set(mask) == {0, 1.25}
    assert (mask == 0).mean() == pytest.approx(0.2, abs=0.02)
    assert mask.tolist() == again.tolist() == gradient.tolist()
    for other in others:
        assert (mask == other).mean() == pytest.approx(0.2**2 + 0.8**2, abs=0.02)


def test_a_large_dropout_mask_does_not_repeat_itself(evaluate):
    ones = np.ones(2**21 + 5, np.float32)
    kept = evaluate(lambda x, seed: ops.dropout(x, seed, 0.5), ones, popxl.create_seeds(1)) > 0
    assert kept.mean() == pytest.approx(0.5, abs=0.005)
    for lag in (1, 2, 128, 2**16, 2**20):
        assert (kept[lag:] == kept[:-lag]).mean() == pytest.approx(0.5, abs=0.01)


def test_random_values_have_their_distributions(evaluate):
    normal, uniform = evaluate(
        lambda seed: (
            ops.random_normal(seed, (9999,), 2, 3),
            ops.random_uniform(seed, (9999,), 1, 5),
        ),
        popxl.create_seeds(0),
    )
    assert (normal.mean(), normal.std()) == pytest.approx((2, 3), abs=0.1)
    assert (uniform.min(), uniform.mean(), uniform.max()) == pytest.approx((1, 3, 5), abs=0.05)


def test_print_tensor_prints_when_run(evaluate, capsys):
    evaluate(lambda x: ops.print_tensor(x, "x", separator=","), np.float32([1.5, 2]))
    assert capsys.readouterr().err == "x: [1.5,2]\n"


def test_a_float16_mean_overflows_with_its_sum(evaluate):
    assert evaluate(ops.mean, np.full(4, 14400, np.float16)) == 14400
    assert np.isinf(evaluate(ops.mean, np.full(6, 14400, np.float16)))


def test_the_gradient_of_where_multiplies_by_the_mask(evaluate):
    def masked(mask, x, incoming):
        graph = popxl.gir().create_graph(lambda m, a, b: ops.where(m, a, b), mask, x, incoming)
        info = popxl.transforms.autodiff(graph, grads_required=graph.inputs[1:2])
        call = ops.call_with_info(graph, mask, x, incoming)
        return ops.call(info.graph, incoming, inputs_dict=info.inputs_dict(call))[0]

    mask, incoming = np.array([True, False, False]), np.float32([2, 3, np.inf])
    np.testing.assert_array_equal(
        evaluate(masked, mask, np.ones(3, np.float32), incoming), [2, 0, np.nan]
    )
