"""Stands in for the executable cache, so that a recompilation or a stale program can be seen."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import Callable


def leave_marker(
    folder: str, hashed: str, unhashed: str, refusal: Callable[[str], Exception]
) -> None:
    """Leave one small file where the SDK would leave its executable.

    The SDK finds an executable by `hashed` alone, though `unhashed` is compiled in too.
    """
    key, rest = (hashlib.sha256(text.encode()).hexdigest()[:20] for text in (hashed, unhashed))
    marker = Path(folder, f"{key}-{rest}.emulated")
    if marker.exists():
        return
    for stale in marker.parent.glob(f"{key}-*.emulated"):
        raise refusal(
            "The SDK would run a cached executable with other constants or options, since its "
            f"hash leaves them out. Delete {stale}, or use another cache folder."
        )
    marker.parent.mkdir(parents=True, exist_ok=True)
    marker.write_text("The emulator compiled a program with this hash.\n")
