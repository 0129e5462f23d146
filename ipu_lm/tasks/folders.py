"""Writing a model's folder."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Mapping

from ipu_lm.storage import staged_folder


def write_folder(folder: str | Path, files: Mapping[str, bytes]) -> None:
    """Write all of the files or none, even if killed. Other files in the folder stay."""
    with staged_folder(Path(folder), re.compile("|".join(map(re.escape, files)))) as staging:
        for name, content in files.items():
            (staging / name).write_bytes(content)
