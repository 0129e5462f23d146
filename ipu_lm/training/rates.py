"""The learning rate schedules."""

from __future__ import annotations

import math

from ipu_lm.training.settings import RateSettings

_GRAPHCORE_FLOOR = 1e-7  # where its linear schedule starts and ends


def learning_rate(settings: RateSettings, earlier_steps: int, total_steps: int) -> float:
    peak, function = settings.maximum, settings.function
    floor = min(_GRAPHCORE_FLOOR, peak) if function in ("linear", "constant") else 0.0
    initial = floor if settings.initial_rate is None else settings.initial_rate
    final = floor if settings.final_rate is None else settings.final_rate
    warmup = settings.warmup_steps
    if warmup is None:
        warmup = int(total_steps * settings.warmup_proportion)
    # Noam's schedule counts from 1, and the others from 0.
    step = earlier_steps + (function == "noam")
    warmed = max(0, step - settings.start_warmup_step)
    if warmed < warmup:
        return initial + (peak - initial) * warmed / warmup

    end = settings.decay_steps or total_steps
    if function == "constant":
        share = 1.0
    elif function == "noam":
        share = math.sqrt(warmup / warmed) if warmup else 1.0
    elif step >= end:
        share = 0.0
    elif function == "polynomial":
        # As in ALBERT and Senta, the decay runs from the first update, beneath the warm-up.
        share = (1 - step / end) ** settings.poly_power
    else:
        start = settings.start_warmup_step + warmup
        progress = (step - start) / (end - start) if step > start else 0.0
        share = 1 - progress if function == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return final + (peak - final) * share
