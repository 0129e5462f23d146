"""A cache of arrays that are slow to make. Losing it only costs time."""

from __future__ import annotations

import os
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Mapping

import numpy as np

from ipu_lm.core.caches import cache_folder
from ipu_lm.core.console import logger

MOST_ENTRIES = 16


def read_arrays(key: str) -> dict[str, np.ndarray] | None:
    """Return what `write_arrays` kept under this key, or None if it is absent or damaged."""
    path = cache_folder("prepared") / f"{key}.npz"
    if not os.path.isfile(path):
        return None
    try:
        with path.open("rb") as file:
            if damaged := zipfile.ZipFile(file).testzip():
                raise ValueError(f"{damaged} does not match its checksum")
            file.seek(0)
            stored = np.load(file, allow_pickle=False)
            # The directory of a zip has no checksum, and could have lost an entry.
            arrays = {name: stored[name] for name in stored["names"].tolist()}
    except Exception as error:  # zipfile and NumPy raise nearly anything on damaged data.
        logger.warning("Ignoring the cache file %s, which cannot be read (%s)", path, error)
        return None
    with suppress(OSError):
        os.utime(path)
    return arrays


def write_arrays(key: str, arrays: Mapping[str, np.ndarray]) -> None:
    """Keep arrays under a key, and drop the oldest entries. Processes may do so at once."""
    folder = cache_folder("prepared")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor, partial = tempfile.mkstemp(".partial.npz", dir=folder)
        try:
            with open(descriptor, "wb") as file:
                np.savez(file, names=np.array(list(arrays)), **arrays)  # type: ignore[arg-type]
            os.replace(partial, folder / f"{key}.npz")
        finally:
            Path(partial).unlink(missing_ok=True)
    except OSError as error:
        logger.warning("Going on without the cache in %s: %s", folder, error.strerror)
        return
    with suppress(OSError):  # Another process may be deleting them too.
        for path in sorted(folder.glob("*.npz"), key=os.path.getmtime)[:-MOST_ENTRIES]:
            path.unlink()
