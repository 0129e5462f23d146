import pytest
import torch
from transformers import optimization

from ipu_lm.training.rates import learning_rate
from ipu_lm.training.settings import RateSettings


@pytest.mark.parametrize("proportion", [0.0, 0.25, 1.0])
@pytest.mark.parametrize("function", ["linear", "constant"])
def test_rates_are_transformers_above_graphcores_floor(function, proportion):
    total, warmup = 20, int(20 * proportion)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    schedule = (
        optimization.get_linear_schedule_with_warmup(optimizer, warmup, total)
        if function == "linear"
        else optimization.get_constant_schedule_with_warmup(optimizer, warmup)
    )
    settings = RateSettings(function=function, maximum=6e-5, warmup_proportion=proportion)
    expected = [1e-7 + (6e-5 - 1e-7) * schedule.lr_lambdas[0](step) for step in range(total)]
    assert [learning_rate(settings, step, total) for step in range(total)] == pytest.approx(
        expected
    )


def rates(total=20, **settings):
    return [learning_rate(RateSettings(maximum=1.0, **settings), t, total) for t in range(total)]


def transformers_rates(make_schedule, *arguments, first=0):
    schedule = make_schedule(torch.optim.SGD([torch.zeros(1)], lr=1.0), *arguments)
    return [schedule.lr_lambdas[0](step) for step in range(first, first + 20)]


def test_cosine_and_noam_are_those_of_transformers():
    cosine = transformers_rates(optimization.get_cosine_schedule_with_warmup, 4, 20)
    assert rates(function="cosine", warmup_steps=4) == pytest.approx(cosine)
    noam = transformers_rates(optimization.get_inverse_sqrt_schedule, 4, first=1)
    assert rates(function="noam", warmup_steps=4) == pytest.approx(noam)
    assert rates(function="noam") == [1.0] * 20


def test_alberts_polynomial_decays_beneath_its_warm_up_and_is_never_negative():
    actual = rates(10, function="polynomial", poly_power=2, warmup_steps=2, start_warmup_step=2)
    assert actual == pytest.approx([0, 0, 0, 0.5, 0.36, 0.25, 0.16, 0.09, 0.04, 0.01])


def test_mindspores_cosine_ends_early_at_its_final_rate():
    ends = {"initial_rate": 0.5, "final_rate": 0.1}
    actual = rates(8, function="cosine", warmup_steps=2, decay_steps=5, **ends)
    assert actual == pytest.approx([0.5, 0.75, 1.0, 0.775, 0.325, 0.1, 0.1, 0.1])
