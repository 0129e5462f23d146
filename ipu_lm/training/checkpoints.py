"""Saves and finds everything needed to resume a run. docs/checkpoints.md defines the format."""

from __future__ import annotations

import dataclasses
import json
import re
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Mapping

from torch import Tensor

from graphs import Graph
from ipu_lm.core import storage
from ipu_lm.core.base import Base, Weights
from ipu_lm.core.console import logger
from ipu_lm.core.errors import UserError, describe
from ipu_lm.core.state import LossScale, State
from ipu_lm.interop.base_record import is_record, open_base, record_of

FORMAT_VERSION = 2
MANIFEST = "checkpoint.json"
METADATA = "metadata.json"
STATE_FILES = re.compile(r"checkpoint\.json|(weights|moments)-[0-9]{5,}\.safetensors")
OWN_FILES = re.compile(rf"{STATE_FILES.pattern}|metadata\.json")
_FORMAT = "ipu-lm checkpoint"
SHARD_BYTES = 200_000_000

_FOLDER = re.compile(r"step-([0-9]+)")


class DamageError(UserError):
    """Raised when a checkpoint's files differ from those that were saved."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"The checkpoint {path} is damaged: {cause}")


@dataclass(frozen=True)
class Checkpoint:
    """A verified checkpoint. The state reads its tensors from `path` on demand."""

    path: Path
    state: State
    metadata: dict[str, Any]


def save_checkpoint(directory: str | Path, state: State, metadata: Mapping[str, Any]) -> Path:
    """Write `directory/step-N` atomically, replacing any earlier checkpoint of that step."""
    target = Path(directory) / f"step-{state.step}"
    weights = Weights.of(state.weights)
    groups = {"weights": weights.own, "moments": state.moments}
    with storage.staged_folder(target, OWN_FILES) as staging:
        # First, because a leftover may hold the space that this save needs.
        for other in _step_paths(target.parent):
            if other != target:
                storage.clear_leftovers(other, OWN_FILES)
        _write_json(staging / METADATA, dict(metadata))
        for stem, tensors in groups.items():
            storage.write_shards(staging, stem, tensors.items(), SHARD_BYTES)
        _write_manifest(staging, state, weights.base)
    return target


def open_checkpoint(path: str | Path, checksums: bool = True) -> Checkpoint:
    """Verify and open the checkpoint in the folder `path`. `checksums` verifies every byte."""
    path = Path(path)
    if not is_checkpoint(path):
        cause = f"it has no {MANIFEST}" if path.exists() else "there is no such folder"
        raise UserError(f"{path} is not a checkpoint: {cause}")
    manifest = _verified_manifest(path, checksums=checksums)

    def tensors(stem: str) -> storage.StoredTensors:
        names = (name for name in manifest["files"] if name.startswith(f"{stem}-"))
        return storage.StoredTensors(path / name for name in names)

    scale, record = manifest["loss_scale"], manifest.get("base")
    state = State(
        weights=Weights(tensors("weights"), record and _base_of(path, record)),
        moments=tensors("moments"),
        seed=manifest["seed"],
        step=manifest["step"],
        updates=manifest["updates"],
        loss_scale=LossScale(**scale) if scale else None,
    )
    return Checkpoint(path, state, _read_json(path, METADATA))


def recorded_metadata(path: Path) -> dict[str, Any]:
    """The metadata of a checkpoint, or of the newest in a folder or a run. It reads no tensor."""
    for folder in (path, *_checkpoints(path / "checkpoints"), *_checkpoints(path)):
        with suppress(UserError, OSError):
            _read_manifest(folder)
            return dict(_read_json(folder, METADATA))
    return {}


def latest_checkpoint(directory: str | Path) -> Checkpoint | None:
    """The newest undamaged checkpoint, or None if there are none at all. Changes nothing."""
    damage = []
    for path in _checkpoints(Path(directory)):
        try:
            checkpoint = open_checkpoint(path)
        except DamageError as error:
            damage.append(error)
            continue
        for passed_over in damage:
            logger.warning("%s. Using %s instead.", passed_over, path.name)
        return checkpoint
    if damage:
        raise UserError(
            f"{damage[0]}. There is no whole checkpoint before it: restore one, or move "
            f"{directory} away to start again"
        )
    return None


def checkpoint_at(path: Path) -> Checkpoint | None:
    """Open the checkpoint at `path`, or the newest one if `path` is a run or holds several."""
    if not path.is_dir():
        return None
    if is_checkpoint(path):
        return open_checkpoint(path)
    inner = path / "checkpoints"
    return latest_checkpoint(inner if inner.is_dir() else path)


def prune_checkpoints(directory: str | Path, keep: int) -> None:
    """Delete all but the newest `keep` intact checkpoints. Files that the user added stay."""
    if keep < 1:
        raise ValueError(f"keep must be at least 1, got {keep}")
    paths = _checkpoints(Path(directory))
    if len(paths) <= keep:
        return
    kept = 0
    for path in paths:
        if path.is_symlink():
            continue
        try:
            # Reading one checkpoint through proves that the run can resume. Sizes do for the rest.
            _verified_manifest(path, checksums=kept == 0)
            whole = True
        except DamageError:
            whole = False
        except UserError:  # Unreadable or of a newer format, so not ours to judge.
            continue
        if kept == keep:
            _delete(path)
        elif whole:
            kept += 1


def discard_after(directory: str | Path, step: int) -> None:
    """Delete the checkpoints of later steps. Files that the user added stay."""
    for path in _checkpoints(Path(directory)):
        if int(storage.intended_path(path).name.partition("-")[2]) > step and not path.is_symlink():
            _delete(path)


def is_checkpoint(path: str | Path) -> bool:
    """Whether `path` is a checkpoint's folder, whole or damaged."""
    return any(STATE_FILES.fullmatch(entry.name) for entry in _entries(Path(path)))


