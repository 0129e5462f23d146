"""Where a run keeps its logs, checkpoints and best weights: a folder, or else memory."""

from __future__ import annotations

import dataclasses
import json
import math
import os
import re
import secrets
import subprocess
from collections import defaultdict
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Callable, Collection, Iterable, Iterator, Mapping, NamedTuple

import yaml
from filelock import FileLock, Timeout
from torch import Tensor

from ipu_lm.backends.session import Session
from ipu_lm.core import distributed, storage
from ipu_lm.core.base import Weights
from ipu_lm.core.console import logger
from ipu_lm.core.errors import UserError
from ipu_lm.core.state import LazyTensors, State
from ipu_lm.training import checkpoints
from ipu_lm.training.settings import RunSettings, short_hash

LOG, VALIDATION_LOG, METRICS = "log.jsonl", "validation.jsonl", "metrics.json"
EARLY_STOP = "early_stop"  # marks the validation at which a run stopped early

_CONFIG_HEADER = "# The settings of this ipu-lm run. A built-in task takes the file as --config.\n"
# These say what one command does, or where, and would mislead in a recipe.
_NOT_SAVED = ("plan", "compile_only", "profile", "max_hours", "on_save", "output_dir", "given")
_SCORE_FILES = ".scores"  # names the files that the latest evaluation wrote
_EXPORT = ".export"  # says whether model/ was only begun, or is done


class Best(NamedTuple):
    """The weights that have validated best so far."""

    state: State
    score: float


class RunRecord:
    """A run's logs and best weights, held in memory for a run that has no output folder."""

    path: Path | None = None
    wandb_id: str | None = None

    def __init__(self) -> None:
        self._logs: dict[str, list[dict[str, Any]]] = defaultdict(list)
        self._best: Best | None = None
        self._validation: Mapping[str, Any] = {"step": 0}  # the latest line of its log

    @property
    def last_validated(self) -> int:
        return self._validation["step"]

    def stopped_early(self, step: int) -> bool:
        return self.last_validated == step and EARLY_STOP in self._validation

    def prefers_best(self, step: int, uses_best: bool, or_so_far: bool = False) -> bool:
        """Whether a run that has reached `step` should use its best weights, not its last.

        They don't if it stopped validating on the way, unless `or_so_far`.
        """
        was_validated = step > 0 and (or_so_far or self.last_validated >= step)
        return was_validated and (uses_best or self.stopped_early(step))

    def best_or(self, last: State) -> State:
        if not (best := self.best()):
            return last
        logger.info(f"Taking the best weights, from step {best.state.step}")
        return best.state

    def note_validation(self, line: Mapping[str, Any]) -> None:
        self.append_log(VALIDATION_LOG, line)
        self._validation = line

    def read_log(self, name: str) -> list[dict[str, Any]]:
        return self._logs[name]

    def append_log(self, name: str, line: Mapping[str, Any]) -> None:
        self._logs[name].append(dict(line))

    def save_checkpoint(
        self, session: Session, metadata: Mapping[str, Any]
    ) -> tuple[State, Path | None]:
        """Return the session's state, which is valid until it next runs, and no path."""
        return finite(session.state(with_moments=False)), None

    def save_best(self, state: State, metadata: Mapping[str, Any], score: float) -> None:
        weights = Weights.of(state.weights)
        copies = {name: tensor.clone() for name, tensor in weights.own.items()}
        self._best = Best(State(Weights(copies, weights.base), step=state.step), score)

    def best(self) -> Best | None:
        return self._best

    def is_finished(self, total: int | None) -> bool:
        """Whether an earlier command made all `total` steps, or stopped early, and exported."""
        return False

    def rewind(self, step: int) -> None:
        """Forget what came after `step`, which is about to be done again."""

    def remove_scores(self, known: Collection[str]) -> None:
        """Forget the final scores, which describe earlier weights once training goes on."""


