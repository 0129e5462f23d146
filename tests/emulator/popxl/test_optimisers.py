import numpy as np
import pytest
import torch

from ipu_lm.emulator import popxl
from ipu_lm.emulator.popxl import ops
from ipu_lm.emulator.popxl.ops import var_updates


def test_the_adam_recipe_is_torch_adamw(evaluate):
    torch.manual_seed(0)
    start, gradients, rates = torch.randn(5), torch.randn(3, 5), [0.1, 0.3, 0.2]
    expected = start.clone().requires_grad_()
    optimiser = torch.optim.AdamW([expected], betas=(0.9, 0.99), eps=1e-6, weight_decay=0.1)
    for expected.grad, optimiser.param_groups[0]["lr"] in zip(gradients, rates):
        optimiser.step()

    def build(weight, grads, lr):
        m, v, step = (ops.init(shape, popxl.float32) for shape in ((5,), (5,), ()))
        for index in range(3):
            var_updates.accumulate_moving_average_(m, grads[index], 0.9)
            var_updates.accumulate_moving_average_square_(v, grads[index], 0.99)
            term = var_updates.adam_updater(m, v, weight, step, 0.1, 0.9, 0.99, 1e-6)
            ops.scaled_add_(weight, term, b=-lr[index])
        return weight, step

    weight, step = evaluate(build, start, gradients, np.float32(rates))
    np.testing.assert_allclose(weight, expected.detach(), atol=1e-6)
    assert step == 3


def test_adam_updater_by_default_neither_corrects_nor_decays(evaluate):
    term = evaluate(var_updates.adam_updater, np.float32([6, 1]), np.float32([4, 0]))
    np.testing.assert_allclose(term, [3, 1e7], rtol=1e-6)


@pytest.mark.parametrize(
    ("weight", "limit", "expected"),
    [([3, 4], 10.0, [3, 3.5]), ([3, 4], 1.0, [3, 3.9]), ([0, 0], 10.0, [0, -0.2])],
)
def test_adam_var_update_applies_the_trust_ratio(evaluate, weight, limit, expected):
    def build(w, term):
        var_updates.adam_var_update(w, term, ops.lamb_square(w), ops.lamb_square(term), 0.1, limit)
        return w

    np.testing.assert_allclose(evaluate(build, np.float32(weight), np.float32([0, 2])), expected)


@pytest.mark.parametrize(
    ("update", "expected"),
    [
        (var_updates.accumulate_, [3, 8]),
        (lambda t, x: var_updates.accumulate_square_(t, x, 0.5), [3, 20]),
        (lambda t, x: var_updates.accumulate_mean_(t, x, 3), [1.25, 3]),
        (lambda t, x: var_updates.accumulator_scale_(t, x[0]), [2, 4]),
        (lambda t, x: var_updates.sparse_accumulate_(t, x, popxl.constant([1, 1])), [1, 10]),
        (var_updates.copy_var_update_, [2, 6]),
    ],
)
def test_accumulators_change_their_first_operand(evaluate, update, expected):
    def build(t, x):
        update(t, x)
        return t

    assert evaluate(build, np.float32([1, 2]), np.float32([2, 6])).tolist() == expected


def test_zeroing_clears_nan(evaluate):
    assert evaluate(var_updates.accumulator_zero_, np.float32([np.nan])) == 0


def test_accumulating_leaves_the_terms_alone_whatever_the_start(evaluate):
    def build(x):
        starts = [ops.init((2,), popxl.float32, init_type=kind) for kind in ("zero", "undef")]
        twice = [var_updates.accumulate_(var_updates.accumulate_(t, x), x) for t in starts]
        return x, *twice, var_updates.accumulate_(ops.init((2,), popxl.float32), x, 3.0)

    expected = [[1, 2], [2, 4], [np.nan, np.nan], [3, 6]]
    np.testing.assert_array_equal(evaluate(build, np.float32([1, 2])), expected)
