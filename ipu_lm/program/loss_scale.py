"""Loss scaling, which keeps float16 gradients from underflowing."""

from __future__ import annotations

from dataclasses import dataclass

from ipu_lm.core.state import LossScale

_LARGEST_FLOAT32 = 3.4028234e38


@dataclass(frozen=True)
class DynamicScaling:
    """Senta's rule: change the scale when a run of like steps exceeds its limit."""

    raise_after: int = 1000
    lower_after: int = 2
    raise_by: float = 2.0
    lower_by: float = 0.8

    def after_step(self, scale: LossScale, finite: bool) -> LossScale:
        if finite:
            if scale.finite_steps < self.raise_after:
                return LossScale(scale.value, finite_steps=scale.finite_steps + 1)
            raised = scale.value * self.raise_by
            return LossScale(raised if raised <= _LARGEST_FLOAT32 else scale.value)
        if scale.overflows < self.lower_after:
            return LossScale(scale.value, overflows=scale.overflows + 1)
        return LossScale(max(1.0, scale.value * self.lower_by))
