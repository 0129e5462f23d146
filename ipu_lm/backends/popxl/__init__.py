"""The PopXL back end: phased programs on IPUs."""

from ipu_lm.backends.popxl.builder import count_ipus, instance_position

__all__ = ["count_ipus", "instance_position"]
