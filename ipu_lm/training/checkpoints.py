"""Saves and finds everything needed to resume a run. docs/checkpoints.md defines the format."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Mapping

from torch import Tensor

from graphs import Graph
from ipu_lm.core import storage
from ipu_lm.core.console import logger
from ipu_lm.core.errors import UserError, describe
from ipu_lm.core.state import LossScale, State
from ipu_lm.training.manifest import (
    MANIFEST,
    METADATA,
    OWN_FILES,
    STATE_FILES,
    DamageError,
    read_json,
    verified_manifest,
    write_json,
    write_manifest,
)

SHARD_BYTES = 200_000_000

_FOLDER = re.compile(r"step-([0-9]+)")


@dataclass(frozen=True)
class Checkpoint:
    """A verified checkpoint. The state reads its tensors from `path` on demand."""

    path: Path
    state: State
    metadata: dict[str, Any]


def save_checkpoint(
    directory: str | Path, state: State, metadata: Mapping[str, Any], *, write: bool = True
) -> Path:
    """Write `directory/step-N` atomically, replacing any earlier checkpoint of that step.

    With `write=False` it only reads the tensors, in the order in which the writer does.
    """
    target = Path(directory) / f"step-{state.step}"
    groups = {"weights": state.weights, "moments": state.moments}
    if not write:
        for tensors in groups.values():
            storage.read_through(tensors)
        return target
    with storage.staged_folder(target, OWN_FILES) as staging:
        # First, because a leftover may hold the space that this save needs.
        for other in _step_paths(target.parent):
            if other != target:
                storage.clear_leftovers(other, OWN_FILES)
        write_json(staging / METADATA, dict(metadata))
        for stem, tensors in groups.items():
            storage.write_shards(staging, stem, tensors.items(), SHARD_BYTES)
        write_manifest(staging, state)
    return target


def open_checkpoint(path: str | Path) -> Checkpoint:
    """Verify every byte of the checkpoint in the folder `path`, and open it."""
    path = Path(path)
    if not is_checkpoint(path):
        cause = f"it has no {MANIFEST}" if path.exists() else "there is no such folder"
        raise UserError(f"{path} is not a checkpoint: {cause}")
    manifest = verified_manifest(path, checksums=True)

    def tensors(stem: str) -> storage.StoredTensors:
        names = (name for name in manifest["files"] if name.startswith(f"{stem}-"))
        return storage.StoredTensors(path / name for name in names)

    scale = manifest["loss_scale"]
    state = State(
        weights=tensors("weights"),
        moments=tensors("moments"),
        seed=manifest["seed"],
        step=manifest["step"],
        updates=manifest["updates"],
        loss_scale=LossScale(**scale) if scale else None,
    )
    return Checkpoint(path, state, read_json(path, METADATA))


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


def prune_checkpoints(directory: str | Path, keep: int) -> None:
    """Delete the checkpoints older than the newest `keep` whole ones, but no file of the user's."""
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
            verified_manifest(path, checksums=kept == 0)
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
    """Delete the checkpoints of later steps, but no file of the user's."""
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
        if isinstance(tensors, storage.StoredTensors):
            shape = tensors.shapes[name]
        else:
            shape = tuple(tensors[name].shape)
        if shape != tuple(parameter.shape):
            raise UserError(
                f"The checkpoint's tensor {name} has the shape {list(shape)}, "
                f"but this model needs {list(parameter.shape)}"
            )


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
