"""Targets for the emulator."""

from ipu_lm.program.target import IpuOptions, Target


def ipus(devices=4, precision="float32", **options):
    return Target("popxl", devices, precision=precision, emulated=True, ipu=IpuOptions(**options))
