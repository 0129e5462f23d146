"""A checkpoint's manifest, which holds its counters and vouches for its other files."""

from __future__ import annotations

import dataclasses
import json
import re
import zlib
from pathlib import Path
from typing import Any, Mapping

from ipu_lm.core.errors import UserError, describe
from ipu_lm.core.state import State

FORMAT_VERSION = 1
MANIFEST = "checkpoint.json"
METADATA = "metadata.json"
STATE_FILES = re.compile(r"checkpoint\.json|(weights|moments)-[0-9]{5,}\.safetensors")
OWN_FILES = re.compile(rf"{STATE_FILES.pattern}|metadata\.json")

_FORMAT = "ipu-lm checkpoint"


class DamageError(UserError):
    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"The checkpoint {path} is damaged: {cause}")


def write_manifest(folder: Path, state: State) -> None:
    """Last, once the other files are there."""
    manifest = {
        "format": _FORMAT,
        "format_version": FORMAT_VERSION,
        "seed": int(state.seed),
        "step": int(state.step),
        "updates": int(state.updates),
        "loss_scale": dataclasses.asdict(state.loss_scale) if state.loss_scale else None,
        "files": {
            path.name: {"size": path.stat().st_size, "crc32": _file_checksum(path)}
            for path in sorted(folder.iterdir())
            if OWN_FILES.fullmatch(path.name)
        },
    }
    write_json(folder / MANIFEST, {**manifest, "crc32": _manifest_checksum(manifest)})


def verified_manifest(path: Path, *, checksums: bool) -> dict[str, Any]:
    try:
        manifest = _read_manifest(path)
        for name, recorded in manifest["files"].items():
            size = (path / name).stat().st_size
            if size != recorded["size"]:
                raise DamageError(path, f"{name} has {size} bytes instead of {recorded['size']}")
            if checksums and _file_checksum(path / name) != recorded["crc32"]:
                raise DamageError(path, f"{name} does not match its checksum")
    except FileNotFoundError as error:
        raise DamageError(path, f"{Path(error.filename).name} is missing") from None
    except OSError as error:  # Perhaps only for now, so no reason to fall back on older work.
        raise UserError(f"Cannot read the checkpoint {path}: {describe(error)}") from error
    return manifest


def read_json(path: Path, name: str) -> dict[str, Any]:
    try:
        value = json.loads((path / name).read_bytes())
    except (ValueError, RecursionError):
        raise DamageError(path, f"{name} is not valid JSON") from None
    if not isinstance(value, dict):
        raise DamageError(path, f"{name} is not a JSON object")
    return value


def _read_manifest(path: Path) -> dict[str, Any]:
    manifest = read_json(path, MANIFEST)
    if manifest.get("format") != _FORMAT:
        raise DamageError(path, f"{MANIFEST} is not an ipu-lm manifest")
    # Before anything else, which a later format may define differently.
    version = manifest.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UserError(
            f"The checkpoint {path} has format version {version}, and this release reads up to "
            f"version {FORMAT_VERSION}: upgrade ipu-lm"
        )
    if manifest.pop("crc32", None) != _manifest_checksum(manifest):
        raise DamageError(path, f"{MANIFEST} does not match its checksum")
    if not _is_well_formed(manifest):
        raise DamageError(path, f"{MANIFEST} has a missing or misshapen entry")
    if not all(OWN_FILES.fullmatch(name) for name in manifest["files"]):
        raise DamageError(path, f"{MANIFEST} lists a file that no checkpoint has")
    return manifest


def _is_well_formed(manifest: Mapping[str, Any]) -> bool:
    """The format is documented, so a manifest with a right checksum may be another program's."""

    def has(record: Any, **kinds: Any) -> bool:
        return isinstance(record, dict) and all(
            isinstance(record.get(key), kind) for key, kind in kinds.items()
        )

    scale: Any = manifest.get("loss_scale", {})
    is_scale = has(scale, value=(int, float), finite_steps=int, overflows=int) and len(scale) == 3
    return (
        has(manifest, format_version=int, seed=int, step=int, updates=int, files=dict)
        and (scale is None or is_scale)
        and METADATA in manifest["files"]
        and all(has(entry, size=int, crc32=str) for entry in manifest["files"].values())
    )


def _manifest_checksum(manifest: Mapping[str, Any]) -> str:
    canonical = json.dumps(manifest, sort_keys=True, separators=(",", ":"))
    return f"{zlib.crc32(canonical.encode()):08x}"


def _file_checksum(path: Path) -> str:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return f"{checksum:08x}"


def write_json(path: Path, value: Any) -> None:
    # As bytes, so that Windows writes the same line ends.
    path.write_bytes(json.dumps(value, indent=2).encode() + b"\n")