def check_shapes(state: State, graph: Graph) -> None:
    """Refuse a state whose tensors are not those of the graph, naming the first that differs."""
    parameters = dict(graph.named_parameters())
    _check_group(state.weights, parameters)
    for name in state.weights:
        if name not in parameters:
            raise UserError(f"The checkpoint has the tensor {name}, which this model lacks")
    for kind in sorted({key.partition("/")[0] for key in state.moments}):
        trained = {f"{kind}/{name}": p for name, p in parameters.items() if p.requires_grad}
        _check_group(state.moments, trained)


def _check_group(tensors: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> None:
    for name, parameter in expected.items():
        if name not in tensors:
            raise UserError(f"The checkpoint lacks the tensor {name}")
        if (shape := _shape(tensors, name)) != tuple(parameter.shape):
            raise UserError(
                f"The checkpoint's tensor {name} has the shape {list(shape)}, "
                f"but this model needs {list(parameter.shape)}"
            )


def _shape(tensors: Mapping[str, Tensor], name: str) -> tuple[int, ...]:
    """Return a tensor's shape, from its file's header if it has one, to avoid reading it."""
    if isinstance(tensors, Weights):
        base = tensors.base
        return base.shape(name) if base and name in base else _shape(tensors.given, name)
    if isinstance(tensors, storage.TensorFiles):
        return tensors.shapes[name]
    return tuple(tensors[name].shape)


def _base_of(path: Path, record: Mapping[str, Any]) -> Base:
    """Open the pretrained model that holds a checkpoint's frozen weights.

    A failure is not a DamageError, since every older checkpoint needs the same model.
    """
    try:
        return open_base(record)
    except UserError as error:
        raise UserError(
            f"The checkpoint {path} needs the frozen weights of {record['name']}: {error}"
        ) from error


def _entries(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise UserError(f"Cannot read {folder}: {describe(error)}") from error


def _step_paths(directory: Path) -> list[Path]:
    """Each `step-N` that exists or that a save was writing, newest first."""
    paths = {storage.intended_path(entry) for entry in _entries(directory)}
    steps = {path: int(match[1]) for path in paths if (match := _FOLDER.fullmatch(path.name))}
    return sorted(steps, key=steps.__getitem__, reverse=True)


def _checkpoints(directory: Path) -> list[Path]:
    paths = (p if p.exists() else storage.replaced_path(p) for p in _step_paths(directory))
    return [path for path in paths if is_checkpoint(path)]


def _delete(path: Path) -> None:
    own = [entry for entry in _entries(path) if OWN_FILES.fullmatch(entry.name)]
    try:
        # The manifest goes last, so that the next pruning finishes an interrupted one.
        for entry in sorted(own, key=lambda entry: entry.name == MANIFEST):
            entry.unlink()
        if not _entries(path):
            path.rmdir()
    except OSError as error:
        logger.warning("Cannot delete the old checkpoint %s: %s", path, describe(error))


def _write_manifest(folder: Path, state: State, base: Base | None) -> None:
    """Write the manifest: the counters, and the size and checksum of each file in the folder."""
    manifest = {
        "format": _FORMAT,
        "format_version": FORMAT_VERSION,
        "seed": int(state.seed),
        "step": int(state.step),
        "updates": int(state.updates),
        "loss_scale": dataclasses.asdict(state.loss_scale) if state.loss_scale else None,
        "base": record_of(base) if base else None,
        "files": {
            path.name: {"size": path.stat().st_size, "crc32": _file_checksum(path)}
            for path in sorted(folder.iterdir())
            if OWN_FILES.fullmatch(path.name)
        },
    }
    _write_json(folder / MANIFEST, {**manifest, "crc32": _manifest_checksum(manifest)})


def _verified_manifest(path: Path, *, checksums: bool) -> dict[str, Any]:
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


def _read_json(path: Path, name: str) -> dict[str, Any]:
    try:
        value = json.loads((path / name).read_bytes())
    except (ValueError, RecursionError):
        raise DamageError(path, f"{name} is not valid JSON") from None
    if not isinstance(value, dict):
        raise DamageError(path, f"{name} is not a JSON object")
    return value


def _read_manifest(path: Path) -> dict[str, Any]:
    manifest = _read_json(path, MANIFEST)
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
    """Whether a manifest has the right keys and types. Another program may have written it."""

    def has(record: Any, **kinds: Any) -> bool:
        return isinstance(record, dict) and all(
            isinstance(record.get(key), kind) for key, kind in kinds.items()
        )

    scale: Any = manifest.get("loss_scale", {})
    is_scale = has(scale, value=(int, float), finite_steps=int, overflows=int) and len(scale) == 3
    return (
        has(manifest, format_version=int, seed=int, step=int, updates=int, files=dict)
        and (scale is None or is_scale)
        and (manifest.get("base") is None or is_record(manifest["base"]))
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


def _write_json(path: Path, value: Any) -> None:
    # As bytes, so that Windows writes the same line ends.
    path.write_bytes(json.dumps(value, indent=2).encode() + b"\n")
