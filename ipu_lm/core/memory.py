"""How much memory this process may still take, and what is said when it runs out."""

from __future__ import annotations

import re
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Iterator

import psutil

from ipu_lm.core.errors import UserError

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# For cgroups of version 2 and 1: the limit's file, and what can't be reclaimed, in memory.stat.
_CGROUP_FIELDS = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}
_FAILED_ALLOCATION = re.compile(
    r"(can't|Cannot) allocate memory|not enough memory|bad_alloc|out of memory"
)
_GENERAL_REMEDY = "free some, or raise this process's limit. docs/limits.md says what takes memory"


def free_memory(processes: int = 1) -> int:
    """Bytes that each of so many processes on this machine may take."""
    free = min([psutil.virtual_memory().available, *_room_in_cgroups()]) // processes
    process = psutil.Process()
    if hasattr(process, "rlimit"):  # ulimit -v, which is for each process
        limit = process.rlimit(psutil.RLIMIT_AS)[0]
        if limit != psutil.RLIM_INFINITY:
            free = min(free, limit - process.memory_info().vms)
    return max(0, free)


def _room_in_cgroups() -> Iterator[int]:
    """Yield the bytes left under each cgroup limit, which psutil's figure for the host ignores."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in _CGROUP_FIELDS:
            continue
        (limit, field), own = _CGROUP_FIELDS[controller], Path(path.lstrip("/"))
        for folder in (_CGROUPS / controller / each for each in (own, *own.parents)):
            with suppress(OSError, ValueError, KeyError):  # "max" is no limit.
                used = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield int((folder / limit).read_text()) - int(used[field])


@contextmanager
def explaining_out_of_memory(remedy: str = _GENERAL_REMEDY) -> Iterator[None]:
    """Turn a failed allocation into a UserError that is still of its own type, for callers."""
    try:
        yield
    except (MemoryError, OSError, RuntimeError) as error:
        is_memory = isinstance(error, MemoryError) or _FAILED_ALLOCATION.search(str(error))
        if isinstance(error, UserError) or not is_memory:
            raise
        place = " on the GPU" if "CUDA" in str(error) else ""
        kind = MemoryError if isinstance(error, MemoryError) else type(error)
        raise type("OutOfMemory", (UserError, kind), {})(
            f"Out of memory{place}; {remedy}"
        ) from error
