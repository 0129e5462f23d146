"""Back ends: each turns a Program into something that a Session can run.

A back end is a folder with a `BackendSpec`, which is registered here.
"""

from ipu_lm.backends.poptorch.spec import POPTORCH
from ipu_lm.backends.popxl.spec import POPXL
from ipu_lm.backends.torch.spec import CPU, CUDA
from ipu_lm.program.target import register

register(CPU, CUDA, POPXL, POPTORCH)
