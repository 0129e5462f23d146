"""The folder in which the SDK keeps executables."""

from __future__ import annotations

import os

from ipu_lm.core.errors import UserError


def make_cache_folder(folder: str) -> str:
    """The SDK would find a bad path only when it saves, after the whole compilation."""
    folder = os.path.expanduser(folder)
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"cannot create --executable_cache_dir {folder}: {error.strerror}"
        ) from error
    return folder
