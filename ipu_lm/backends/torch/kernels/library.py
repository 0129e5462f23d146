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
from typing import Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ipu_lm.core.caches import cache_folder

logger = logging.getLogger(__name__)

SOURCES = sorted(Path(__file__).parent.glob("*.[ch]"))
# No -ffast-math: an overflow must still reach the gradient norm, which then skips the update.
FLAGS = ["-O3", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=fast", "-fPIC"]
# Every 64-bit Arm has NEON, which is all that they use there.
_TUNING = ["-march=native", "-mprefer-vector-width=512"] if platform.machine() == "x86_64" else []
_OPENMP, OWN_THREADS = ["-fopenmp"], ["-fopenmp-simd", "-pthread"]
# On macOS, a second OpenMP library beside torch's ends the process.
_THREADINGS = [OWN_THREADS] if platform.system() == "Darwin" else [_OPENMP, OWN_THREADS]

# Each function's arguments: t for a tensor, i for int64_t and d for double.
SIGNATURES = {
    "multiplies_bfloat16": "",
    "product_scratch": "ttttti",
    "product": "ttttttti",
    "attention_scratch": "ii",
    "attention": "tttttddittttt",
    "find_intervals": "tt",
    "gelu": "tttii",
    "add_norm": "tttddiitttti",
    "dropout_factors": "tdi",
    "cross_entropy": "tttti",
}
FLOAT_TYPES = (torch.float32, torch.bfloat16)
_TYPES = (*FLOAT_TYPES, torch.int64, torch.bool)
_Described = ctypes.c_int64 * 10  # `Tensor` in common.h
_C_TYPES = {"t": ctypes.c_void_p, "i": ctypes.c_int64, "d": ctypes.c_double}


@functools.lru_cache(maxsize=None)
def load() -> ctypes.CDLL | None:
    """The library, or None where it can't be built."""
    for threading in _THREADINGS:
        try:
            library = _open_or_build([*FLAGS, *_TUNING, *threading])
        except (OSError, ValueError, subprocess.CalledProcessError) as error:
            logger.debug("%s", getattr(error, "stderr", None) or error)
            continue
        for name, letters in SIGNATURES.items():
            getattr(library, name).argtypes = [_C_TYPES[letter] for letter in letters]
            getattr(library, name).restype = ctypes.c_int64
        return library
    logger.warning(
        "The CPU kernels could not be compiled, so slower ones in torch stand in. They need a "
        "C compiler, as `cc` or in $CC; --log_level debug shows the cause."
    )
    return None


def call(name: str, *arguments: Tensor | float | None) -> int:
    """Call a C function, which trusts that its tensors have the shapes and strides it asks for."""
    return _call(name, arguments)


def _call(name: str, arguments: Sequence[Tensor | float | None]) -> int:
    passed = (_Described(*describe(t)) if isinstance(t, Tensor) else t for t in arguments)
    return getattr(load(), name)(*passed)


def describe(tensor: Tensor) -> tuple[int, ...]:
    """A tensor's fields in C: its address, whether it is bfloat16, four sizes and four steps."""
    if not tensor.is_cpu or tensor.dtype not in _TYPES or tensor.ndim > 4:
        raise TypeError(f"a C kernel cannot take {tensor.type()} of shape {list(tensor.shape)}")
    rest = (0,) * (4 - tensor.ndim)
    is_half = tensor.dtype == torch.bfloat16
    return (tensor.data_ptr(), is_half, *tensor.shape, *rest, *tensor.stride(), *rest)


def draw_seed(dropout: float) -> int:
    """Draw a kernel's seed from torch's generator, so that seeding torch replays the masks."""
    return int(torch.randint(2**62, (), device="cpu")) if dropout else 0


def _open_or_build(flags: list[str]) -> ctypes.CDLL:
    """Load the cached library, or else compile and cache it.

    Its file name has a digest of its content, since loading a damaged library can crash.
    """
    compiler = [*shlex.split(os.environ.get("CC") or "cc"), *flags]
    # Its macros name its version and this CPU's features; unlike machines may share a home folder.
    macros = _run(*compiler, "-dM", "-E", "-x", "c", os.devnull)
    recipe = _digest(repr((compiler, macros, [path.read_bytes() for path in SOURCES])).encode())
    cache = cache_folder("kernels")

    def place_of(library: Path) -> Path:
        return cache / f"{recipe}-{_digest(library.read_bytes())}.so"

    with suppress(OSError):
        for kept in cache.glob(f"{recipe}-*.so"):
            if kept == place_of(kept):
                return ctypes.CDLL(str(kept))
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "kernels.so")
        units = (str(path) for path in SOURCES if path.suffix == ".c")
        _run(*compiler, "-shared", *units, "-lm", "-o", str(built))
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


def can_take(first: Tensor, *others: Tensor | None) -> bool:
    """Whether these are ordinary tensors on a CPU, of one type that the kernels compute with."""
    for tensor in (first, *others):
        if tensor is None:
            continue
        if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.dtype != first.dtype:
            return False
        if not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_nested:
            return False
        if not tensor.numel() or not torch._C._has_storage(tensor):
            return False
        if tensor._is_zerotensor() or tensor.is_neg():  # Its memory doesn't hold its values.
            return False
    # These watch or transform torch's own operations, and would miss a call of C.
    if torch._C._len_torch_dispatch_stack() or is_transformed():
        return False
    return first.dtype in FLOAT_TYPES and not torch._C._is_any_autocast_enabled()


def is_transformed() -> bool:
    """Whether this runs under `torch.func` or forward-mode differentiation."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
