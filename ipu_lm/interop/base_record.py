"""How a checkpoint names its base, and how the base is found and verified again."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import Any, Mapping

from ipu_lm.core.base import Base
from ipu_lm.core.errors import UserError
from ipu_lm.core.storage import OpenedFile, StoredTensors
from ipu_lm.interop.hub import ModelFiles
from ipu_lm.interop.pretrained import PickledTensors

_CONFIG = "config.json"


def record_of(base: Base) -> dict[str, Any]:
    """The JSON that stands for a base. docs/checkpoints.md defines it."""
    relative = None
    with suppress(ValueError):  # It is on the hub, or outside the working folder.
        relative = Path(base.name).relative_to(Path.cwd()).as_posix()
    return {
        "name": base.name,
        "relative_path": relative,
        "revision": base.commit,
        "sha256": base.digests(),
        "tensors": dict(base.spellings),
    }


def is_record(record: Any) -> bool:
    def maps_to_text(value: Any) -> bool:
        return isinstance(value, dict) and all(isinstance(each, str) for each in value.values())

    return (
        isinstance(record, dict)
        and isinstance(record.get("name"), str)
        and all(
            isinstance(record.get(key, 0), (str, type(None)))
            for key in ("relative_path", "revision")
        )
        and all(maps_to_text(record.get(key)) for key in ("sha256", "tensors"))
        and _CONFIG in record["sha256"]
        and all(Path(filename).name == filename for filename in record["sha256"])
    )


def open_base(record: Mapping[str, Any]) -> Base:
    """Find a base, which may have moved with the working folder, and verify every byte of it."""
    if record["relative_path"] is not None:
        with suppress(UserError):
            return _open_at(os.path.abspath(record["relative_path"]), record)
    return _open_at(record["name"], record)


def _open_at(place: str, record: Mapping[str, Any]) -> Base:
    revision, digests = record["revision"], record["sha256"]
    if revision is None and not os.path.isdir(place):
        raise UserError("there is no such folder. Put the model back there, or link to it")
    files, paths = ModelFiles(place, revision), {}
    remedy = "Delete that file, to download it again" if revision else "Restore the original"
    for filename, digest in digests.items():
        if not (path := files.find(filename)):
            raise files.missing(filename)
        if (found := OpenedFile.at(path).sha256()) != digest:
            raise UserError(
                f"{path} has changed: its SHA-256 began {digest[:12]}, and now begins "
                f"{found[:12]}. {remedy}"
            )
        paths[filename] = path
    config = OpenedFile.at(paths.pop(_CONFIG))
    kind = PickledTensors if any(name.endswith(".bin") for name in paths) else StoredTensors
    stored = kind(list(paths.values()))
    for spelling in sorted({*record["tensors"].values()} - {*stored}):
        raise UserError(f"it has no tensor {spelling}")
    return Base(files.location, files.commit, config, stored, record["tensors"])