class RunFolder(RunRecord):
    """A run's output folder, which is locked inside `with`. Only rank 0 writes to it."""

    path: Path

    def __init__(self, settings: RunSettings, name: str | None) -> None:
        """Use --output_dir, or else a folder named from `name` and a hash of the settings."""
        super().__init__()
        self._settings = settings
        default = Path("runs", f"{name}-{short_hash(settings)}")
        self.path = Path(settings.output.output_dir or default).expanduser()
        self.checkpoints, self.model = self.path / "checkpoints", self.path / "model"
        self._best_folder = self.path / "best"
        self.is_writer = distributed.rank() == 0
        self._is_shared = False
        self._lock = FileLock(self.path / ".lock", timeout=0)

    def __enter__(self) -> RunFolder:
        # A new folder is made only once the inputs are known to be good.
        if any(distributed.gather(self.path.is_dir())):
            self._claim()
        return self

    def __exit__(self, *exception: object) -> None:
        self._lock.release(force=True)

    def make(self) -> None:
        with self._writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)

    def check_unused(self, score_files: Collection[str], exports: Collection[str]) -> None:
        """Refuse a folder with results that a new run would overwrite.

        The files of a run that ended before its first checkpoint may be overwritten.
        """
        training = self._settings.actions.do_train
        results = LOG, VALIDATION_LOG, METRICS, *score_files
        foreign = () if (self.path / "config.yml").exists() else results
        for name in (*foreign, *(exports if training else ())):
            if (self.path / name).exists():
                raise UserError(
                    f"{self.path / name} would be overwritten, and there is no checkpoint to "
                    "continue; choose another --output_dir"
                )
        if self.checkpoints.is_file():
            raise UserError(f"{self.checkpoints} is a file, where the run needs a folder")

    def begin(self) -> None:
        """Make the folder and write config.yml, unless this command only scores a trained run."""
        config = self.path / "config.yml"
        with self._writing(config):
            if config.exists() and not config.read_bytes().startswith(_CONFIG_HEADER.encode()):
                raise UserError(
                    f"{config} is not from a run, and would be overwritten; choose another "
                    "--output_dir"
                )
        self._claim()
        sections = dataclasses.asdict(self._settings)
        for name in "actions", "output":
            sections[name] = {k: v for k, v in sections[name].items() if k not in _NOT_SAVED}
        has_trained = self.checkpoints.exists() or self.model.exists()
        if self._settings.actions.do_train or not (has_trained and config.exists()):
            text = yaml.safe_dump(sections, sort_keys=False, allow_unicode=True)
            self.write_text("config.yml", _CONFIG_HEADER + text)
        distributed.barrier()
        self._recall_validation()

    def write_text(self, name: str, text: str) -> None:
        """Replace a file atomically."""
        if self.is_writer:
            partial = self.path / f".{name}.partial"
            with self._writing(self.path / name):
                partial.write_bytes(text.encode())
                storage.sync(partial)
                os.replace(partial, self.path / name)

    def write_scores(self, files: Mapping[str, str]) -> None:
        for name, text in {_SCORE_FILES: "\n".join(files), **files}.items():
            self.write_text(name, text)

    def remove_scores(self, known: Collection[str]) -> None:
        if self.is_writer:
            listed = {line.strip() for line in self._lines(_SCORE_FILES)}
            for path in self.path.iterdir():
                if path.name in {METRICS, *known, *listed}:
                    with self._writing(path):
                        path.unlink()

    def is_finished(self, total: int | None) -> bool:
        finished = False
        if self.is_writer and self.model.is_dir():
            last = _parsed(self._lines(LOG)[-1:])
            step = last[0]["step"] if last else total  # The user may have deleted the log.
            finished = step == total or self.stopped_early(step or 0)
            if progress := self._lines(_EXPORT):  # which older folders lack
                finished = progress == ["done"]
        return distributed.broadcast(finished)

    def export(self, write: Callable[[Path], None]) -> None:
        """Have rank 0 write model/. If that fails halfway, the run doesn't count as finished."""
        self.write_text(_EXPORT, "begun")
        if self.is_writer:
            write(self.model)
        self.write_text(_EXPORT, "done")
        distributed.barrier()
        logger.info(f"Model saved in {self.model}")

    def rewind(self, step: int) -> None:
        if self.is_writer:
            for name in LOG, VALIDATION_LOG:
                if lines := self._lines(name):
                    kept = (line for line in _parsed(lines) if line["step"] <= step)
                    self.write_text(name, "".join(json.dumps(line) + "\n" for line in kept))
            checkpoints.discard_after(self._best_folder, step)
        self._recall_validation()

    def read_log(self, name: str) -> list[dict[str, Any]]:
        return distributed.broadcast(_parsed(self._lines(name)) if self.is_writer else [])

    def append_log(self, name: str, line: Mapping[str, Any]) -> None:
        if self.is_writer:
            path = self.path / name
            with self._writing(path), path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(without_nan(line)) + "\n")

    def save_checkpoint(self, session: Session, metadata: Mapping[str, Any]) -> tuple[State, Path]:
        """Save a checkpoint. Return its state, which outlasts the session, and its path."""
        with session.gather_state() as state:
            if self.is_writer:
                # So that after a power cut the log is never behind the checkpoint.
                with self._writing(self.path / LOG):
                    storage.sync(self.path / LOG)
                checkpoints.save_checkpoint(self.checkpoints, finite(state), metadata)
        path = self.checkpoints / f"step-{state.step}"
        logger.info(f"Checkpoint saved in {path}")
        self._after_saving(path, self._settings.output.keep_checkpoints)
        return checkpoints.open_checkpoint(path, checksums=False).state, path

    def save_best(self, state: State, metadata: Mapping[str, Any], score: float) -> None:
        distributed.barrier()  # Another process may still be reading the weights that this prunes.
        if self.is_writer:
            checkpoints.save_checkpoint(self._best_folder, state, {**metadata, "score": score})
        self._after_saving(self._best_folder / f"step-{state.step}", keep=1)

    def best(self) -> Best | None:
        found = checkpoints.latest_checkpoint(self._best_folder)
        return Best(found.state, found.metadata["score"]) if found else None

    def _after_saving(self, checkpoint: Path, keep: int) -> None:
        if self.is_writer:
            checkpoints.prune_checkpoints(checkpoint.parent, keep)
            if command := self._settings.actions.on_save_command():
                _run_on_save(command, checkpoint)
        # If the others left now, rank 0 would be ended in the middle of that command.
        distributed.barrier()

    def _recall_validation(self) -> None:
        self._validation = [{"step": 0}, *self.read_log(VALIDATION_LOG)][-1]

    def _lines(self, name: str) -> list[str]:
        with self._writing(self.path / name), suppress(FileNotFoundError):
            return (self.path / name).read_text("utf-8", errors="replace").splitlines(keepends=True)
        return []

    def _claim(self) -> None:
        """Lock the folder against other runs. The system frees the lock if the process dies."""
        if self.is_writer:
            self.make()
            with self._writing(self.path):
                try:
                    self._lock.acquire()
                except Timeout:
                    raise UserError(
                        f"Another run is using {self.path}; wait for it, or choose another "
                        "--output_dir"
                    ) from None
        if not (self._is_shared or distributed.is_alone()):
            self._check_shared()

    def _check_shared(self) -> None:
        """Check that every process sees the same folder, by having them look for a new file."""
        name = f".shared-{secrets.token_hex(8)}"
        if self.is_writer:
            with self._writing(self.path):
                (self.path / name).touch()
        probe = self.path / distributed.broadcast(name)
        try:
            seen = distributed.gather(probe.exists())
        finally:
            if self.is_writer:
                probe.unlink()
        if not all(seen):
            raise UserError(
                f"process {seen.index(False)} doesn't see what process 0 writes in {self.path}, "
                "which must be on a file system that every process shares; a copy will not do"
            )
        self._is_shared = True

    @contextmanager
    def _writing(self, path: Path) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(f"Cannot write {path}: {error.strerror}") from error


