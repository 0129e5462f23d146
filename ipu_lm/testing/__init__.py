"""Checks for your own graphs. They need no IPU and no SDK."""

from ipu_lm.testing.executions import lowering_problems
from ipu_lm.testing.gradients import assert_same_gradients

__all__ = ["assert_same_gradients", "lowering_problems"]
