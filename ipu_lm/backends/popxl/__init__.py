"""The PopXL back end: phased programs on IPUs."""

from ipu_lm.backends.popxl.devices import count_ipus, instance_position

__all__ = ["count_ipus", "instance_position"]
