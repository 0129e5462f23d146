"""Compiles the C kernels for this CPU on first use, and calls them."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import logging
import os
import platform
import shlex
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ipu_lm.caches import cache_folder

logger = logging.getLogger(__name__)

_SOURCES = sorted(Path(__file__).parent.glob("*.[ch]"))
# No -ffast-math: an overflow must still reach the gradient norm, which then skips the update.
_FLAGS = ["-O3", "-march=native", "-fopenmp", "-fno-math-errno", "-fno-trapping-math", "-fPIC"]
if platform.machine() == "x86_64":
    _FLAGS.append("-mprefer-vector-width=512")


@functools.lru_cache(maxsize=None)
def load() -> ctypes.CDLL | None:
    """The library, or None where it can't be built."""
    try:
        return ctypes.CDLL(str(_build()))
    except (OSError, subprocess.CalledProcessError) as error:
        logger.info(
            "The CPU kernels could not be compiled, so slower ones in torch stand in. They need a "
            "C compiler with OpenMP, as `cc` or in $CC; --log_level debug shows the cause."
        )
        logger.debug("%s", getattr(error, "stderr", None) or error)
        return None


def call(name: str, *arguments: Tensor | float | None) -> int:
    """Tensors pass as pointers, ints and bools as `int64_t`, and floats as `double`."""
    function = getattr(load(), name)
    function.restype = ctypes.c_int64
    return function(*map(_as_c, arguments))


def draw_seed(dropout: float) -> int:
    """From torch's generator, so that seeding that replays the masks."""
    return int(torch.randint(2**62, ())) if dropout else 0


def _as_c(argument: Tensor | float | None) -> Any:
    if isinstance(argument, Tensor):
        assert argument.is_contiguous() and argument.dtype in (torch.float32, torch.int64)
        return ctypes.c_void_p(argument.data_ptr())
    if argument is None:
        return None
    return ctypes.c_double(argument) if isinstance(argument, float) else ctypes.c_int64(argument)


def _build() -> Path:
    compiler = [*shlex.split(os.environ.get("CC") or "cc"), *_FLAGS]
    # Its macros name its version and this CPU's features; unlike machines may share a home folder.
    macros = _run(*compiler, "-dM", "-E", "-x", "c", os.devnull)
    recipe = repr((compiler, macros, [source.read_bytes() for source in _SOURCES]))
    path = cache_folder("kernels") / f"{hashlib.sha256(recipe.encode()).hexdigest()[:32]}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            built = os.path.join(folder, path.name)
            units = (str(source) for source in _SOURCES if source.suffix == ".c")
            _run(*compiler, "-shared", *units, "-o", built)
            os.replace(built, path)
    return path


def _run(*command: str) -> str:
    return subprocess.run(
        command, check=True, capture_output=True, text=True, errors="replace"
    ).stdout
