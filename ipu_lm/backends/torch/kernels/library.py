"""Compiles the C kernels for this CPU on first use, and calls them."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import logging
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from ipu_lm.core.caches import cache_folder

logger = logging.getLogger(__name__)

_SOURCES = sorted(Path(__file__).parent.glob("*.[ch]"))
# No -ffast-math: an overflow must still reach the gradient norm, which then skips the update.
_FLAGS = ["-O3", "-march=native", "-fopenmp", "-fno-math-errno", "-fno-trapping-math", "-fPIC"]
if platform.machine() == "x86_64":
    _FLAGS.append("-mprefer-vector-width=512")

# Each function's arguments: t for a tensor's memory, i for int64_t and d for double.
_SIGNATURES = {
    "attention_scratch": "ii",
    "attention_forward": "ttttt iii di t",
    "attention_backward": "tttttt iii d t",
    "gelu_forward": "ttt ii ii",
    "gelu_backward": "ttt iii",
    "add_norm_forward": "ttttttt ii d di",
    "add_norm_backward": "tttttt iii di",
}
_C_TYPES = {"t": ctypes.c_void_p, "i": ctypes.c_int64, "d": ctypes.c_double}
_TENSOR_TYPES = (torch.float32, torch.int64)


@functools.lru_cache(maxsize=None)
def load() -> ctypes.CDLL | None:
    """The library, or None where it can't be built."""
    try:
        library = _open_or_build()
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        logger.warning(
            "The CPU kernels could not be compiled, so slower ones in torch stand in. They need a "
            "C compiler with OpenMP, as `cc` or in $CC; --log_level debug shows the cause."
        )
        logger.debug("%s", getattr(error, "stderr", None) or error)
        return None
    for name, letters in _SIGNATURES.items():
        getattr(library, name).argtypes = [_C_TYPES[each] for each in letters.replace(" ", "")]
        getattr(library, name).restype = ctypes.c_int64
    return library


def call(name: str, *arguments: Tensor | float | None) -> int:
    library = load()
    assert library is not None
    library.omp_set_num_threads(torch.get_num_threads())  # Clang's OpenMP is not torch's.
    passed = (_address(each) if isinstance(each, Tensor) else each for each in arguments)
    return getattr(library, name)(*passed)


def draw_seed(dropout: float) -> int:
    """From torch's generator, so that seeding that replays the masks."""
    return int(torch.randint(2**62, ())) if dropout else 0


def _address(tensor: Tensor) -> int:
    if not (tensor.is_cpu and tensor.is_contiguous() and tensor.dtype in _TENSOR_TYPES):
        raise TypeError(f"a C kernel cannot take {tensor.type()} with strides {tensor.stride()}")
    return tensor.data_ptr()


def _open_or_build() -> ctypes.CDLL:
    """A kept library's name has a digest of its content, since loading a damaged one can crash."""
    compiler = [*shlex.split(os.environ.get("CC") or "cc"), *_FLAGS]
    # Its macros name its version and this CPU's features; unlike machines may share a home folder.
    macros = _run(*compiler, "-dM", "-E", "-x", "c", os.devnull)
    recipe = _digest(repr((compiler, macros, [path.read_bytes() for path in _SOURCES])).encode())
    cache = cache_folder("kernels")

    def place_of(library: Path) -> Path:
        return cache / f"{recipe}-{_digest(library.read_bytes())}.so"

    with suppress(OSError):
        for kept in cache.glob(f"{recipe}-*.so"):
            if kept == place_of(kept):
                return ctypes.CDLL(str(kept))
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "kernels.so")
        units = (str(path) for path in _SOURCES if path.suffix == ".c")
        _run(*compiler, "-shared", *units, "-o", str(built))
        with suppress(OSError):  # With nowhere to keep it, each process builds its own.
            cache.mkdir(parents=True, exist_ok=True)
            os.replace(shutil.copy(built, cache / Path(folder).name), place_of(built))
            return ctypes.CDLL(str(place_of(built)))
        return ctypes.CDLL(str(built))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _run(*command: str) -> str:
    return subprocess.run(
        command, check=True, capture_output=True, text=True, errors="replace"
    ).stdout
