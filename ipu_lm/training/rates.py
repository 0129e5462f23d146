"""The learning rate of each update."""

from __future__ import annotations

from ipu_lm.training.settings import RateSettings

_LOWEST_RATE = 1e-7  # where Graphcore's schedule starts and ends


def learning_rate(settings: RateSettings, earlier_steps: int, total_steps: int) -> float:
    lowest = min(_LOWEST_RATE, settings.maximum)
    warmup = int(total_steps * settings.warmup_proportion)
    if earlier_steps < warmup:
        share = earlier_steps / warmup
    elif settings.function == "constant":
        share = 1.0
    else:
        share = (total_steps - earlier_steps) / (total_steps - warmup)
    return lowest + (settings.maximum - lowest) * share
