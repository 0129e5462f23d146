"""Checks for your own graphs. They need no IPU and no SDK."""

from ipu_lm.testing.gradients import assert_same_gradients
from ipu_lm.testing.lowering import lowering_problems

__all__ = ["assert_same_gradients", "lowering_problems"]