def asked_precision(place: Path) -> str | None:
    """The precision that a run's last command named, given the run or its checkpoints."""
    for folder in (place, place.parent, place.parent.parent):
        with suppress(OSError):
            text = (folder / "config.yml").read_text("utf-8", errors="replace")
            found = re.search(r"^ +precision: (b?float\d+)$", text, re.M)
            return found[1] if found else None
    return None


def without_nan(figures: Mapping[str, Any]) -> dict[str, Any]:
    """Replace NaN and infinity with None, since JSON has neither."""
    return {
        key: None if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in figures.items()
    }


def finite(state: State) -> State:
    """Wrap a state so that reading a tensor with NaN or infinity in it raises a UserError."""

    def checked(tensors: Mapping[str, Tensor], name: str) -> Tensor:
        tensor = tensors[name]
        if tensor.numel() and not all(bound.isfinite() for bound in tensor.aminmax()):
            raise UserError(
                f"{name} is not finite after update {state.step}, so these weights were not kept. "
                "Run again with a lower --learning_rate, and --resume_from any earlier checkpoint"
            )
        return tensor

    weights, moments = (
        LazyTensors(tensors, partial(checked, tensors))
        for tensors in (state.weights, state.moments)
    )
    base = Weights.of(state.weights).base
    return dataclasses.replace(state, weights=Weights(weights, base), moments=moments)


def _parsed(lines: Iterable[str]) -> list[dict[str, Any]]:
    """Parse a log's lines, leaving out any that was half written when a run was killed."""
    parsed = []
    for line in lines:
        with suppress(ValueError, KeyError, TypeError):
            record = json.loads(line)
            if line.endswith("\n") and record["step"] >= 0:
                parsed.append(record)
    return parsed


def _run_on_save(command: list[str], checkpoint: Path) -> None:
    """Run the --on_save command. It may hold a secret, so no message quotes it.

    There is no shell, so the path stays one argument. It is awaited, so pruning can't race it.
    """
    try:
        subprocess.run([*command, str(checkpoint.resolve())], check=True, stdin=subprocess.DEVNULL)
    except subprocess.CalledProcessError as error:
        logger.warning(f"--on_save exited with status {error.returncode} for {checkpoint}")
    except OSError as error:
        logger.warning(f"--on_save could not start its program: {error.strerror}")
