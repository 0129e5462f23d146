"""Controls when glibc returns freed memory to the system. Other allocators are left alone."""

from __future__ import annotations

import ctypes
import platform

_libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # from malloc.h
_keepers = 0


def keep_freed_memory() -> None:
    """Make glibc keep freed memory, so that the next micro-batch causes no page faults."""
    global _keepers
    _keepers += 1
    configure({_TRIM_THRESHOLD: -1, _MMAP_MAX: 0})


def stop_keeping() -> None:
    """Undo `keep_freed_memory`. The last caller restores glibc's usual thresholds."""
    global _keepers
    _keepers -= 1
    if not _keepers:
        configure({_TRIM_THRESHOLD: 2**26, _MMAP_THRESHOLD: 2**25, _MMAP_MAX: 2**16})
        trim()


def trim() -> None:
    if _libc:
        _libc.malloc_trim(0)


def configure(options: dict[int, int]) -> None:
    """Set options of `mallopt`, by their numbers."""
    if _libc:
        for option, value in options.items():
            _libc.mallopt(option, value)
