import pytest
import torch
from transformers import get_constant_schedule_with_warmup, get_linear_schedule_with_warmup

from ipu_lm.training.rates import learning_rate
from ipu_lm.training.settings import RateSettings


@pytest.mark.parametrize("proportion", [0.0, 0.25, 1.0])
@pytest.mark.parametrize("function", ["linear", "constant"])
def test_rates_are_transformers_above_graphcores_floor(function, proportion):
    total, warmup = 20, int(20 * proportion)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    schedule = (
        get_linear_schedule_with_warmup(optimizer, warmup, total)
        if function == "linear"
        else get_constant_schedule_with_warmup(optimizer, warmup)
    )
    settings = RateSettings(function=function, maximum=6e-5, warmup_proportion=proportion)
    expected = [1e-7 + (6e-5 - 1e-7) * schedule.lr_lambdas[0](step) for step in range(total)]
    assert [learning_rate(settings, step, total) for step in range(total)] == pytest.approx(
        expected
    )
