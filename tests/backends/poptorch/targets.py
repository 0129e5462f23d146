import dataclasses

from ipu_lm.program.target import Target

FLOAT32 = Target("poptorch", devices=16, precision="float32", emulated=True)
FLOAT16 = dataclasses.replace(FLOAT32, precision="float16")
